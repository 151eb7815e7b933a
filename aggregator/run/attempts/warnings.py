"""What a start is told about whatever was guessed or overruled: the cause, and the remedy."""

from collections.abc import Collection

from runfold.aggregator.run.attempts.starts import Group

BY_CLOCKS = (
    "this start was put after the one before it by the machines' clocks, since Redis did not hear "
    "both as they began. If that is the wrong way round, start again with resume_from"
)

INTERLEAVED = (
    "this start logs an earlier one's keys among that one's iterations, so curves and lifetime "
    "totals have values of both. If it is a rerun, pass resume_from (-1 keeps nothing)"
)


def about_members(group: Group, stated: Collection[int | None], kept: int | None) -> list[str]:
    said = []
    if len(stated) > 1:
        values = ", ".join(map(str, sorted(stated, key=lambda n: -2 if n is None else n)[:5]))
        said.append(
            f"the workers of one start disagree on resume_from ({values}), so the run goes on from "
            f"iteration {kept}. Pass every worker the same"
        )
    if overruled := [p for p in group.returned if p.resume_from is not None]:
        said.append(
            f"worker {overruled[-1].worker} came back while the others went on, so its resume_from "
            "starts no attempt. To go back to a checkpoint, restart all workers"
        )
    if group.size and len(group.workers) > group.size:
        said.append(
            "the run has now had more workers than world_size, and values for one iteration merge. "
            "Give a worker that restarts the id that it had"
        )
    overwritten = [p.overwrote for p in group.everyone if p.overwrote is not None]
    return [*said, overwrite(min(overwritten))] if overwritten else said


def overwrite(iteration: int) -> str:
    return (
        f"an earlier process had logged some of the same keys, from iteration {iteration} on, and "
        "the later values stand. To keep both, use other keys; to restart from a checkpoint, pass "
        "resume_from, with the last iteration that will not be logged again"
    )


def rerun(kept: int, earlier_attempt: int) -> str:
    return (
        "this start logs an earlier one's keys again, so it begins a new attempt, as if with "
        f"resume_from={kept}; the earlier values are in attempt {earlier_attempt}. When restarting "
        "from a checkpoint, pass resume_from"
    )


def gap(kept: int, last: int) -> str:
    return (
        f"resume_from={kept}, but the run has results only up to iteration {last}, so curves have "
        "a gap and lifetime totals lack what fell in it. If the last job left a spool, run "
        "`runfold sync`; if resume_from is wrong, start again with the right one"
    )


def older_parent(kept: int, parent: int, newest: int) -> str:
    return (
        f"resume_from={kept} goes on from attempt {parent}, since attempt {newest} did not get "
        "that far. If the checkpoint is that attempt's after all, `runfold sync` its spool"
    )


def superseded(kept: float, attempt: int) -> str:
    return (
        f"superseded: the run has since been resumed from iteration {kept:.0f}, so what this start "
        f"logs past that shows only in attempt {attempt}. Stop it, or give each job its own run"
    )
