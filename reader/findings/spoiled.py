"""`nonfinite` and `diverged`: what spoils a run's numbers, from where it first did. Pure."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from runfold.reader.findings.finding import Finding
from runfold.reader.findings.phrases import ranks
from runfold.reader.findings.situation import Member, Sighting, Situation, Spell, hosts_of
from runfold.reader.wording import some_of

_KEYS_NAMED = 3


def find_spoiled(situation: Situation) -> list[Finding]:
    """Keys that began together make one finding. The fewer workers, the nearer to the cause."""
    alike = defaultdict(list)
    for spell in situation.spells:
        alike[spell.kind, spell.first.iteration, *spell.first.workers].append(spell)
    members = {each.worker: each for each in situation.members}
    found = [_finding(spells, members) for spells in alike.values()]
    return sorted(found, key=lambda finding: len(finding.workers))


def _finding(spells: Sequence[Spell], members: Mapping[str, Member]) -> Finding:
    kind, first = spells[0].kind, spells[0].first
    last = max((each.last for each in spells), key=lambda sighting: sighting.iteration)
    is_over = all(each.is_over for each in spells)
    hosts = hosts_of(members[worker] for worker in first.workers if worker in members)
    keys = some_of([each.key for each in spells], _KEYS_NAMED)

    if not is_over:
        when = f"since iteration {first.iteration}"
    elif last.iteration == first.iteration:
        when = f"at iteration {first.iteration} only"
    else:
        when = f"first at iteration {first.iteration} and last at {last.iteration}"
    if kind == "nonfinite":
        what = f"NaN or inf in {keys}"
        aside = "all sent it in the same iteration, so none stands out"
    else:
        what = f"unlike the others in {keys}"
        aside = "no value is the commonest, so none stands out"
    culprits = ranks(first.workers) if first.workers else ""
    place = f" on {some_of(hosts, 3)}" if hosts else ""
    lines = [f"{culprits}{place}, {when}: {what}" if culprits else f"{when}: {what}"]
    if _is_everyone(first):
        lines.append(aside)
    if last.workers and last.workers != first.workers:
        lines.append(f"at iteration {last.iteration} it is {ranks(last.workers)}")
    detail = "\n".join(lines)
    return Finding(
        kind, list(first.workers), hosts, first.iteration, spells[0].key, detail, _is_over=is_over
    )


def _is_everyone(sighting: Sighting) -> bool:
    return len(sighting.workers) >= sighting.among > 1
