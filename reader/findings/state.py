"""What a run is doing, in one word. Pure."""

from runfold.reader.sources.health import RunHealth


def run_state(run: RunHealth) -> str:
    states = {worker.state for worker in run.workers}
    if (run.backlog or run.unpublished) and not run.aggregator:
        return "waiting"
    if "live" in states:
        return "running"
    is_cut_off = any(worker.state == "silent" and not worker.guest for worker in run.workers)
    return "stopped" if is_cut_off else "finished"
