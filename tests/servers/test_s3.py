"""History on a real S3 server."""

import os
import signal
from pathlib import Path
from urllib.parse import quote

import httpx
import psutil
import pyarrow.dataset as ds
import pytest
from pyarrow.fs import FileSelector

from runfold import Reader
from runfold.config.settings import load_settings
from runfold.reader.dashboard import serve
from support.commands import Command, in_process
from support.delivery import flush_numbers, numbers
from support.examples import ROOT
from support.needs import need
from support.object_store import BUCKET, KEY_ID, SECRET, ObjectStore
from support.saved_runs import all_of, play_two_attempts
from support.servers import poll

LOGIN = f"{KEY_ID}:{quote(SECRET, safe='')}@"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    binary = ROOT / ".servers/seaweedfs/bin/weed"
    need(binary.exists() and str(binary), binary)
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        with ObjectStore(binary, tmp_path_factory.mktemp("s3")) as store:
            yield store


@pytest.fixture
def runfold(capsys):
    return in_process(capsys)


def has_secret(text):
    return any(each in text for each in (SECRET, quote(SECRET, safe=""), "hunter2"))


def test_the_store_listens_and_speaks_only_on_loopback(store):
    sockets = psutil.Process(store.process.pid).net_connections("inet")
    hosts = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
    assert hosts == {"127.0.0.1"}


def test_a_run_reads_the_same_from_s3_and_goes_on_from_it(rig, store, monkeypatch):
    url = store.url("same")
    play_two_attempts(rig, history=url)
    from_redis = all_of(rig.url, attempts=(None, 0))
    assert all_of(url, attempts=(None, 0)) == from_redis

    rig.drain(history=url, redis_iterations=1, seal_after_s=0.001)
    assert not rig.hash(0)
    assert all_of(rig.url, attempts=(None, 0)) == from_redis

    rig.client.delete(*rig.client.scan_iter(f"{rig.keys.prefix}:*"))
    with rig.producer(0, 1, resume_from=7) as producer:
        producer.log_value("steps", 1, reduce="lifetime_sum")
        producer.flush(8)
    rig.drain(history=url)
    assert [each["steps"] for each in Reader("run", url=url).history()][-2:] == [160, 161]
    results = f"{BUCKET}/same/prefix={rig.keys.prefix}/run=run/results"
    table = ds.dataset(results, filesystem=store.files()).to_table(
        filter=ds.field("field") == "steps"
    )
    assert sorted(table["value"].to_pylist()) == [*range(20, 161, 20), 161]


def test_a_live_run_is_followed_on_s3_and_no_credential_is_stored_or_shown(
    rig, store, runfold, monkeypatch
):
    url, producer = store.url("live/a b", LOGIN), rig.producer(0, 1)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")  # So only the URL's own can work.
    monkeypatch.setenv("RUNFOLD_HISTORY", url)
    monkeypatch.setenv("RUNFOLD_LEASE_S", "1")
    with Command("aggregate") as aggregator:
        for iteration in range(2):
            flush_numbers(producer, [iteration])
            assert Reader("run", url=url).wait(iteration, 90)["x"] == iteration + 1
        shown = [aggregator.finish(signal.SIGTERM).err]
    for words in (["runs"], ["status"], ["status", "--json"], ["show", "run"], ["show", "rum"]):
        shown += [str(runfold(*words)), str(runfold(*words, "--url", url))]
    with (
        serve(load_settings(url=url), port=0) as page,
        httpx.stream("GET", f"{page}api/events", trust_env=False, timeout=60) as events,
    ):
        shown.append(next(line for line in events.iter_lines() if line.startswith("data")))
    assert '"names":["run"]' in shown[-1] and "did you mean 'run'" in shown[-2]
    shown.append(repr(rig.client.hgetall(rig.keys.meta)))
    files = store.files()
    for each in files.get_file_info(FileSelector(f"{BUCKET}/live", recursive=True)):
        shown += [repr(files.open_input_stream(each.path).read())] if each.is_file else []
    assert "s3://runs/live/a b" in "".join(shown) and not has_secret("".join(shown))


@pytest.mark.parametrize("login", [f"{KEY_ID}:hunter2@", "NOBODY:hunter2@"])
def test_wrong_credentials_name_the_place_and_lose_nothing(rig, store, runfold, login, monkeypatch):
    folder = f"denied-{login[0]}"
    wrong, right = store.url(folder, login), store.url(folder)
    flush_numbers(rig.producer(0, 1), range(3))
    aggregator = rig.serve(history=wrong, redis_iterations=1, seal_after_s=0.001)
    rig.reader().wait(2, 30)
    (problem,) = poll(lambda: runfold("status", "--json").json()["problems"])
    aggregator.stop()
    assert numbers(rig.reader()) == [1, 2, 3]

    rig.drain(history=right, redis_iterations=1, seal_after_s=0.001)
    said = [problem, runfold("show", "run", "--url", wrong).error()]
    monkeypatch.setenv("RUNFOLD_HISTORY", wrong)
    said.append(runfold("export", "run", "--to", "csv", "--out", Path("out.csv")).err)
    for reader in (Reader("run", url=wrong), rig.reader()):
        with pytest.raises(OSError) as raised:
            reader.wait(0, 30)
        said.append(str(raised.value))
    for text in said:
        assert f"s3://runs/{folder}" in text and "check the credentials" in text, text
        assert not has_secret(text)
    assert numbers(Reader("run", url=right)) == [1, 2, 3]
