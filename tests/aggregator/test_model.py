"""Random deliveries of one start of a job, drained and compared with a naive model.

For a longer search: MODEL_EXAMPLES=2000 pytest tests/aggregator/test_model.py
"""

import math
import os
from collections import Counter

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from support import naive_run
from support.histories import in_turn
from support.naive_run import Flush
from support.simulation import Simulation
from support.summaries import check_summary

ITERATIONS = st.integers(0, 6)
# How many workers, whether they say so, and whether they have a launch id.
JOBS = st.tuples(st.integers(1, 3), st.booleans(), st.booleans())
PICKS = st.integers(0, 5)
NUMBERS = st.integers(1, 9)
VALUES = st.fixed_dictionaries(
    {},
    optional={
        "x": NUMBERS,
        "steps": NUMBERS,
        "steps_rare": NUMBERS,
        "loss": NUMBERS | st.just(math.nan),
        "disputed": NUMBERS | st.just(math.nan),  # Workers disagree on its reducer.
    },
)
ROUNDS = st.lists(st.tuples(ITERATIONS, VALUES), max_size=4)


def rounded(fields):
    return {
        name: (round(value, 9) if value == value else "nan") if type(value) is float else value
        for name, value in fields.items()
    }


class RandomRun(RuleBasedStateMachine):
    def __init__(self, url, history):
        super().__init__()
        self.sim = Simulation(url, history=history, redis_iterations=1)
        self.senders = []  # Those that have not ended, newest first.
        self.absent = []  # The header of each rank that has yet to join.
        self.flushes = []
        self.sealed = set()
        self.refused = Counter()  # By sender.
        self.duplicates = self.floated = 0

    # Who takes part

    @initialize(job=JOBS, rounds=ROUNDS)
    def start(self, job, rounds):
        size, stated, named = job
        header = {"world_size": size if stated else None, "launch": "launch" if named else None}
        self._add(self.sim.join(0, **header))
        self.absent = [{"worker": n, **header} for n in range(1, size)]
        self.all_flush(rounds)

    @rule(pick=PICKS)
    def rank_joins(self, pick):
        if self.absent:
            self._add(self.sim.join(**self.absent.pop(pick % len(self.absent))))

    @rule(name=st.sampled_from([None, "evaluator"]))
    def guest_joins(self, name):
        self._add(self.sim.guest(name))

    @rule(pick=PICKS)
    def worker_forks(self, pick):
        if (parent := self._pick(pick)) and not parent.is_guest:
            self._add(self.sim.guest(parent=parent.name))

    @rule(pick=PICKS, cleanly=st.booleans())
    def ends(self, pick, cleanly):
        if sender := self._pick(pick):
            self.senders.remove(sender)
            if cleanly:
                self._deliver(sender)
                sender.close()
            sender.die()

    # What they send

    @rule(flushes=st.lists(st.tuples(PICKS, ITERATIONS, VALUES), min_size=1, max_size=4))
    def flush(self, flushes):
        for pick, iteration, values in flushes:
            if sender := self._pick(pick):
                self._flush(sender, iteration, values)

    @rule(rounds=ROUNDS)
    def all_flush(self, rounds):
        for iteration, values in rounds:
            for sender in self.senders[:4]:
                self._flush(sender, iteration, values)

    @rule(steps=NUMBERS)
    def guests_flush_with_no_iteration(self, steps):
        for sender in self.senders:
            if sender.is_guest and sender.header["worker"] != "guest/evaluator":
                self.floated += 1
                self._flush(sender, None, {f"mark{self.floated}": 1, "steps": steps})

    @rule(pick=PICKS, delayed=st.booleans())
    def link_changes(self, pick, delayed):
        if sender := self._pick(pick):
            self._deliver(sender)
            sender.held = delayed

    @rule(pick=PICKS, which=PICKS)
    def entry_is_added_again(self, pick, which):
        if sender := self._pick(pick):
            self.sim.append(sender.sent[-1 - which % len(sender.sent)])
            self.duplicates += 1

    # What the aggregator goes through

    @rule(seconds=st.sampled_from([0, 0.3, 1.1, 2.5, 16, 31]))
    def time_passes(self, seconds):
        self.sim.wait(seconds)

    @rule(commits=st.integers(0, 4))
    def aggregator_crashes(self, commits):
        self.sim.crash_after(commits)

    @rule()
    def saved_iterations_leave_redis(self):
        assert self.sim.save() is None

    @rule()
    def everything_is_sealed(self):
        self.sim.drain()
        self.sim.wait(3601)
        self._locate_floating()
        before, self.sealed = self.sealed, {each.iteration for each in self.flushes}
        furthest = max((each.iteration for each in self.flushes if each.counts), default=-1)
        for sender in self.senders:
            if not sender.is_guest:
                sender.lags_at |= {
                    n for n in self.sealed - before if sender.reached < n <= furthest
                }

    # The model

    def _add(self, sender):
        sender.is_guest, sender.unsent = "guest" in sender.header, []
        sender.reached, sender.lags_at = -1, set()
        self.senders.insert(0, sender)

    def _pick(self, pick):
        return self.senders[pick % len(self.senders)] if self.senders else None

    def _flush(self, sender, iteration, values):
        values = dict(values)
        if "disputed" in values:
            reducer = "sum" if int(sender.name.split("-")[1]) % 2 else "lifetime_sum"
            values["disputed"] = reducer, values["disputed"]
        sender.unsent.append((iteration, values))
        if not sender.held:
            self._deliver(sender)

    def _deliver(self, sender):
        sender.held = False
        for iteration, values in sender.unsent:
            worker, started = sender.header["worker"], sender.header["started"]
            counts = not sender.is_guest
            if iteration in self.sealed:
                values.pop("disputed", None)
                values, counts = self._deliver_to_sealed(sender, iteration, values)
            else:
                sender.flush(iteration, **values)
            if iteration is not None:
                sender.reached = max(sender.reached, iteration)
            self.flushes.append(Flush(worker, started, iteration, values, counts))
        sender.unsent = []

    def _deliver_to_sealed(self, sender, iteration, values):
        """A laggard must be taken whole. Anyone else is, or adds just the keys that are lacking."""
        sim = self.sim
        sim.step()  # Or several might be taken together.
        refused, workers = sim.state().refused, sim.get(iteration).workers
        sender.flush(iteration, **values)
        sim.step()
        is_refused, counts = sim.state().refused > refused, sim.get(iteration).workers > workers
        if iteration in sender.lags_at and sender.reached < iteration:
            assert counts and not is_refused
        there = {key for each in self.flushes if each.iteration == iteration for key in each.values}
        self.refused[sender] += is_refused
        return {k: v for k, v in values.items() if not (is_refused and k in there)}, counts

    def _locate_floating(self):
        """Where these go depends on timing. Each must be somewhere, and is then held to it."""
        for each in self.flushes:
            if each.iteration is None:
                [each.iteration] = self.sim.column(min(each.values))

    def teardown(self):
        try:
            if self.sim.senders:
                self.sim.drain()
                self._locate_floating()
                self._compare_results()
                self._compare_counts()
                check_summary(self.sim, may_read_results=False)
        finally:
            self.sim.close()

    def _compare_results(self):
        results, reader = naive_run.results(self.flushes), self.sim.reader()
        expected = {
            n: (
                rounded(naive_run.flat(metrics)),
                len({each.worker for each in self.flushes if each.iteration == n and each.counts}),
            )
            for n, metrics in results.items()
        }
        history = list(reader.history())
        assert {r.iteration: (rounded(r), r.workers) for r in history} == expected
        for result in history:
            assert (result.status == "complete") == (result.workers >= result.expected)
        latest = reader.latest()
        assert getattr(latest, "iteration", None) == max(results, default=None)
        assert rounded(latest or {}) == rounded(naive_run.flat(naive_run.latest(results)))

    def _compare_counts(self):
        sim, state, refused = self.sim, self.sim.state(), self.refused.total()
        assert len(sim.tree().starts) == 1
        assert (state.refused, state.duplicates, state.lost) == (refused, self.duplicates, 0)
        assert len(sim.dead_letters()) == refused
        for sender in self.senders:
            assert sender.record().refused == self.refused[sender]
        held = [fields[b"data"] for _, fields in sim.client.xrange(sim.keys.snapshots)]
        assert (state.held_entries, state.held_bytes) == (len(held), sum(map(len, held)))


@pytest.mark.parametrize("history", [None, "history"])
def test_drained_results_equal_a_naive_models_whatever_happened_on_the_way(
    shared_server, monkeypatch, history
):
    in_turn(monkeypatch)
    examples = int(os.environ.get("MODEL_EXAMPLES", 10 if history else 30))
    run_state_machine_as_test(
        lambda: RandomRun(shared_server.url, history),
        settings=settings(max_examples=examples, stateful_step_count=30, phases=[Phase.generate]),
    )
