"""Spool files, and sending the ones that were left behind."""

import resource
import signal
import subprocess

import msgpack
import pytest

from runfold import Producer
from runfold.config.redis.faults import FAULTS
from runfold.core.stored.keys import RunKeys
from runfold.core.wire.snapshot import Body
from runfold.producer.delivery.spool import Label, Parcel, Spool
from runfold.producer.process import lifecycle
from support.delivery import (
    close_at_once,
    fill,
    flush_numbers,
    numbers,
    python,
    spool_files,
    sync_spools,
)
from support.ports import free_port
from support.servers import poll

LABEL = Label(prefix="runfold", run="run", process="process", server="redis://example")
PARCELS = [Parcel(seq, 10.0 * seq, seq > 1, msgpack.packb({"v": [seq] * 20})) for seq in (1, 2, 3)]


def read_all(path):
    spool = Spool.adopt(path)
    try:
        return list(iter(spool.read, None)), spool.ends_torn(), spool.unread_bytes
    finally:
        spool.close()


def leave_spool(run, iterations, worker=0, world_size=1):
    """From a worker that never reaches a server."""
    url = f"redis://127.0.0.1:{free_port()}"
    producer = Producer(run, url=url, worker=worker, world_size=world_size)
    flush_numbers(producer, iterations)
    assert close_at_once(producer) == (0, len(iterations), 0)
    return url


def test_a_file_cut_at_any_byte_of_its_last_record_keeps_the_others(tmp_path):
    spool = Spool.create(tmp_path, LABEL, PARCELS[:2])
    start = spool.size
    spool.append(PARCELS[2:])
    spool.close()
    whole = spool.path.read_bytes()
    assert read_all(spool.path) == (PARCELS, False, 0)
    for end in range(start + 1, len(whole)):
        spool.path.write_bytes(whole[:end])
        assert read_all(spool.path) == (PARCELS[:2], True, end - start)


def test_a_changed_byte_never_yields_a_changed_snapshot_nor_passes_for_a_torn_end(tmp_path):
    spool = Spool.create(tmp_path, LABEL, PARCELS[:1])
    start = spool.size
    spool.append(PARCELS[1:2])
    spool.close()
    whole = spool.path.read_bytes()
    for at in range(start, len(whole)):
        spool.path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert read_all(spool.path)[:2] == (PARCELS[:1], False)


def test_the_spool_of_a_killed_worker_is_sent_up_to_its_torn_last_record(rig):
    script = f"""if True:
        import os, runfold
        metrics = runfold.Producer("run", url="redis://127.0.0.1:{free_port()}", worker=0)
        for iteration in range(4):
            metrics.log_value("x", iteration + 1, reduce="sum")
            metrics.flush(iteration)
        assert metrics.drain(60)
        os.kill(os.getpid(), 9)
    """
    with python("-c", script, stderr=subprocess.DEVNULL) as worker:
        assert worker.wait() == -signal.SIGKILL
    [file] = spool_files(rig)
    file.write_bytes(file.read_bytes()[:-5])
    [outcome] = sync_spools(rig)
    assert (outcome.sent, outcome.kept_because) == (3, None) and outcome.torn_bytes > 0
    assert numbers(rig.reader()) == [1, 2, 3]
    assert not spool_files(rig)


def test_several_workers_spools_merge_into_complete_results(rig):
    urls = {leave_spool(rig.run, range(3), worker, 2) for worker in range(2)}
    outcomes = sync_spools(rig)
    assert [each.sent for each in outcomes] == [3, 3]
    assert {each.meant_for for each in outcomes} == urls
    assert [(r["x"], r.status) for r in rig.reader().history()] == [
        (total, "complete") for total in (2, 4, 6)
    ]


def test_workers_spools_are_sent_in_the_order_of_their_flushes(rig):
    url = f"redis://127.0.0.1:{free_port()}"
    workers = [Producer(rig.run, url=url, worker=rank, world_size=2) for rank in range(2)]
    for iteration in range(50):
        for worker in workers:
            flush_numbers(worker, [iteration])
    for worker in workers:
        close_at_once(worker)
    sync_spools(rig)
    entries = rig.client.xrange(rig.keys.snapshots)
    iterations = [msgpack.unpackb(fields[b"data"])["header"]["iteration"] for _, fields in entries]
    assert iterations == sorted([*range(50)] * 2)


@pytest.mark.parametrize(("ending", "totals"), [("close", [2, 4]), ("drop", [1, 2])])
def test_spools_of_lone_scripts_add_up_if_they_were_peers_and_not_reruns(
    rig, monkeypatch, caplog, ending, totals
):
    monkeypatch.setattr(lifecycle, "CLOSE_TIMEOUT_S", 0)
    scripts = []
    for _ in range(2):
        scripts.append(Producer(rig.run, url=f"redis://127.0.0.1:{free_port()}"))
        flush_numbers(scripts[-1], range(2))
    for left in (1, 2):
        close_at_once(scripts.pop(0)) if ending == "close" else scripts.pop(0)
        poll(lambda left=left: caplog.text.count("run `runfold sync`") == left)
    sync_spools(rig)
    assert numbers(rig.reader()) == totals


@pytest.mark.parametrize(("hard_limit", "status"), [(1000, 0), (50, 1)])
def test_more_files_than_the_limit_on_open_ones(rig, hard_limit, status):
    settings = rig.settings()
    for number in range(60):
        header = {"worker": str(number), "process": str(number), "started": 1.0, "time": 1.0}
        data = Body().encode({**header, "seq": 1, "iteration": 0})
        label = Label(prefix=settings.prefix, run=rig.run, process=str(number), server="")
        Spool.create(settings.spool_dir, label, [Parcel(1, 1.0, True, data)]).close()
    with python(
        *("-m", "runfold.cli", "sync", "--url", rig.url),
        stderr=subprocess.PIPE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (50, hard_limit)),
    ) as command:
        assert ("ulimit -n" in command.stderr.read(), command.wait()) == (bool(status), status)
    assert len(spool_files(rig)) == 60 * status


def test_a_refusal_from_before_the_spool_does_not_keep_it(rig):
    header = {"worker": "0", "process": "process", "started": 1.0, "time": 1.0}
    refused = {"v": 1, "header": {**header, "seq": 1, "iteration": 0}, "columns": b"junk"}
    rig.client.xadd(rig.keys.snapshots, {"data": msgpack.packb(refused)})
    label = Label(prefix=rig.keys.prefix, run=rig.run, process="process", server="")
    data = Body().encode({**header, "seq": 2, "iteration": 1})
    Spool.create(rig.settings().spool_dir, label, [Parcel(2, 1.0, True, data)]).close()
    [outcome] = sync_spools(rig)
    assert (outcome.sent, outcome.kept_because, rig.state().refused) == (1, None, 1)


def test_a_spool_sent_twice_counts_once(rig):
    leave_spool(rig.run, range(3))
    [file] = spool_files(rig)
    copy = file.read_bytes()
    sync_spools(rig)
    file.write_bytes(copy)
    [outcome] = sync_spools(rig)
    assert (outcome.sent, outcome.already_there) == (0, 3)
    assert numbers(rig.reader()) == [1, 2, 3]
    assert not spool_files(rig)


def test_sync_hears_the_verdict_of_a_running_aggregator(rig):
    poll(rig.serve().is_connected)
    leave_spool(rig.run, range(3))
    [outcome] = sync_spools(rig)
    assert (outcome.sent, outcome.kept_because) == (3, None)
    assert rig.reader().wait(2, 30)["x"] == 3


def test_a_live_workers_spool_is_left_to_it(rig):
    producer = Producer(rig.run, url=f"redis://127.0.0.1:{free_port()}")
    flush_numbers(producer, range(3))
    assert producer.drain(30)
    [outcome] = sync_spools(rig)
    producer.close(0)
    assert outcome.in_use and spool_files(rig) == outcome.files
    assert not rig.client.exists(rig.keys.snapshots)


def test_a_file_whose_snapshots_were_refused_is_kept_every_time(rig):
    leave_spool(rig.run, range(4), world_size=2)
    flush_numbers(rig.producer(1, 2), range(2))
    rig.drain(seal_bytes=1)
    rig.client.delete(rig.keys.shelf)  # With the remainders that would have taken them.
    for _ in range(2):
        [outcome] = sync_spools(rig)
        assert outcome.kept_because.startswith("2 refused: sealed")
        assert spool_files(rig) == outcome.files
    assert numbers(rig.reader()) == [1, 2, 3, 4]


def test_a_damaged_file_is_sent_as_far_as_it_goes_and_kept(rig):
    leave_spool(rig.run, range(20))
    [file] = spool_files(rig)
    data = bytearray(file.read_bytes())
    data[data.index(b"world_size", len(data) // 2)] ^= 1
    file.write_bytes(data)
    [outcome] = sync_spools(rig)
    assert outcome.kept_because.startswith("damaged") and file.exists()
    assert 0 < outcome.sent < 20
    assert numbers(rig.reader()) == list(range(1, outcome.sent + 1))


@pytest.mark.parametrize("content", [b"", b"junk", b"runfold spool 2\n{}\n", b"runfold spool 1\n{"])
def test_an_unreadable_file_is_kept_and_stops_no_other(rig, content):
    leave_spool(rig.run, range(2))
    junk = rig.settings().spool_dir / "0.spool"
    junk.write_bytes(content)
    unreadable, good = sync_spools(rig)
    assert unreadable.kept_because.startswith("unreadable") and good.sent == 2
    assert spool_files(rig) == [junk]


def test_a_run_that_redis_or_runfold_refuses_keeps_its_file_and_stops_no_other(rig):
    for run in ("wrong type", "from the future", rig.run):
        leave_spool(run, range(2))
    rig.client.set(RunKeys(rig.keys.prefix, "wrong type").snapshots, "text")
    rig.client.hset(RunKeys(rig.keys.prefix, "from the future").meta, "layout", 99)
    why = {each.run: each.kept_because for each in sync_spools(rig)}
    assert "WRONGTYPE" in why["wrong type"] and "layout 99" in why["from the future"]
    assert len(spool_files(rig)) == 2
    assert numbers(rig.reader()) == [1, 2]


def test_files_outlast_a_sync_to_a_server_that_is_down_or_full(own_server, own_rig):
    leave_spool(own_rig.run, range(3))
    with pytest.raises(FAULTS):
        sync_spools(own_rig)
    fill(own_server.start())
    [outcome] = sync_spools(own_rig)
    assert "is out of memory" in outcome.kept_because
    own_server.client.delete("ballast")
    assert sync_spools(own_rig)[0].sent == 3
    assert numbers(own_rig.reader()) == [1, 2, 3]
