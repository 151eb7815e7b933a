"""What a run is doing, in one word. Pure."""

from runfold.reader.findings.finding import Finding
from runfold.reader.findings.situation import Situation
from runfold.reader.sources.health import RunHealth


def run_state(run: RunHealth) -> str:
    states = {worker.state for worker in run.workers}
    if run.ended_as == "failed":
        return "failed"
    if (run.backlog or run.unpublished) and not run.aggregator:
        return "waiting"
    if "live" in states:
        return "running"
    is_cut_off = any(worker.state == "silent" and not worker.guest for worker in run.workers)
    return "stopped" if is_cut_off or run.ended_as else "finished"


def of_failed_command(situation: Situation) -> list[Finding]:
    """For a run that has failed although nothing has halted any of its workers."""
    if situation.failed_with is None:
        return []
    reached = [each.next_iteration for each in situation.members]
    detail = (
        f"the command ended with status {situation.failed_with}\n"
        "no worker has reported an exception, so see the command's own output"
    )
    return [Finding("failed", [], [], min(reached, default=None), None, detail, [], situation.now)]
