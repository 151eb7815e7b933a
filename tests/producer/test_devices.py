"""Tensors on a GPU never make the training thread wait: on a stand-in, and on a GPU if any."""

import gc
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pytest import approx

from runfold.producer.integrations.managed import ManagedProducer
from support.delivery import complaints
from support.offline import Offline, fields_of
from support.servers import poll
from support.standin import Gpu

# Unlike a missing server, this may skip in CI, whose machines have no GPU.
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

EXPECTED = {
    "one": 1.5,
    "weighted": 3.5,
    "weighted:weight": 40,
    "many": 2,
    "many:p100": 3,
    "each": 1.75,
    "listed": 3,
    "d/a": 2,
    "d/b": 3,
    "handle": 1,
    "item": [[1, 2], [3, 4]],
    "series": [True, False],
    "spoiled:nan": 1,
}


@pytest.fixture
def gpu(monkeypatch):
    return Gpu(monkeypatch)


def prepare(tensor):
    """Makes the tensors, which may wait for the device, and returns what logs them in every way."""
    loss, values = tensor(1.5, torch.bfloat16), tensor([1.0, 2.0, 3.0], torch.float16)
    one, two, four, ten = (tensor(number, torch.int64) for number in (1, 2, 4, 10))
    weights, square = tensor([2, 1, 1], torch.float64), tensor([[1, 2], [3, 4]], torch.int64)
    flags, nan = tensor([True, False], torch.bool), tensor([math.nan], torch.float32)

    def log(producer):
        producer.log_value("one", loss)
        producer.log_value("weighted", 2.0, weight=ten)
        producer.log_value("weighted", four, weight=30)
        producer.log_values("many", values, percentiles=True)
        producer.log_values("each", values, weight=weights)
        producer.log_values("listed", [1.0, two, 4.0], weight=[one, 0, two])
        producer.log_dict({"a": values, "b": [two, four]}, key="d")
        producer.metric("handle", reduce="ema")(one)
        producer.log_value("item", square, reduce="item")
        producer.log_values("series", flags, reduce="item_series")
        producer.log_value("spoiled", nan)
        for changed in (loss, values, ten, weights, square):
            changed.add_(100)

    return log


def picked(result):
    return {name: result[name] for name in EXPECTED}


def test_the_stand_in_notices_each_way_of_reading(gpu):
    tensor = gpu.tensor(1.0)
    reads = [float, bool, torch.Tensor.item, torch.Tensor.tolist, lambda t: t.to("cpu")]
    for count, read in enumerate(reads, 1):
        read(tensor)
        assert len(gpu.stalls) == count


def test_logging_and_flushing_wait_for_nothing_and_make_one_copy_to_the_host(rig, gpu):
    (producer,) = rig.ranks(1)
    with gpu.busy():
        for iteration in range(3):
            prepare(gpu.tensor)(producer)
            with producer.log_time("step", device="cuda"):
                gpu.clock_ms += 250
            assert gpu.copies_to_host == iteration
            producer.flush()
            assert gpu.copies_to_host == iteration + 1
    assert gpu.stalls == []
    results = list(rig.drain().history())
    assert [picked(result) for result in results] == [EXPECTED] * 3
    assert [result["step"] for result in results] == [0.25] * 3


def prepare_evaluation(tensor):
    scores = tensor([[2.0, 0, 1], [0, 3, 1], [0, 1, 2], [9, 0, 0]], torch.bfloat16)
    targets, flags = tensor([0, 1, 1, -100], torch.int64), tensor([True] * 4, torch.bool)
    ids = tensor([2**60, 2**60 + 1, 2**60, 5], torch.int64)  # As floats, the first three are one.

    def log(producer):
        producer.log_classification("c", scores, targets, ids=ids, logits=True, ignore_index=-100)
        producer.log_classification("labels", list(flags.unbind()), [1, 0, 1, 1])
        producer.log_regression("r", scores[:, :1], targets)
        producer.log_values("v", scores[:, 0], ids=ids, weight=flags)
        producer.log_values("h", scores[0], bins=4)
        producer.log_array("a", scores, reduce="max")
        for changed in (scores, targets, ids):
            changed.add_(100)

    return log


def evaluated_on_the_host():
    producer = Offline()
    prepare_evaluation(lambda values, dtype: torch.tensor(values, dtype=dtype))(producer)
    fields = producer.result()
    assert (fields["c/count"], fields["c:duplicates"], fields["v:count"]) == (2, 1, 3)
    return fields


@pytest.mark.parametrize("kind", ["cuda", "xla"])
def test_an_evaluation_waits_for_nothing(rig, monkeypatch, kind):
    gpu, (producer,) = Gpu(monkeypatch, kind), rig.ranks(1)
    with gpu.busy():
        prepare_evaluation(gpu.tensor)(producer)
        producer.flush()
    assert (gpu.stalls, gpu.copies_to_host) == ([], kind == "cuda")
    assert rig.drain().get(0) == evaluated_on_the_host()


@pytest.mark.parametrize(
    ("scores", "targets", "cause"),
    [([0.5, 2.5], [0, 1], "a score is 2.5"), ([0.5, 0.5], [0, 2], "a target is 2, outside 0 to 1")],
)
def test_bad_input_on_a_device_is_an_error_in_the_result(rig, gpu, caplog, scores, targets, cause):
    good, bad = rig.ranks(2)
    bad.log_classification("x", gpu.tensor(scores), gpu.tensor(targets))
    assert gpu.stalls == []
    with pytest.raises(ValueError, match=f"key 'x': {cause}"):
        bad.peek("x")
    for iteration in range(2):
        for producer in (good, bad):
            producer.log_classification("x", [0.9], [1])
            producer.flush(iteration)
    spoiled, later = rig.drain().history()
    assert spoiled["x:error"].startswith(f"key 'x': worker 1: {cause}") and cause in caplog.text
    assert not [name for name in spoiled if "/" in name]
    assert later["x/count"] == 2 and "x:error" not in rig.reader().latest()


def test_a_long_evaluation_leaves_few_scores_on_the_device(gpu):
    producer, most = Offline(), 0
    scores, targets = gpu.tensor(torch.rand(256, 1000)), gpu.tensor(torch.arange(256))
    for _ in range(12):
        producer.log_classification("x", scores, targets)
        most = max(most, sum(each.numel() for each in gpu.live.values()))
    assert most < 1_500_000 and gpu.stalls == []
    assert producer.result()["x/count"] == 12 * 256


def test_a_device_without_streams_is_read_in_the_background(rig, monkeypatch):
    gpu = Gpu(monkeypatch, "xla")
    (producer,) = rig.ranks(1)
    with gpu.busy():
        prepare(gpu.tensor)(producer)
        producer.flush()
    assert picked(rig.drain().get(0)) == EXPECTED
    assert gpu.stalls == []


def test_a_tensor_on_mps_is_touched_by_the_callers_thread_alone(rig, monkeypatch):
    gpu = Gpu(monkeypatch, "mps")
    (producer,) = rig.ranks(1, every_s=0.01)
    producer.log_value("x", gpu.tensor(2.0), reduce="sum")
    poll(lambda: producer.peek("x", None) is None)  # The timer's thread has flushed it.
    producer.close()
    offline = Offline()
    prepare(gpu.tensor)(offline)
    with ThreadPoolExecutor(1) as other:
        assert picked(other.submit(offline.result).result()) == EXPECTED
    assert rig.drain().latest()["x"] == 2
    assert gpu.threads == {threading.current_thread()}


def test_a_step_is_timed_on_xpu(monkeypatch):
    gpu, producer = Gpu(monkeypatch, "xpu"), Offline()
    with producer.log_time("step", device="xpu"):
        gpu.clock_ms += 250
    assert (producer.result()["step"], gpu.stalls) == (0.25, [])


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_a_span_between_two_hooks_is_timed_on_its_device(rig, monkeypatch, kind):
    gpu, managed = Gpu(monkeypatch, kind), ManagedProducer("run", {})
    managed.open_training(None)
    managed.start("time/step", torch.device(kind))
    gpu.clock_ms += 250
    managed.stop("time/step")
    managed.flush(1)
    managed.close()
    assert (rig.drain().get(1)["time/step"], gpu.stalls) == (0.25, [])


def test_results_flow_while_the_host_stays_two_steps_ahead_of_the_gpu(rig, gpu):
    rig.serve()
    (producer,) = rig.ranks(1)
    with gpu.busy():
        for step in range(6):
            producer.log_value("x", gpu.tensor(step))
            producer.flush(step)
            gpu.finish_all_but(4)  # Each flush queues a copy and an event.
            if step >= 2:
                assert rig.reader().wait(step - 2, 30)["x"] == step - 2
    assert gpu.stalls == []


def test_heartbeats_go_on_and_no_flush_waits_while_the_gpu_does_not_answer(rig, gpu, monkeypatch):
    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "0.01")
    (producer,) = rig.ranks(1)
    with gpu.busy():
        producer.log_value("x", gpu.tensor(1.0))
        for _ in range(2000):  # Far more than the packer may otherwise fall behind.
            producer.flush(0)
        beats = set()
        poll(lambda: beats.update(rig.client.hvals(rig.keys.beats)) or len(beats) > 3)
    assert producer.close(30) == (2000, 0, 0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_never_frees_or_uses_what_its_parent_holds_on_the_gpu(rig, gpu):
    (producer,) = rig.ranks(1)
    with gpu.busy():
        for flushes in (True, True, False):  # With the packer, in the queue, and in the track.
            with producer.log_time("step", device="cuda"):
                producer.log_value("x", gpu.tensor(1.0), reduce="sum")
            if flushes:
                producer.flush(0)
        with producer.log_time("step", device="cuda"):
            gc.collect()
            held = len(gpu.live), len(gpu.events)
            child = os.fork()
        if child == 0:
            try:
                producer.close()
                del producer
                gc.collect()
            finally:
                os._exit((len(gpu.live), len(gpu.events)) != held)
    assert held == (1, 9) and os.waitpid(child, 0)[1] == 0
    producer.flush(0)
    assert rig.drain().get(0)["x"] == 3


def test_each_stream_copies_its_own_values(gpu):
    producer = Offline()
    producer.log_value("x", gpu.tensor(1.0), reduce="sum")
    with gpu.on_stream("side"):
        producer.log_value("x", gpu.tensor(2.0))
    assert (producer.result(), gpu.copies_to_host) == ({"x": 3}, 2)


@pytest.mark.parametrize(("length", "calls"), [(1, 4500), (100_000, 40)])
def test_device_memory_stays_bounded_without_a_flush(rig, gpu, length, calls):
    (producer,) = rig.ranks(1)
    values, most_tensors = gpu.tensor(torch.ones(length)), 0
    with gpu.busy():
        for call in range(calls):
            producer.log_values(f"x{call % 3}", values, reduce="sum")
            most_tensors = max(most_tensors, len(gpu.live) - 1)
        producer.flush()
    assert 0 < most_tensors <= min(2000, 1_000_000 // length)
    assert gpu.stalls == []
    assert sum(rig.drain().get(0).values()) == length * calls


def test_folding_what_has_arrived_does_not_synchronise(gpu):
    producer, value = Offline(), gpu.tensor(1.0)
    for _ in range(2100):
        producer.log_value("x", value, reduce="sum")
    assert (producer.result(), gpu.copies_to_host, gpu.stalls) == ({"x": 2100}, 2, [])


def test_no_graph_is_kept_on_the_device(gpu):
    producer = Offline()
    producer.log_value("x", gpu.tensor(2.0).requires_grad_().mul(3))
    assert [tensor.requires_grad for tensor in gpu.live.values()] == [False]
    assert producer.peek("x") == 6


@pytest.mark.parametrize("fails", ["before the flush", "after the flush"])
def test_after_a_devices_fault_the_hosts_values_are_still_sent(gpu, fails, caplog):
    producer = Offline()
    producer.log_value("on device", gpu.tensor(1.0))
    producer.log_value("on host", 2.0, reduce="sum")
    gpu.fault = "device-side assert" if fails == "before the flush" else None
    producer.flush(0)
    gpu.fault = "device-side assert"
    assert (fields_of(producer.packed()), producer.outbox.dropped) == ({"on host": 2}, 1)
    [warning] = complaints(caplog)
    assert warning.endswith(": can't read ['on device'] from their device: device-side assert")


def test_a_negative_weight_on_a_device_counts_as_a_nan(gpu):
    producer = Offline()
    producer.log_values("x", [1.0, 2.0], weight=gpu.tensor([-1, 1]))
    assert {"x": 2, "x:nan": 1}.items() <= producer.result().items()


@pytest.mark.parametrize("shape", [(2049,), (1, 1, 1, 1), (100_000, 0)])
def test_an_item_on_a_device_that_might_be_too_large_is_refused_at_the_call(gpu, shape):
    with pytest.raises(ValueError, match="key 'x': an item on a device may have at most 2048"):
        Offline().log_value("x", gpu.tensor(torch.zeros(shape)), reduce="item")


@needs_cuda
def test_nothing_synchronises_on_a_real_gpu(rig):
    (producer,) = rig.ranks(1)
    log = prepare(lambda values, dtype: torch.tensor(values, dtype=dtype, device="cuda"))
    one = torch.ones((), device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchroniz"):
            one.item()
        with producer.log_time("step", device="cuda"):
            log(producer)
        for _ in range(5000):
            producer.log_value("folded", one, reduce="sum")
        producer.flush()
        result = rig.drain().get(0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (picked(result), result["folded"]) == (EXPECTED, 5000)
    assert result["step"] > 0


@needs_cuda
def test_a_real_gpus_time_is_that_of_its_work_and_its_memory_stays_bounded(rig):
    (producer,) = rig.ranks(1)
    values = torch.ones(100_000, device="cuda")
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with producer.log_time("step", device=values.device):
        start.record()
        torch.cuda._sleep(500_000_000)
        stop.record()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(200):
        producer.log_values("x", values, reduce="sum")
    assert torch.cuda.max_memory_allocated() - before < 20_000_000
    producer.flush()
    result = rig.drain().get(0)
    assert result["step"] >= start.elapsed_time(stop) / 1000 > 0
    assert result["x"] == approx(20_000_000)


@needs_cuda
def test_an_evaluation_on_a_real_gpu_causes_no_synchronisation(rig):
    (producer,) = rig.ranks(1)
    log = prepare_evaluation(lambda values, dtype: torch.tensor(values, dtype=dtype, device="cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        log(producer)
        producer.flush()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert rig.drain().get(0) == evaluated_on_the_host()
