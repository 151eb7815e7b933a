"""Where settings come from, and what a wrong one says."""

import traceback
from pathlib import Path

import pytest

from runfold.config.alerts import Silent, Threshold
from runfold.config.settings import SettingsError, load_settings

FILE = """\
# Café cluster
prefix = "team"
deadline_s = 45
seal_bytes = "512 MiB"

[[alerts]]
when = "threshold"
name = "Perte élevée"
field = "loss"
above = 10
"""


def write(text):
    Path("runfold.toml").write_text(text, encoding="utf-8")


def refusal(*arguments, **flags):
    with pytest.raises(SettingsError) as caught:
        load_settings(*arguments, **flags)
    return str(caught.value)


def test_a_flag_beats_a_variable_which_beats_the_file_which_beats_the_default(monkeypatch):
    write("deadline_s = 1\nsilence_s = 1\nlease_s = 1")
    monkeypatch.setenv("RUNFOLD_DEADLINE_S", "2")
    monkeypatch.setenv("RUNFOLD_SILENCE_S", "2")
    monkeypatch.setenv("RUNFOLD_LEASE_S", "")
    settings = load_settings(deadline_s=3, silence_s=None)
    assert (settings.deadline_s, settings.silence_s, settings.lease_s) == (3, 2, 1)
    assert settings.seal_after_s == 3600


def test_another_file_takes_the_place_of_runfold_toml(monkeypatch):
    write("lease_s = 1")
    Path("a.toml").write_text("deadline_s = 2")
    Path("b.toml").write_text("deadline_s = 3")
    monkeypatch.setenv("RUNFOLD_CONFIG", "a.toml")
    assert (load_settings().deadline_s, load_settings().lease_s) == (2, 5)
    assert load_settings(Path("b.toml")).deadline_s == 3


@pytest.mark.parametrize("name", ["absent.toml", "runfold.toml"])
def test_a_file_that_was_asked_for_must_exist(name):
    assert f"can't read {name}" in refusal(Path(name))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_an_editor_saved_it(encoding, newline):
    Path("runfold.toml").write_text(FILE, encoding=encoding, newline=newline)
    settings = load_settings()
    assert (settings.deadline_s, settings.seal_bytes) == (45, 512 * 2**20)
    assert settings.alerts == (Threshold(name="Perte élevée", field="loss", above=10),)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named_as_the_cause(encoding):
    Path("runfold.toml").write_text(FILE, encoding=encoding)
    assert refusal() == "runfold.toml is not UTF-8 text; save it as UTF-8"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("deadline = 1", "unknown setting 'deadline' in runfold.toml; did you mean 'deadline_s'?"),
        ("_env_file = 'x'", "unknown setting '_env_file'"),
        ("deadline_s = -1", "invalid setting 'deadline_s' in runfold.toml"),
        ("data_dir = '~.cache/x'", "names no user's home"),
        ("deadline_s = nan", "invalid setting 'deadline_s'"),
        ("deadline_s = true", "invalid setting 'deadline_s'"),
        ("keep_iterations = true", "invalid setting 'keep_iterations'"),
        ("spool_bytes = -1", "invalid setting 'spool_bytes'"),
        ("spool_bytes = '1,5 GiB'", "invalid setting 'spool_bytes'"),
        ("spool_bytes = '1 GiB each'", "invalid setting 'spool_bytes'"),
        ("\ndeadline_s = 1,5", "not valid TOML"),
        ("[[alerts]]\nwhen = 'silent'\nfor_s = true", "not true or false"),
        ("[[alerts]]\nwhen = 'nonfinite'\nkeys = 'a\xa0b'", "nothing can match"),
        ("[[alert]]", "did you mean 'alerts'?"),
        ("[alerts]\nwhen = 'silent'", "head each rule with [[alerts]]"),
        ("[[alerts]]\nwhen = 'nan'", "rule 1 in runfold.toml: `when` must be one of nonfinite, "),
        ("[[alerts]]\nfor_s = 1", "`when` must be one of"),
        ("[[alerts]]\nwhen = 'threshold'\nabove = 1", "needs 'field'"),
        ("[[alerts]]\nwhen = 'threshold'\nfield = 'x'", "needs `above`, `below` or both"),
        ("alerts = [{when='threshold', field='x', above=1, below=2}]", "every value would fire"),
        ("alerts = [{when='silent'}, {when='silent', for_s=0}]", "2 in runfold.toml has an inv"),
        ("[[alerts]]\nwhen = 'silent'\nfor = 1", "no option 'for'; it takes name, runs, "),
        ("[[alerts]]\nwhen = 'silent'\ndeadline_s = 1", "move it above the first [[alerts]]"),
    ],
)
def test_a_wrong_setting_is_named_with_its_file(text, message):
    write(text)
    assert message in refusal()


@pytest.mark.parametrize("size", ["1500", "1.5e3", "1500.5", "'1.5 kB'"])
def test_a_size_may_be_any_number_or_have_a_unit(size):
    write(f"seal_bytes = {size}")
    assert load_settings().seal_bytes == 1500


def test_a_wrong_variable_is_named_and_not_blamed_on_the_file(monkeypatch):
    write("deadline_s = 1")
    monkeypatch.setenv("RUNFOLD_DEADLINE_S", "soon")
    assert "'deadline_s' in RUNFOLD_DEADLINE_S" in refusal()


def test_an_unknown_variable_is_a_warning_with_a_hint(monkeypatch, caplog):
    monkeypatch.setenv("RUNFOLD_SILENSE_S", "1")
    assert load_settings().silence_s == 15
    assert "RUNFOLD_SILENSE_S is ignored; did you mean RUNFOLD_SILENCE_S?" in caplog.text


def test_rules_may_come_from_a_variable_as_json(monkeypatch):
    write(FILE)
    monkeypatch.setenv("RUNFOLD_ALERTS", '[{"when": "silent", "runs": "ppo-*"}]')
    assert load_settings().alerts == (Silent(runs=["ppo-*"]),)
    monkeypatch.setenv("RUNFOLD_ALERTS", "silent")
    assert refusal() == "RUNFOLD_ALERTS is not a JSON list of rules"


def test_folders_stay_put_when_the_script_changes_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    settings = load_settings(spool_dir="spool", data_dir="~/data")
    assert (settings.spool_dir, settings.data_dir) == (tmp_path / "spool", tmp_path / "home/data")


def test_settings_never_show_their_secrets():
    settings = load_settings(url="redis://:hunter2@db.test", alert_webhook="https://x.test/hunter2")
    assert "hunter2" not in f"{settings} {settings!r} {settings.address!r} {vars(settings)}"


@pytest.mark.parametrize(
    "text",
    [
        "url = 'http://:hunter2@db.test'",
        "url = 'redis://:hunter2/x@db.test'",
        "url = 'redis://:hunter2@db.test",
        "uri = 'redis://:hunter2@db.test'",
        "alert_webhook = 'x.test/hunter2'",
        "alert_webhook = 'https://x.test:hunter2'",
        "alert_webhook = 'https://x.test/hunter2 é'",
        "alert_webhook = 'https://me:hunter2@x.test'",
        "[[alerts]]\nwhen = 'https://x.test/hunter2'",
        "[[alerts]]\nwhen = 'silent'\nalert_webhook = 'https://x.test/hunter2'",
    ],
)
def test_no_error_or_traceback_shows_a_secret(monkeypatch, text):
    monkeypatch.delenv("RUNFOLD_URL")
    write(text)
    with pytest.raises(SettingsError) as caught:
        load_settings()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
