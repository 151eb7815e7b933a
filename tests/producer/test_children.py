"""Whole scripts: forks, multiprocessing, DataLoader workers, exit and kill -9."""

import pytest

from support.delivery import run_script, spool_files
from support.ports import free_port


def test_a_forked_child_starts_empty_and_counts_as_a_guest(rig):
    run_script("""
        import os
        from runfold import Producer

        metrics = Producer("run")
        metrics.log_value("n", 5, reduce="sum")
        if os.fork() == 0:
            metrics.log_value("n", 2)
            metrics.close()
            os._exit(0)
        assert os.wait()[1] == 0
        metrics.close()
    """)
    [result] = rig.drain().history()
    assert (result["n"], result.workers, result.status) == (7, 1, "complete")


def test_forking_while_other_threads_log_and_flush_neither_hangs_nor_counts_twice(rig):
    run_script("""
        import os, sys, threading
        from runfold import Producer

        metrics = Producer("run", worker=0, world_size=1)
        count = metrics.metric("children", reduce="lifetime_sum")
        metrics.log_value("smooth", 1, ema_coeff=0.5)

        def work():
            for _ in range(300):
                metrics.log_values("parent", [1] * 100, reduce="lifetime_sum")
                metrics.flush(0)

        sys.setswitchinterval(1e-5)
        busy = threading.Thread(target=work)
        busy.start()
        for _ in range(8):
            if os.fork() == 0:
                count(1.0)
                metrics.close()
                os._exit(0)
        assert [os.wait()[1] for _ in range(8)] == [0] * 8
        busy.join()
    """)
    reader = rig.drain()
    assert (reader.get(0)["parent"], reader.get(0)["children"]) == (30_000, 8)
    assert reader.by_worker(0, "smooth") == {"0": 1}


@pytest.mark.parametrize("is_up", [True, False])
def test_no_background_thread_imports_a_module_whose_lock_a_fork_could_leave_held(rig, is_up):
    script = """
        import sys, threading
        from runfold import Producer
        from runfold.core.reducers import CHOICES

        def note_import(event, arguments):
            if event == "import" and threading.current_thread() is not threading.main_thread():
                imported.append(arguments[0])

        imported = []
        sys.addaudithook(note_import)
        metrics = Producer("run", url=sys.argv[1])
        for reduce in CHOICES:
            metrics.log_values(reduce, [1.0, 2.0, float("nan")], reduce=reduce)
            metrics.peek(reduce)
        for ids in (None, ["a", "b"]):
            scores = [[0.2, 0.7, 0.1], [0.5, 0.5, float("nan")]]
            metrics.log_classification(f"c {ids}", scores, [0, 1], ids=ids, top_k=2)
            metrics.log_classification(f"m {ids}", scores, [[0, 1, 1]] * 2, ids=ids)
            metrics.log_regression(f"r {ids}", [1, 2], [0, 1], ids=ids)
            metrics.log_values(f"v {ids}", [1, 2], ids=ids)
            metrics.log_array("a", scores)
            for key in "cmrv":
                metrics.peek(f"{key} {ids}")
        metrics.state_dict()
        metrics.flush()
        assert metrics.drain(60)
        metrics.close(0.5)
        assert not imported, imported
    """
    run_script(script, rig.url if is_up else f"redis://127.0.0.1:{free_port()}")


def test_a_child_that_is_forked_straight_after_the_producer_is_made_sends(rig):
    run_script("""
        import os, time
        from runfold import Producer

        metrics = Producer("run", worker=0, world_size=1)
        for _ in range(8):  # Each meets the parent's threads at another point of their start.
            if os.fork() == 0:
                metrics.log_value("n", 1, reduce="sum")
                metrics.flush(0)
                os._exit(metrics.close(30) != (1, 0, 0))
            time.sleep(0.001)
        assert [os.wait()[1] for _ in range(8)] == [0] * 8
        metrics.flush(0)
    """)
    assert rig.drain().get(0)["n"] == 8


def test_a_child_that_outlives_its_parent_does_not_keep_sync_from_the_parents_spool(rig):
    script = """
        import os, subprocess, sys
        from runfold import Producer

        metrics = Producer("run", url=sys.argv[1])
        metrics.flush(0)
        assert metrics.drain(60)
        started, ended = os.pipe(), os.pipe()
        if os.fork() == 0:
            os.write(started[1], b".")
            os.read(ended[0], 1)
            os._exit(0)
        os.read(started[0], 1)
        metrics.close(0)
        metrics.close(30)
        subprocess.run([sys.executable, "-m", "runfold.cli", "sync"], check=False)
        os.write(ended[1], b".")
        os.wait()
    """
    run_script(script, f"redis://127.0.0.1:{free_port()}")
    assert not spool_files(rig) and rig.reader().get(0) is not None


def test_a_child_that_exits_without_closing_sends_what_it_logged(rig):
    run_script("""
        import multiprocessing, os
        from runfold import Producer

        def work(metrics, method):
            global own
            metrics.log_value("n", 1)
            own = Producer("run", guest=True)
            own.log_value(method, 1, reduce="sum")

        if __name__ == "__main__":
            metrics = Producer("run")
            metrics.log_value("n", 100, reduce="sum")
            if os.fork() == 0:
                work(metrics, "os.fork")
                raise SystemExit
            os.wait()
            children = [
                multiprocessing.get_context(method).Process(target=work, args=(metrics, method))
                for method in ("fork", "spawn", "forkserver")
            ]
            for child in children:
                child.start()
            for child in children:
                child.join()
    """)
    [result] = rig.drain().history()
    assert result == {"n": 104, "os.fork": 1, "fork": 1, "spawn": 1, "forkserver": 1}
    assert (result.workers, result.status) == (1, "complete")


def test_dataloader_workers_are_guests_whether_forked_or_spawned(rig):
    pytest.importorskip("torch")
    run_script("""
        from torch.utils.data import DataLoader
        from runfold import Producer

        class Samples:
            def __init__(self, metrics):
                self.inherited, self.own = metrics, None

            def __len__(self):
                return 6

            def __getitem__(self, index):
                self.own = self.own or Producer("run", worker=0, world_size=1)
                self.own.log_value("own", 1, reduce="sum")
                self.inherited.log_value("inherited", 1, reduce="sum")
                return index

        if __name__ == "__main__":
            metrics = Producer("run", worker=0, world_size=1)
            for epoch, (method, count) in enumerate([("fork", 2), ("spawn", 1)]):
                metrics.log_value("inherited", 100, reduce="sum")
                samples = Samples(metrics)
                list(DataLoader(samples, num_workers=count, multiprocessing_context=method))
                metrics.flush(epoch)
                metrics.drain()
    """)
    history = list(rig.drain().history())
    assert history == [{"own": 6, "inherited": 106}] * 2
    assert [(result.workers, result.status) for result in history] == [(1, "complete")] * 2


@pytest.mark.parametrize("served", [True, False])
def test_a_lone_script_run_again_straight_after_a_kill_gives_the_new_numbers(rig, served):
    script = """
        import os, signal, sys, time
        from pathlib import Path
        from runfold import Producer

        metrics = Producer("run")
        for iteration in range(2):
            metrics.log_value("n", int(sys.argv[1]), reduce="sum")
            metrics.flush(iteration)
        metrics.drain()
        while any(Path(os.environ["XDG_STATE_HOME"]).rglob("*.spool")):  # It may have ended there.
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    if served:
        rig.serve(silence_s=600)
    for value in (100, 1):
        run_script(script, value, status=-9)
    assert [(r["n"], r.attempt) for r in rig.drain(silence_s=600).history()] == [(1, 1)] * 2
