"""Real Producers in this process: guests, throughput, restarts, and what workers are told."""

import json
import threading
import time

import pytest

from runfold import Producer
from runfold.producer.recording import recorder
from support.servers import poll


@pytest.fixture
def advance(monkeypatch):
    """Moves the monotonic clock on, as if the job had taken that much longer."""
    real, skipped = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(skipped))
    batch = recorder.Batch

    def batch_made_now(*arguments, **named):
        return batch(*arguments, **named, monotonic_time=time.monotonic())

    monkeypatch.setattr(recorder, "Batch", batch_made_now)
    return skipped.append


def warnings_of(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "runfold"]


def test_a_rate_covers_the_flushes_that_did_not_carry_its_key(rig, advance):
    began = time.monotonic()
    [worker] = rig.ranks(1)
    for iteration in range(10):
        advance(1)
        if iteration == 9:
            worker.log_value("steps", 1000, reduce="sum", with_throughput=True)
        worker.flush(iteration)
    longest_s = time.monotonic() - began
    assert 1000 / longest_s <= rig.drain().get(9)["steps:per_s"] <= 100


def test_a_rate_covers_only_the_time_since_its_key_was_last_flushed(rig, advance):
    [worker] = rig.ranks(1)
    for seconds in (1000, 100):
        advance(seconds)
        worker.log_value("steps", 1000, reduce="sum", with_throughput=True)
        worker.flush()
    assert 5 < rig.drain().get(1)["steps:per_s"] <= 10


def test_a_rate_ignores_a_restored_total_and_when_the_aggregator_reads_it(rig, advance):
    with rig.producer(0, 1) as before:
        before.log_value("steps", 1_000_000, reduce="lifetime_sum", with_throughput=True)
        before.flush(0)
    began = time.monotonic()
    ranks = rig.ranks(2, resume_from=0)
    advance(2)
    for worker in ranks:
        worker.log_value("steps", 100, reduce="lifetime_sum", with_throughput=True)
        worker.flush()
    longest_s = time.monotonic() - began
    rig.send()
    advance(60)
    result = rig.drain().get(1)
    assert result["steps"] == 1_000_200
    assert 200 / longest_s <= result["steps:per_s"] <= 100


@pytest.mark.parametrize("ranked", [True, False])
def test_eight_workers_that_start_at_the_same_instant_make_one_run(rig, ranked):
    together = threading.Barrier(8)

    def work(rank):
        together.wait()
        worker = rig.producer(rank, 8) if ranked else rig.producer()
        worker.log_value("rank", rank)
        worker.flush(0)

    threads = [threading.Thread(target=work, args=(rank,)) for rank in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    result = rig.drain().get(0)
    assert (result["rank"], result.workers, result.status) == (3.5, 8, "complete")
    assert len(rig.tree().attempts) == 1


def test_each_value_of_64_guests_lands_in_exactly_one_complete_iteration(rig):
    rig.serve()
    learners, guests = rig.ranks(2), [rig.producer(guest=True) for _ in range(64)]
    sent = []
    for iteration in range(5):
        for number, guest in enumerate(guests):
            if (number + iteration) % (1 + number % 4) == 0:
                sent.append(len(sent))
                guest.log_value("episode", sent[-1], reduce="item_series")
                guest.flush()
        for learner in learners:
            learner.flush(iteration)
        rig.reader().wait(iteration, 30)
    rig.send()
    for learner in learners:
        learner.close()
    history = list(rig.drain().history())
    assert sorted(value for result in history for value in result.get("episode", [])) == sent
    assert [(result.status, result.workers) for result in history] == [("complete", 2)] * 5


def test_every_s_flushes_in_the_background(rig):
    rig.serve()
    worker = rig.producer(0, 1, every_s=0.02)
    worker.log_value("n", 1, reduce="lifetime_sum")
    poll(lambda: rig.hash().get("n") == "1")
    worker.log_value("n", 2)
    poll(lambda: rig.hash().get("n") == "3")
    worker.close()
    iterations = [result.iteration for result in rig.drain().history()]
    assert iterations == list(range(len(iterations)))


def test_a_state_dict_carries_ema_and_rolling_state_over_a_resume(rig):
    def log(worker, value):
        worker.log_value("smooth", value, ema_coeff=0.5)
        worker.log_value("recent", value, reduce="rolling", window=2)
        worker.flush()

    with rig.producer(0, 1) as first:
        log(first, 0)
        log(first, 8)
        checkpoint = json.dumps(first.state_dict())
        log(first, 1000)
    second = rig.producer(0, 1, resume_from=1)
    second.load_state_dict(json.loads(checkpoint))
    log(second, 12)
    result = rig.drain().get(2)
    assert (result["smooth"], result["recent"], result["recent:count"]) == (8, 10, 3)


def cell(metrics, value):
    for iteration in range(3):
        metrics.log_value("n", value, reduce="lifetime_sum")
        metrics.flush(iteration)


def test_a_cell_run_again_gives_the_new_numbers(rig):
    rig.serve()
    for value in (100, 1):
        with Producer(rig.run, config={"value": value}) as metrics:
            cell(metrics, value)
    reader = rig.drain()
    assert [result["n"] for result in reader.history()] == [1, 2, 3]
    assert [reader.config(), rig.reader(attempt=0).config()] == [{"value": 1}, {"value": 100}]


def test_a_cell_run_again_that_never_closes_its_producer_gives_the_new_numbers(rig):
    for value in (1000, 100, 1):
        metrics = Producer(rig.run)
        cell(metrics, value)
        metrics.log_value("n", value)  # As if the cell had been interrupted.
    metrics.close()
    assert [result["n"] for result in rig.drain().history()] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"seal_bytes": 1}, "sealed: iteration 0 is sealed"),
        ({"keep_iterations": 1}, "removed: keep_iterations has removed iteration 0"),
    ],
)
def test_a_worker_is_warned_once_when_its_snapshots_are_refused(
    rig, caplog, monkeypatch, settings, cause
):
    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "0.02")
    worker = rig.producer(0, 1)
    cell(worker, 1)
    rig.send()
    rig.drain(**settings)
    for refused in (1, 2):
        worker.log_value("n", 1)
        worker.flush(0)
        rig.drain(**settings)
        assert rig.state().refused == refused
        poll(lambda: any(cause in line for line in warnings_of(caplog)))
    worker.close()
    assert sum(cause in line for line in warnings_of(caplog)) == 1


def test_a_worker_that_goes_on_after_a_resume_is_warned_once_and_loses_nothing(
    rig, caplog, monkeypatch
):
    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "0.02")
    worker, cause = rig.producer(0, 1), "superseded: the run has since been resumed"
    cell(worker, 1)
    rig.producer(0, 1, resume_from=-1).flush(0)
    for iteration in (3, 4):
        worker.log_value("n", 1)
        worker.flush(iteration)
        rig.drain()
        poll(lambda: any(cause in line for line in warnings_of(caplog)))
    worker.close()
    assert sum(cause in line for line in warnings_of(caplog)) == 1
    assert [result["n"] for result in rig.reader(attempt=0).history()] == [1, 2, 3, 4, 5]
    assert [dict(result) for result in rig.reader().history()] == [{}]


def test_a_worker_that_replaces_its_predecessors_values_is_told_of_resume_from(
    rig, caplog, monkeypatch
):
    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "0.02")
    with rig.producer(0, 1) as first:
        cell(first, 100)
    cell(rig.producer(0, 1), 1)
    assert [result["n"] for result in rig.drain().history()] == [1, 2, 3]
    poll(lambda: any("pass resume_from" in line for line in warnings_of(caplog)))
