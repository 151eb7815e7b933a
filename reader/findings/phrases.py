"""The words that all kinds of finding share."""

from collections.abc import Sequence

from runfold.reader.findings.situation import Member, hosts_of
from runfold.reader.wording import some_of

_MOST_NAMED = 6


def ranks(workers: Sequence[str]) -> str:
    """Such as "ranks 0 and 2-63", from ids in worker order."""
    runs: list[list[str]] = []
    for worker in workers:
        last = runs[-1][-1] if runs else ""
        if last.isdecimal() and worker == str(int(last) + 1):
            runs[-1].append(worker)
        else:
            runs.append([worker])
    parts = [part for run in runs for part in ([run] if len(run) > 2 else [[w] for w in run])]
    texts = [part[0] if len(part) == 1 else f"{part[0]}-{part[-1]}" for part in parts[:_MOST_NAMED]]
    if more := sum(map(len, parts[_MOST_NAMED:])):
        texts.append(f"{more:,} more")
    noun = "rank" if all(worker.isdecimal() for worker in workers) else "worker"
    listed = f"{', '.join(texts[:-1])} and {texts[-1]}" if len(texts) > 1 else texts[0]
    return f"{noun}{'s' if len(workers) > 1 else ''} {listed}"


def who(members: Sequence[Member]) -> str:
    """Such as "rank 1 on node7"."""
    named, hosts = ranks([each.worker for each in members]), hosts_of(members)
    return f"{named} on {some_of(hosts, 3)}" if hosts else named
