"""`slow`: workers or hosts that hold up most steps, and since when. Pure."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

import numpy as np

from runfold.core.names import worker_order
from runfold.core.stacks import CodePlace
from runfold.core.stored.reports import Profile, merged, unpack_profiles
from runfold.reader.findings.finding import Finding, StackGroup
from runfold.reader.findings.lags import Lag, busiest_place, lags, waiting_place, waiting_timer
from runfold.reader.findings.phrases import ranks, who
from runfold.reader.findings.situation import Member, Situation, Trends, hosts_of
from runfold.reader.wording import some_of

_MOST_FINDINGS = 20
_COMPARED_WITH = 8  # Other workers' profiles.
_LEVEL_FROM = 9  # The last values of a trend, which show how it stands now.


def find_slow(situation: Situation) -> list[Finding]:
    """One for each timer or line, the greatest delay first."""
    profiles = profiles_of(situation)
    found = sorted(lags(situation, profiles), key=lambda lag: worker_order(lag.worker))
    slow = {lag.worker for lag in found}
    others = {worker: each for worker, each in profiles.items() if worker not in slow}
    some_others = list(others.values())[:_COMPARED_WITH]
    alike: dict[object, list[tuple[Lag, CodePlace | None]]] = defaultdict(list)
    for lag in found:
        own = profiles.get(lag.worker)
        place = busiest_place(own, some_others, lag.key) if own else None
        alike[lag.key or (place and (place.file, place.function))].append((lag, place))
    lots = sorted(alike.values(), key=lambda lot: -max(lag.excess_s for lag, _ in lot))
    return [_finding(situation, lot, slow, others) for lot in lots[:_MOST_FINDINGS]]


def profiles_of(situation: Situation) -> dict[str, Profile]:
    """Each member's, of the time that is asked about."""
    found, until = {}, situation.until
    for member in situation.members:
        if not (member.report and member.report.profile):
            continue
        if until is None or member.report.profile.last <= until:
            found[member.worker] = member.report.profile
            continue
        past = [
            each
            for each in unpack_profiles(member.report.past)
            if each.last >= situation.start and each.first + each.last <= 2 * until
        ]
        if past:
            found[member.worker] = merged(past[-2:])
    return found


def _finding(
    situation: Situation,
    lot: Sequence[tuple[Lag, CodePlace | None]],
    slow: set[str],
    others: Mapping[str, Profile],
) -> Finding:
    known = {each.worker: each for each in situation.members}
    workers = [lag.worker for lag, _ in lot]
    members = [known.get(worker) or Member(worker, "closed", 0.0) for worker in workers]
    lag = sorted((lag for lag, _ in lot), key=lambda lag: lag.own_s)[len(lot) // 2]
    [(place, _)] = Counter(place for _, place in lot).most_common(1)
    since = onset(situation.trends, lag, workers)
    line = f"{place}, inside {place.timer}" if place and place.timer else str(place or "")
    if lag.key:
        what = f"{_times(lag)} in {lag.key}" + (f", mostly in {place}" if place else "")
    else:
        what = f"{_times(lag)} for its part of a step" + (f", mostly in {line}" if place else "")
    when = "" if since is None else f", since iteration {since}"
    waiting = list(_waiting_groups(situation, lag, slow, others))
    lines = [f"{_named(situation, members, slow)}{when}: {what}"]
    lines += [
        f"{ranks(each.workers)} wait{'s' * (len(each.workers) == 1)} in {each.where}"
        for each in waiting
    ]
    shown = [StackGroup(workers, "culprit", line or lag.key), *waiting]
    at = lag.key or line or None
    return Finding("slow", workers, hosts_of(members), since, at, "\n".join(lines), shown)


def _times(lag: Lag) -> str:
    both = f"{_seconds(lag.own_s)} against {_seconds(lag.others_s)}"
    if not lag.key:  # The others' share may rest on a handful of samples.
        return f"about {_seconds(lag.excess_s)} more than the others"
    if lag.ratio >= 1000:
        return both
    return f"{lag.ratio:.{0 if lag.ratio >= 9.95 else 1}f}× the others' time ({both})"


def _seconds(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def _named(situation: Situation, members: Sequence[Member], slow: set[str]) -> str:
    """As a host, if all of its several workers are slow, and there are other hosts."""
    on_host = defaultdict(list)
    for each in situation.members:
        if each.report:
            on_host[each.report.host].append(each.worker)
    hosts = hosts_of(members)
    are_whole = all(len(on_host[host]) > 1 and slow.issuperset(on_host[host]) for host in hosts)
    if not (hosts and are_whole and len(hosts) < len(on_host)):
        return who(members)
    named = ranks([each.worker for each in members])
    return f"host{'s' * (len(hosts) > 1)} {some_of(hosts, 3)} ({named})"


def _waiting_groups(
    situation: Situation, lag: Lag, slow: set[str], others: Mapping[str, Profile]
) -> Iterator[StackGroup]:
    alike = defaultdict(list)
    for worker, profile in others.items():
        if place := waiting_place(profile):
            alike[str(place)].append(worker)
    if not alike and lag.key and (key := waiting_timer(situation.timings, lag)):
        alike[key] = sorted(situation.timings.seconds[key].keys() - slow, key=worker_order)
    for at, workers in sorted(alike.items(), key=lambda item: -len(item[1]))[:_MOST_FINDINGS]:
        if workers:
            yield StackGroup(workers, "waiting", at)


def onset(trends: Trends, lag: Lag, workers: Sequence[str]) -> int | None:
    """The iteration from which most have looked as they do now."""
    iterations = np.array(trends.iterations)
    if lag.key:
        skews = np.array(trends.fields.get(f"{lag.key}:skew", []), float)
        named = set(workers)
        is_theirs = np.array([each in named for each in trends.slowest.get(lag.key, [])], bool)
        iterations, is_theirs, skews = (
            each[~np.isnan(skews)] for each in (iterations[: len(skews)], is_theirs, skews)
        )
        if not len(skews):
            return None
        looks_slow = is_theirs & (skews >= (1 + median(skews[-_LEVEL_FROM:])) / 2)
    else:
        steps_s = np.diff(np.array(trends.fields.get(":time", []), float)) / np.diff(iterations)
        if not len(steps_s):
            return None
        looks_slow = steps_s >= median(steps_s[-_LEVEL_FROM:]) * (1 - lag.step_share / 2)
        looks_slow = np.concatenate((looks_slow[:1], looks_slow))  # The first step has no length.
    # Going back from the end, each iteration that looks slow is a vote for going on.
    votes = np.cumsum(np.where(looks_slow, 1, -1)[::-1])
    return int(iterations[-1 - int(votes.argmax())]) if votes.max() > 0 else None
