"""What a worker reports of itself."""

import gc
import random
import signal
import subprocess
import threading
import time
import weakref

import pytest

from runfold.core.stacks import MAX_FRAMES, CodePlace, frames_of, place_of
from runfold.core.stored.reports import ANYWHERE, GUESTS, stored_reports, unpack_profiles
from runfold.producer.watching import effort, frames, pace
from runfold.producer.watching.frames import CallStack
from runfold.producer.watching.profiler import Profiler
from support.commands import python
from support.delivery import complaints, flush_numbers, numbers
from support.servers import poll

needs_stacks = pytest.mark.skipif(not frames.can_sample(), reason="there is no GIL")


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    monkeypatch.setenv("RUNFOLD_HEARTBEAT_S", "0.1")


def reports(rig):
    return stored_reports(rig.client.hgetall(rig.keys.reports))


def report_when(rig, condition):
    return poll(lambda: (report := reports(rig).get("0")) and condition(report) and report)


def run_script(source):
    head = "import os, signal, sys, threading\nfrom runfold import Producer\n"
    head += "def new(): return Producer('run', worker=0, world_size=1)\n"
    head += "def fail(): raise KeyError('lr')\n"
    return subprocess.run(python(head + source), capture_output=True, text=True, timeout=90)


ENDS = {
    "uncaught": ("m = new(); fail()", "failed"),
    "in a function": ("def main(): m = new(); fail()\nmain()", "failed"),
    "after a close in finally": ("m = new()\ntry: fail()\nfinally: m.close()", "failed"),
    "caught": ("m = new()\ntry: fail()\nexcept KeyError: m.close()", "closed"),
    "after a close": ("new().close(); fail()", "closed"),
    "in its thread": (
        "def main(): m = new(); fail()\nthreading.Thread(target=main).start()",
        "failed",
    ),
    "in a multiprocessing child": (
        "import multiprocessing as mp\ndef main(): m = new(); fail()\n"
        "mp.get_context('fork').Process(target=main).start()",
        "failed",
    ),
    "in a child that prints it and exits, as torch's do": (
        "import multiprocessing as mp\ndef main():\n m = new()\n try: fail()\n"
        " except Exception: sys.exit(1)\nmp.get_context('fork').Process(target=main).start()",
        "failed",
    ),
    "in a child that was forked while its parent handled an exception": (
        "import multiprocessing as mp\ndef main(): global m; m = new()\ntry: fail()\n"
        "except KeyError: mp.get_context('fork').Process(target=main).start()",
        "closed",
    ),
    "caught, and a later one has its address": (
        "m = new()\ntry: fail()\nexcept KeyError as error: m.close(); address = id(error)\n"
        "made = [KeyError() for _ in range(10_000)]\n"
        "raise next((each for each in made if id(each) == address), made[0])",
        "closed",
    ),
    "in another thread": ("m = new(); threading.Thread(target=fail).start()", "closed"),
    "in a forked child": ("m = new()\nif not os.fork(): m.flush(); fail()\nos.wait()", "closed"),
    "exit(0)": ("with new(): sys.exit(0)", "closed"),
    "exit(1)": ("with new():\n try: fail()\n except KeyError: sys.exit(1)", "failed"),
    "exit(143) from a handler that interrupts an except block": (
        "signal.signal(15, lambda *_: sys.exit(143))\n"
        "with new():\n try: fail()\n except KeyError: signal.raise_signal(15)",
        "stopped",
    ),
    "Ctrl-C": (
        "signal.signal(2, signal.default_int_handler); m = new(); signal.raise_signal(2)",
        "stopped",
    ),
}


@pytest.mark.parametrize("name", ENDS)
def test_how_a_script_ends_is_reported(rig, name):
    source, how = ENDS[name]
    run_script(source)
    ending = reports(rig)["0"].ending
    assert ending.how == how
    if how == "failed":
        assert (ending.error, ending.message) == ("KeyError", "'lr'")
        assert str(frames_of(ending.traceback)[-1]) == "fail (<string>:4)"


def test_the_scripts_own_hook_and_handler_keep_working_and_the_failure_is_still_seen(rig):
    done = run_script(
        "signal.signal(signal.SIGTERM, lambda *_: print('handled'))\n"
        "hook = sys.excepthook; m = new(); m.flush(); m.drain(); assert sys.excepthook is hook\n"
        "sys.excepthook = lambda kind, *_: print('hooked', kind.__name__)\n"
        "signal.raise_signal(signal.SIGTERM); fail()"
    )
    assert (done.returncode, done.stdout) == (1, "handled\nhooked KeyError\n")
    assert reports(rig)["0"].ending.how == "failed"


def test_an_exception_that_cannot_be_printed_still_leaves_the_block(rig):
    class UnprintableError(Exception):
        def __str__(self):
            raise RuntimeError

    with pytest.raises(UnprintableError), rig.producer(0, 1):
        raise UnprintableError
    assert reports(rig)["0"].ending.error == "UnprintableError"


@needs_stacks
def test_a_killed_workers_last_report_stays_and_has_no_variables(rig):
    source = """
        import time
        from runfold import Producer
        def read_shard(password, depth):
            read_shard(password, depth - 1) if depth else time.sleep(60)
        with Producer("run", worker=0, world_size=1) as metrics, metrics.log_time("time/data"):
            read_shard("hunter2", 500)
    """
    with subprocess.Popen(python(source)) as process:
        try:
            report_when(rig, lambda report: report.timers)
        finally:
            process.send_signal(signal.SIGKILL)
    report, stored = reports(rig)["0"], rig.client.hget(rig.keys.reports, "0")
    assert (report.pid, report.timers, report.ending) == (process.pid, ["time/data"], None)
    assert 2**24 < report.memory_bytes < 2**34
    assert len(frames_of(report.stack)) == MAX_FRAMES
    assert str(place_of(frames_of(report.stack))) == "read_shard (<string>:5)"
    assert b"hunter2" not in stored


def test_with_watch_off_there_is_progress_and_timers_but_no_stack(rig, monkeypatch):
    monkeypatch.setenv("RUNFOLD_WATCH", "false")
    producer = rig.producer(0, 1)
    flush_numbers(producer, range(5))
    assert producer.drain(30)
    with producer.log_time("outer"), producer.log_time("inner"):
        report = report_when(rig, lambda report: report.timers)
    assert (report.timers, report.iteration) == (["outer", "inner"], 4)
    assert (report.stack, report.profile) == ("", None) and report.rhythm_s < 1


def test_logging_is_progress_and_a_timers_empty_flush_is_none(rig):
    producer = rig.producer(0, 1, every_s=0.05)
    report_when(rig, lambda report: report.idle_s > 0.8 and report.iteration)
    other = rig.producer(1, 1)

    def has_moved():
        producer.log_value("loss", 1.0)
        other.log_value("loss", 1.0)
        found = reports(rig)
        return all(w in found and found[w].idle_s < 0.5 and found[w].rhythm_s for w in "01")

    poll(has_moved)


def test_a_thread_that_computes_is_told_from_one_that_is_blocked(rig, monkeypatch):
    monkeypatch.setattr(effort, "_BUSY_SHARE", 0.005)  # The machine may be overloaded.
    may_block, may_end = threading.Event(), threading.Event()

    def train():
        with rig.producer(0, 1):
            while not may_block.is_set():
                sum(range(1_000))
            may_end.wait()

    (thread := threading.Thread(target=train)).start()
    try:
        report_when(rig, lambda report: report.is_computing)
        may_block.set()
        assert not report_when(rig, lambda report: not report.is_computing).ending
    finally:
        may_block.set()
        may_end.set()
        thread.join()


def test_guests_share_one_report(rig):
    for _ in range(3):
        with rig.producer(guest=True) as guest:
            guest.flush(0)
    assert reports(rig).keys() == {GUESTS}


def test_a_fault_in_the_watching_is_one_warning_and_loses_nothing(rig, monkeypatch, caplog):
    for method in ("note_sample", "whereabouts"):
        monkeypatch.setattr(pace.Pace, method, lambda *_: 1 / 0)
    with rig.producer(0, 1) as producer:
        flush_numbers(producer, range(3))
    assert numbers(rig.drain()) == [1, 2, 3]
    assert sum("ZeroDivisionError" in text for text in complaints(caplog)) == 1


@needs_stacks
def test_sampling_keeps_no_variable_alive_and_leaves_the_scripts_state_alone(rig):
    class Batch:
        pass

    def step():
        batch = Batch()
        report_when(rig, lambda report: "step\t" in report.stack)
        return weakref.ref(batch)

    state, producer = random.getstate(), rig.producer(0, 1)
    gc.disable()
    try:
        batch = step()
        poll(lambda: batch() is None)
        assert not gc.isenabled()
    finally:
        gc.enable()
    assert random.getstate() == state
    producer.close()
    poll(lambda: all(each.name != "runfold-sampler" for each in threading.enumerate()))


RETURNING_DURING_A_COLLECTION = """
import gc, itertools
from runfold.producer.watching.frames import Stacks

def descend(depth):
    return descend(depth - 1) if depth else (is_deep.set(), may_return.wait())

def let_it_return(phase, info):
    if threading.current_thread() is not thread and next(collections) == fatal:
        may_return.set()
        thread.join()

for fatal in range(200):
    is_deep, may_return, collections = threading.Event(), threading.Event(), itertools.count()
    thread = threading.Thread(target=descend, args=[800])
    thread.start()
    is_deep.wait()
    gc.callbacks.append(let_it_return)
    gc.set_threshold(1)
    Stacks().walk([thread.ident])
    gc.callbacks.pop()
    may_return.set()
    thread.join()
assert gc.isenabled()
"""


@needs_stacks
def test_a_thread_that_returns_while_it_is_sampled_does_not_crash_python():
    done = run_script(RETURNING_DURING_A_COLLECTION)
    assert (done.returncode, done.stderr) == (0, "")


@needs_stacks
def test_no_variable_is_held_while_a_stack_is_described(rig, monkeypatch):
    class Batch:
        pass

    is_describing, may_go_on, real = threading.Event(), threading.Event(), frames.Frame

    def slow_frame(function, *rest):
        if function == "step":
            is_describing.set()
            may_go_on.wait(30)
        return real(function, *rest)

    def step():
        batch = Batch()
        assert is_describing.wait(30)
        return weakref.ref(batch)

    monkeypatch.setattr(frames, "Frame", slow_frame)
    with rig.producer(0, 1):
        is_freed = step()() is None
        may_go_on.set()
    assert is_freed


@pytest.mark.parametrize("watch", ["true", "false"])
def test_a_shell_that_waits_for_its_user_is_not_idle(rig, monkeypatch, watch):
    monkeypatch.setenv("RUNFOLD_WATCH", watch)
    source = """
        import _thread, sys, sysconfig, time
        sys.ps1 = "In : "
        shell = "import runfold; m = runfold.Producer('run', worker=0, world_size=1); input()"
        launcher = compile(shell, sysconfig.get_path("scripts") + "/ipython", "exec")
        _thread.start_new_thread(exec, (launcher, {}))  # So that no frame is this script's.
        time.sleep(60)
    """
    with subprocess.Popen(python(source), stdin=subprocess.PIPE) as process:
        try:
            began = report_when(rig, lambda report: True).at
            assert report_when(rig, lambda report: report.at > began + 2).idle_s < 1.5
        finally:
            process.kill()


def test_a_blocking_call_is_told_from_another_on_its_line():
    def raised_in(work):
        with pytest.raises((TypeError, ValueError)) as caught:
            work()
        return place_of(frames_of(frames.traceback_text(caught.tb))).waits_in

    class Tensor:
        item = int

    assert raised_in(lambda: time.sleep(Tensor.item("x"))) == "item"
    assert raised_in(lambda: time.sleep(-1 + Tensor.item("0"))) == ""


def test_a_pause_is_remembered_by_its_line_and_a_changing_stack_is_moving():
    def at(line):
        return CallStack(f"line {line}", CodePlace("f", "train.py", line), True)

    own = pace.Pace(0.0)
    for second in range(1, 4):
        own.note_progress(second / 10, is_flush=True)
    for sample in range(50):
        own.note_sample(at(1 if sample else 2))
    assert own.whereabouts() == ("line 1", False)
    for sample in range(50):
        own.note_sample(at(3 + sample % 2))
    assert own.whereabouts()[1]
    own.note_progress(10.3, is_flush=True)
    assert own.pauses == dict.fromkeys((ANYWHERE, "train.py:1", "train.py:3", "train.py:4"), 10.0)
    assert own.rhythm_s() == pytest.approx(0.1)


def test_a_long_step_weighs_as_one_and_the_profiles_stay_small():
    profiler, now = Profiler(), 0.0
    working, waiting = CodePlace("forward", "m.py", 1), CodePlace("step", "t.py", 2, "backward")
    for step in range(20_000):
        samples = [waiting] * 100 if step % 10 == 9 else [working, working._replace(line=step)]
        for place in samples:
            profiler.note_sample(place)
        profiler.note_flush(now := now + len(samples) / 10, step)
    recent, past = profiler.recent(), unpack_profiles(profiler.past)
    assert recent.waiting == pytest.approx(0.1, abs=0.02) and recent.step_s == pytest.approx(0.2)
    assert len(past) == 12 and past[0].first == 1 and past[-1].last > 19_950
    assert len(recent.pack()) + len(profiler.past) < 1_500
