"""A run's folder, against a dict and against DuckDB."""

import json
import math
import random
import shutil
from contextlib import suppress
from itertools import count

import duckdb
import pyarrow as pa
import pytest

from runfold.config.history import HistoryAddress
from runfold.config.settings import SettingsError, load_settings
from runfold.core.stored.text import render
from runfold.core.stored.tiers import HistoryMark
from runfold.history import compaction, parquet
from runfold.history.errors import Cause, HistoryError
from runfold.history.folder import History
from runfold.history.names import RECORDS, RESULTS, WORKERS
from runfold.history.rows import Rows
from runfold.history.store import HistoryStore
from runfold.history.writing import Edit


@pytest.fixture
def root(tmp_path):
    return tmp_path / "history"


@pytest.fixture
def history(root):
    return History(HistoryAddress.parse(str(root)), "runfold")


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(compaction, "FULL_BYTES", 4000)
    monkeypatch.setattr(compaction, "_SMALL_BYTES", 200)


def result(iteration, **values):
    texts = {name: render(value) for name, value in values.items()}
    return {":iteration": str(iteration), ":status": "complete", **texts}


def save(writer, losses, **options):
    """A loss of None takes the iteration away."""
    hashes = {i: result(i, loss=loss) for i, loss in losses.items() if loss is not None}
    return writer.save({RESULTS: Edit(losses, Rows.of_hashes(hashes))}, **options)


def queried(root, run="x"):
    files = f"'{root}/*/results/*.parquet'"
    query = f"SELECT iteration, value FROM {files} WHERE run = ? AND field = 'loss' ORDER BY 1"
    with duckdb.connect() as database:
        return database.execute(query, [run]).fetchall()


def curve(run):
    loss = run.curves(["loss"])["loss"]
    return list(zip(loss.iterations.tolist(), loss.numbers.tolist(), strict=True))


def test_every_kind_of_value_comes_back_to_the_letter(history, root):
    values = [0.1, -0.0, 1000.0, 1e-7, 1e16, 2.0**53, 2**53 + 1, 10**16, -(10**400), 5e-324]
    values += [math.nan, math.inf, -math.inf, "3", "nan", "", "é", True, None, [math.nan], {"a": 1}]
    hashes = {7 * i: result(7 * i, x=value, **{"é" * 3000: 1}) for i, value in enumerate(values)}
    history.writer("x").save({RESULTS: Edit(hashes, Rows.of_hashes(hashes))})
    assert dict(history.run("x").hashes()) == hashes
    assert history.run("x").iterations(7, 22).tolist() == [7, 14, 21]
    curves = history.run("x").curves(["x", ":status", "é" * 3000, "absent"])
    assert len(curves) == 3
    assert curves["x"].is_number.tolist() == [True] * 13 + [False] * 8
    assert sorted(curves["x"].texts) == [6, 7, 8, *range(13, 21)]
    assert set(curves[":status"].texts.values()) == {"complete"}
    table = duckdb.sql(f"FROM '{root}/*/results/*.parquet'")
    assert table.columns == ["iteration", "field", "value", "text", "run"]
    assert table.filter("NOT json_valid(text)").fetchall() == []


@pytest.mark.parametrize("seed", range(3))
def test_any_edits_leave_each_point_once(history, root, small_files, seed):
    rng, model = random.Random(seed), {}
    writer = history.writer("x")
    for step in range(40):
        losses = {10 * step + i: rng.random() for i in range(0, 10, rng.randint(1, 3))}
        for _ in range(rng.choice([0, 0, 5])):
            losses[rng.randrange(10 * step + 1)] = rng.choice([None, rng.random()])
        writer = history.writer("x") if rng.random() < 0.2 else writer
        save(writer, losses)
        model = {i: v for i, v in (model | losses).items() if v is not None}
        assert curve(history.run("x")) == sorted(model.items())
    assert queried(root) == sorted(model.items())
    assert history.run("x").iterations().tolist() == sorted(model)
    assert dict(history.run("x").hashes(200, 300)) == {
        i: result(i, loss=loss) for i, loss in model.items() if 200 <= i < 300
    }


def test_workers_values_records_and_small_hashes_come_back(history, root):
    workers = {3: {"0": {"loss": "1.5"}, "1": {"loss": "nan", "phase": '"a"'}}}
    records = {3: {"layers": b"\x00\xff", "totals": b""}}
    edits = {
        WORKERS: Edit([3], Rows.of_workers(workers)),
        RECORDS: Edit([3], Rows.of_records(records)),
    }
    hashes = {"meta": {b"state": b"\x80"}}
    history.writer("x").save(edits, hashes=hashes, described={"config": {"lr": math.inf}})
    run = history.run("x")
    assert (run.workers(3), run.workers(4), run.records()) == (workers[3], {}, records)
    assert run.manifest.hashes == hashes
    described = json.loads((root / "run=x/run.json").read_text())
    assert described.items() >= {"version": 1, "name": "x", "config": {"lr": "inf"}}.items()


def test_many_small_saves_leave_few_files(history, root):
    writer, wide = history.writer("x"), {f"key{n}": 0.5 for n in range(1000)}
    for i in range(150):
        writer.save({RESULTS: Edit([i], Rows.of_hashes({i: result(i, **wide)}))})
    assert sum(path.is_file() for path in root.rglob("*")) <= 8


def test_a_mean_of_random_numbers_takes_at_most_15_bytes(history, root):
    rng, hashes = random.Random(0), {}
    for i in range(2000):
        hashes[i] = result(i, **{":time": 1.8e9 + i + rng.random()})
        for n in range(30):
            hashes[i] |= {f"k{n}": repr(rng.random()), f"k{n}:count": "1", f"k{n}:weight": "1"}
    history.writer("x").save({RESULTS: Edit(hashes, Rows.of_hashes(hashes))})
    assert sum(path.stat().st_size for path in root.rglob("*.parquet")) <= 15 * 2000 * 30
    assert history.run("x").curves(["k7"])["k7"].numbers.tolist() == [
        float(each["k7"]) for each in hashes.values()
    ]


def test_a_read_goes_on_while_its_files_are_replaced(history, small_files):
    writer = history.writer("x")
    save(writer, dict.fromkeys(range(300), 1.0))
    seen = []
    for iteration, _ in history.run("x").hashes():
        seen.append(iteration)
        if iteration % 70 == 0:
            save(writer, dict.fromkeys(range(300), iteration))
    assert seen == list(range(300))


class Killed(BaseException):
    pass


@pytest.mark.parametrize("wakes", ["never", "after the claim", "after the save"])
def test_a_writer_stopped_at_any_step_cannot_harm_its_successor(history, root, monkeypatch, wakes):
    steps_left, successors = [math.inf], []

    def stepping(operation):
        def step(*args):
            steps_left[0] -= 1
            if steps_left[0] == -1:
                if wakes == "never":
                    raise Killed
                successors.append(history.writer("x"))
                if wakes == "after the save":
                    save(successors[0], {1: 3.0, 2: 3.0})
            return operation(*args)

        return step

    for name in ("names", "walk", "open", "write", "move", "delete"):
        monkeypatch.setattr(HistoryStore, name, stepping(getattr(HistoryStore, name)))
    for steps in count():
        shutil.rmtree(root, ignore_errors=True)
        successors.clear()
        save(history.writer("x"), {0: 1.0, 1: 1.0})
        writer, was_saved = history.writer("x"), True
        steps_left[0] = steps
        try:
            save(writer, {0: 2.0, 1: 2.0})
        except (Killed, HistoryError):
            was_saved = False
        was_stopped, steps_left[0] = steps_left[0] < 0, math.inf
        if not was_stopped:
            break
        assert curve(history.run("x"))[0] in [(0, 1.0), (0, 2.0)]
        if wakes != "after the save":
            save(successors[0] if successors else history.writer("x"), {1: 3.0, 2: 3.0})
        first, *rest = queried(root)
        assert rest == [(1, 3.0), (2, 3.0)]
        assert first == (0, 2.0) or (first == (0, 1.0) and not was_saved)
        assert curve(history.run("x")) == queried(root)
        saved_at = json.loads((root / "run=x/run.json").read_text())["saved_at"]
        assert saved_at == history.run("x").manifest.saved_at
    assert steps > 8


NAMES = ["../../up", "a/b", "..", "a b%20*?", "NULL", "é=1", "~", "é" * 200, "é" * 199 + "a", "X"]


def test_any_name_has_a_folder_of_its_own_inside_the_history(history, root):
    for number, name in enumerate(NAMES):
        save(history.writer(name), {0: number})
    assert [path.name for path in root.parent.iterdir()] == ["history"]
    assert len(list(root.glob("run=*/run.json"))) == len(NAMES)
    assert history.run_names() == NAMES[::-1]
    for number, name in enumerate(NAMES):
        assert curve(history.run(name)) == [(0, number)]
        assert len(name) == 200 or queried(root, name) == [(0, number)]


def test_a_prefix_has_a_history_of_its_own(history, root):
    save(history.writer("x"), {0: 1.0})
    save(History(history.address, "team:a").writer("x"), {0: 2.0})
    assert (queried(root), queried(root / "prefix=team%3Aa")) == ([(0, 1.0)], [(0, 2.0)])
    assert history.run_names() == ["x"]


def test_a_run_can_be_copied_renamed_and_removed(history, root):
    save(writer := history.writer("x"), {0: 1.0})
    shutil.copytree(root / "run=x", root / "run=copy")
    with pytest.raises(HistoryError, match="run=copy already holds a run"):
        history.rename("x", "copy")
    history.rename("x", "y")
    with pytest.raises(HistoryError, match="run=x has been removed"):
        save(writer, {1: 1.0})
    assert history.run_names() == ["y", "copy"]
    assert curve(history.run("copy")) == queried(root, "y") == [(0, 1.0)]
    history.remove("y")
    assert [path.name for path in root.iterdir()] == ["run=copy"]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("results/*", lambda path: path.write_bytes(path.read_bytes()[:-9]), Cause.DAMAGED),
        ("results/*", lambda path: path.write_bytes(bytes(path.stat().st_size)), Cause.DAMAGED),
        ("results/*", flip_a_bit, Cause.DAMAGED),
        ("results/*", lambda path: path.write_bytes(bytes(10**5)), Cause.FOREIGN),
        ("results/*", lambda path: path.unlink(), Cause.MISSING),
        ("private/log/*.manifest", flip_a_bit, Cause.DAMAGED),
        ("private/log", shutil.rmtree, Cause.MISSING),
        ("run.json", lambda path: path.write_text('{"vers'), Cause.DAMAGED),
        ("run.json", lambda path: path.write_text("[]"), Cause.FOREIGN),
        ("run.json", lambda path: path.write_text('{"version": 2}'), Cause.LATER_VERSION),
    ],
)
def test_a_bad_file_is_named_with_its_cause(history, root, pattern, damage, cause):
    rng = random.Random(0)
    save(history.writer("x"), {i: rng.random() for i in range(2000)})
    [path] = (root / "run=x").glob(pattern)
    damage(path)
    with pytest.raises(HistoryError) as caught:
        curve(history.run("x"))
    assert (caught.value.where, caught.value.cause) == (str(path), cause)
    assert history.run_names() == ["x"]


def test_a_strangers_file_is_named_and_left_alone(history, root):
    save(history.writer("x"), {0: 1.0})
    (root / "run=x/results/mine.parquet").touch()
    save(history.writer("x"), {1: 1.0})
    with pytest.raises(HistoryError, match=r"mine\.parquet is not this run's"):
        history.run("x").check_for_strangers()


def test_a_folder_that_lacks_what_has_left_redis_is_refused(history):
    saved = save(history.writer("x"), {0: 1.0})
    history.run("x").require(HistoryMark("", saved.origin, 1))
    for run, origin, serial, cause in [
        ("y", saved.origin, 1, Cause.MISSING),
        ("x", "another", 1, Cause.FOREIGN),
        ("x", saved.origin, 2, Cause.OUTDATED),
    ]:
        with pytest.raises(HistoryError) as caught:
            history.run(run).require(HistoryMark("", origin, serial))
        assert caught.value.cause is cause


def test_a_full_disk_is_named_and_leaves_the_last_save(history, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    save(writer := history.writer("x"), {0: 1.0})
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(HistoryError, match=r"run=x/.*parquet can't be written, because the disk"):
        save(writer, {1: 1.0})
    assert curve(history.run("x")) == [(0, 1.0)]


def test_the_setting_takes_a_folder_or_a_url_and_shows_no_secret(tmp_path):
    for given in ("a b", tmp_path / "a b", (tmp_path / "a b").as_uri()):
        assert load_settings(history=given).history_address.path == str(tmp_path / "a b")
    settings = load_settings(history="s3://key:hush@bucket/a%40b/?region=r")
    address = settings.history_address
    assert HistoryAddress.parse(address.url) == HistoryAddress("s3", "bucket/a@b", address.options)
    assert "hush" not in f"{settings!r} {address!r} {address} {address.url}"
    for given in ("s3://key:hu/sh@bucket", "s3://b?secret_key=hush", "http://hush", "file://hush"):
        with pytest.raises(SettingsError, match="history") as caught:
            load_settings(history=given)
        assert "hu" not in str(caught.value)


def test_no_changed_bit_of_a_file_changes_what_is_read(monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_ROWS", 10)
    data = parquet.encode(Rows.of_hashes({i: result(i, x=i / 7) for i in range(10)}).by_field())
    checksums = parquet.checksums(data)

    def values(data, fields):
        groups = parquet.decode(pa.BufferReader(data), checksums, fields)
        return [value for rows in groups for value in rows.cells["value"].to_pylist()]

    unnoticed = []
    for at in range(data.size):
        changed = bytearray(data)
        changed[at] ^= 1 << at % 8
        with pytest.raises(ValueError, match="are not as they were saved"):
            values(changed, None)
        with suppress(ValueError):
            unnoticed.append(values(changed, ["x"]))
    assert unnoticed  # The other fields' row groups, which are not read.
    assert all(each == [i / 7 for i in range(10)] for each in unnoticed)
