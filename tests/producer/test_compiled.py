"""Logging from inside a step that `torch.compile` has taken over."""

import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.delivery import run_script
from support.offline import Offline, fields_of


class Counting:
    """A backend that runs each graph as it is."""

    def __init__(self):
        self.graphs = self.runs = 0

    def __call__(self, graph, _):
        def run(*inputs):
            self.runs += 1
            return graph(*inputs)

        self.graphs += 1
        return run


@pytest.fixture
def backend():
    torch.compiler.reset()
    return Counting()


def test_a_step_that_logs_14_keys_stays_one_graph_while_another_thread_flushes(rig, backend):
    (producer,), done = rig.ranks(1), threading.Event()

    @torch.compile(backend=backend, fullgraph=True)
    def step(x):
        total = x.sum()
        for number in range(14):
            producer.log_value(f"k{number}", total + number, reduce="sum")
        return total

    def flush():
        while not done.wait(0.001):
            producer.flush(0)

    step(torch.ones(3))
    (flusher := threading.Thread(target=flush)).start()
    try:
        for _ in range(99):
            step(torch.ones(3))
    finally:
        done.set()
        flusher.join()
    producer.flush(0)
    assert (backend.graphs, backend.runs) == (1, 100)
    assert rig.drain().get(0) == {f"k{number}": 100 * (3 + number) for number in range(14)}


def log_in_every_way(producer, handle, x, rate):
    loss = (2 * x).sum()
    producer.log_value(("train", "loss"), loss, weight=len(x))
    producer.log_values("each", x, percentiles=[50])
    producer.log_dict({"a": {"b": loss}, "none": None, "rate": rate}, key="d", reduce="max")
    producer.log_value("phase", "warm", reduce="item")
    producer.log_classification("c", x, x > 0, logits=True)
    producer.log_regression("r", x, 2 * x)
    producer.log_array("array", x[:2])
    handle(loss)
    return loss.mul_(100)


@pytest.mark.parametrize("compiler", ["counting", "aot_eager"])
def test_every_logging_call_gives_what_it_gives_uncompiled(backend, compiler):
    chosen = backend if compiler == "counting" else compiler
    results = []
    for step in (
        log_in_every_way,
        *[torch.compile(log_in_every_way, backend=chosen, fullgraph=True)] * 2,
    ):
        producer = Offline()
        handle = producer.metric("handle", reduce="sum")
        for length in range(2, 14):
            step(producer, handle, torch.arange(float(length), requires_grad=True), length / 8)
        results.append(producer.result())
    assert results[0] == results[1] == results[2] and results[0]["handle"] == 728
    assert backend.graphs <= 2  # The second is for lengths and rates that vary.


def test_a_timer_a_flush_and_a_checkpointed_block_split_the_graph_and_compile_no_more(backend):
    producer = Offline()

    def block(x):
        producer.log_value("inside", x.sum(), reduce="max")
        return x.sin()

    @torch.compile(backend=backend)
    def step(x):
        y = checkpoint(block, x * 2, use_reentrant=False)
        producer.log_value("n", y.numel(), reduce="sum")
        with producer.log_time("time"):
            y = y + 1
        producer.flush(0)
        return y + 1

    step(torch.ones(3))
    graphs = backend.graphs
    for _ in range(20):
        step(torch.ones(3))
    assert backend.graphs == graphs > 0
    for payload in producer.packed():
        assert {"inside": 6, "n": 3, "time:count": 1}.items() <= fields_of([payload]).items()
    assert len(producer.packed()) == 21


def test_a_step_that_falls_back_to_python_gets_none_of_our_code_compiled(backend):
    producer = Offline()

    @torch.compile(backend=backend)
    def step(x):
        for _ in range(2):
            torch._dynamo.graph_break()  # In a loop, so the compiler gives this function up.
            producer.log_values("n", x, reduce="sum")

    for _ in range(20):
        step(torch.ones(3))
    assert (producer.result(), backend.graphs) == ({"n": 120}, 0)


def test_torch_may_be_imported_after_the_producer_is_made(rig):
    run_script("""
        from runfold import Producer

        metrics = Producer("run", worker=0, world_size=1)
        metrics.log_value("n", 0, reduce="sum")
        import torch

        @torch.compile(backend="eager")
        def step(key, x):
            for _ in range(2):
                print(end="")  # A break in a loop, so the compiler meets our call on its own.
                metrics.log_value(key, x.sum())

        step("n", torch.ones(3))
        with torch.compiler.set_stance("fail_on_recompile"):
            for _ in range(29):
                step("n", torch.ones(3))
            step("new", torch.ones(3))
        metrics.flush(0)
    """)
    result = rig.drain().get(0)
    assert (result["n"], result["new"]) == (180, 3)
