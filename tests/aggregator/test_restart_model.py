"""Random histories of restarts, against a naive oracle: live, as a backlog, by `sync`, and with
most of the run in Parquet files while Redis is wiped.

For a longer search: HISTORIES=2000 pytest tests/aggregator/test_restart_model.py
"""

import os
import random
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial

import msgpack
import pytest

from runfold.aggregator.service.runner import drain_run
from runfold.aggregator.tiers import room
from runfold.producer.delivery import spool
from runfold.producer.delivery.spool_clocks import Beginning
from runfold.producer.delivery.sync import sync
from support.histories import Mount, in_turn, queried
from support.naive_restarts import attempts_of, cells_of, hidden_iterations, results_of
from support.random_history import RandomHistory
from support.simulation import Simulation
from support.summaries import check_summary

BATCH = 10
GUESSES = ("goes on from attempt", "begins a new attempt", "disagree on resume_from")


class Recording(Simulation):
    def __init__(self, url, **settings):
        super().__init__(url, **settings)
        self.entries = []

    def append(self, data, **marks):
        super().append(data, **marks)
        self.entries.append((self.now, data))


def play_live(sim, seed, upset=lambda history: None):
    luck = random.Random(-seed)

    def aggregate(tend=False):
        if not sim.entries:
            return
        if tend:
            sim.wait(0)
        elif luck.random() < 0.05:
            sim.crash_after(luck.randrange(3))
        elif luck.random() < 0.7:
            sim.step()
        upset(history)

    history = RandomHistory(sim, random.Random(seed), aggregate)
    history.play(2 + seed % 5)
    sim.drain()
    return history.starts


def play_backlog(sim, live):
    for time, data in live.entries:
        sim.skip(time - sim.now - 0.001)
        sim.append(data)
    sim.skip(live.now - sim.now)
    sim.drain()


def play_spools(sim, live, folder, monkeypatch):
    """Every process has left a spool in one folder, whose clock is right."""
    settings = replace(sim.settings, spool_dir=folder)
    for sender in live.senders:
        headers = [msgpack.unpackb(data)["header"] for data in sender.sent]
        parcels = [
            spool.Parcel(h["seq"], h["time"], h["kind"] == "flush", data)
            for h, data in zip(headers, sender.sent, strict=True)
        ]
        found = dict.fromkeys([path.name for path in folder.glob("*.spool")], 0)
        began = Beginning(
            time=headers[0]["time"], folder_ahead_s=-sender.clock_error_s, found=found
        )
        monkeypatch.setattr(spool, "beginning", lambda *_, began=began: began)
        label = spool.Label(
            prefix=settings.prefix, run=sim.keys.run, process=sender.name, server=""
        )
        spool.Spool.create(folder, label, parcels).close()
    outcomes = sync(settings, lambda _, run: drain_run(settings, run, "sync", lambda counts: None))
    assert [each.kept_because for each in outcomes if each.kept_because] == []


def whole_run(sim, from_files=False):
    """All that a reader can tell of each attempt, but for revisions and times."""
    attempts = []
    for attempt in range(len(sim.tree().attempts)):
        reader = sim.reader(attempt, from_files)
        results = {
            each.iteration: (dict(each), each.attempt, each.status, each.workers, each.missing)
            for each in reader.history()
        }
        attempts.append((results, dict(reader.latest() or {})))
    return attempts


def check_against_oracle(sim, starts):
    expected, tree = attempts_of(starts), sim.tree()
    assert (len(tree.starts), len(tree.attempts)) == (len(starts), len(expected))
    for number, (attempt, (results, latest)) in enumerate(
        zip(expected, whole_run(sim), strict=True)
    ):
        wanted = results_of(attempt)
        values = {
            n: {k: v for k, v in each[0].items() if ":" not in k} for n, each in results.items()
        }
        assert values == {n: pytest.approx(each) for n, each in wanted.items()}, f"attempt {number}"
        last = {key: value for each in wanted.values() for key, value in each.items()}
        assert {key: v for key, v in latest.items() if ":" not in key} == pytest.approx(last)
        said = " ".join(text for s in tree.starts if s.attempt == number for text in s.warnings)
        assert {words for words in GUESSES if words in said} == attempt.said
    state = sim.state()
    assert (state.refused, state.lost, state.published) == (0, 0, len(wanted))
    check_summary(sim, may_read_results=False)


@pytest.mark.parametrize("batch", range(int(os.environ.get("HISTORIES", 30)) // BATCH))
def test_any_history_of_restarts_gives_the_oracles_run_however_it_is_delivered(
    shared_server, tmp_path, monkeypatch, batch
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    url = shared_server.url
    for seed in range(batch * BATCH, (batch + 1) * BATCH):
        print("seed", seed)
        with closing(Recording(url)) as live:
            starts = play_live(live, seed)
            check_against_oracle(live, starts)
            with closing(Simulation(url)) as backlog, closing(Simulation(url)) as synced:
                play_backlog(backlog, live)
                play_spools(synced, live, tmp_path / str(seed), monkeypatch)
                wanted = whole_run(live)
                for delivered in (backlog, synced):
                    for (results, latest), own in zip(wanted, whole_run(delivered), strict=True):
                        assert own[0] == results
                        assert own[1] == latest


def upset_tiers(sim, mount, luck, history):
    """Saves, so that iterations leave Redis; and wipes Redis, with the store there or away."""
    draw = luck.random()
    if draw < 0.1:
        assert sim.save() is None
    elif draw < 0.14 and not history.may_go_back:  # Whatever history has of an iteration is sealed.
        assert sim.save() is None
        # What the dead have sent is in history, unless it was not merged yet.
        senders = [each for each in sim.senders if each.beating or sim.is_waiting()]
        again = {data for each in senders for data in each.sent}
        replayed = [data for _, data in sim.entries if data in again]
        sim.wipe()
        is_away = luck.random() < 0.3
        with mount.away() if is_away else nullcontext():
            for data in replayed:
                Simulation.append(sim, data, late=1)
            sim.step()
        assert sim.save() is None


def check_files_against_oracle(sim, starts):
    expected = attempts_of(starts)
    assert whole_run(sim, from_files=True) == whole_run(sim)
    for number, attempt in enumerate(expected):
        wanted, folder = results_of(attempt), ""
        if attempt is not expected[-1]:
            wanted = {n: wanted[n] for n in hidden_iterations(expected, number)}
            folder = f"attempts/{number}/"
        found = queried(sim.settings, sim.keys.run, f"{folder}results")
        values = {n: {k: v for k, v in own.items() if ":" not in k} for n, own in found.items()}
        assert values == {n: pytest.approx(each) for n, each in wanted.items()}, f"attempt {number}"
        found = queried(sim.settings, sim.keys.run, f"{folder}workers")
        assert own_values(found) == own_values({n: cells_of(attempt)[n] for n in wanted})


def own_values(cells):
    """An actor that flushes twice is one worker, and the oracle knows only its flushes."""
    return {
        (iteration, key): sum(own.values()) if key == "episodes" else sorted(own.values())
        for iteration, keys in cells.items()
        for key, own in keys.items()
    }


@pytest.mark.parametrize("batch", range(int(os.environ.get("HISTORIES", 10)) // BATCH))
def test_the_same_holds_when_iterations_leave_redis_and_redis_is_wiped(
    shared_server, tmp_path, monkeypatch, batch
):
    in_turn(monkeypatch)
    monkeypatch.setattr(room, "_HIDDEN_KEPT", 1)
    for seed in range(batch * BATCH, (batch + 1) * BATCH):
        print("seed", seed)
        mount, luck = Mount(tmp_path / str(seed)), random.Random(f"tiers {seed}")
        settings = {"history": mount.history, "redis_iterations": 1 + seed % 2}
        with closing(Recording(shared_server.url, **settings)) as sim:
            starts = play_live(sim, seed, partial(upset_tiers, sim, mount, luck))
            check_against_oracle(sim, starts)
            assert sim.save() is None
            assert len(sim.in_redis()) <= settings["redis_iterations"]
            check_against_oracle(sim, starts)
            check_files_against_oracle(sim, starts)
