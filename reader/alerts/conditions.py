"""What each kind of rule finds wrong with a run. Pure: results, health and a time come in."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from runfold.config.alerts import Found, Nonfinite, Rule, Silent, Stalled, Straggler, Threshold
from runfold.core.result import Result
from runfold.reader.alerts.alarm import WHOLE
from runfold.reader.fields import is_derived, nonfinite
from runfold.reader.findings.finding import Finding
from runfold.reader.findings.lookout import identity
from runfold.reader.following.turns import Turns
from runfold.reader.patterns import Patterns
from runfold.reader.sources.health import RunHealth, WorkerHealth
from runfold.reader.wording import workers_named

_LINES = 2  # Of a finding: the culprit, and who waits for it.
_REMEMBERED = 10_000  # Breaches, so that revising an iteration doesn't report them again.


class Condition:
    """What one rule has seen of one run so far."""

    def observe(self, result: Result) -> None:
        """Takes each result and each revision."""

    def consider(self, findings: Sequence[Finding]) -> None:
        """Takes the run's findings, before each call of `problems`."""

    def problems(self, health: RunHealth, now: float) -> dict[str, str]:
        """What is or was wrong since the last call, by its subject: a key, a worker or WHOLE."""
        raise NotImplementedError

    def needs_s(self) -> float:
        """For how long Redis must have been reachable before a new problem is to be believed."""
        return 0.0


def condition_of(rule: Rule) -> Condition:
    match rule:
        case Nonfinite():
            return _Nonfinite(rule)
        case Straggler():
            return _Straggler(rule)
        case Threshold():
            return _Threshold(rule)
        case Silent():
            return _Silent(rule)
        case Found():
            return _Found(rule.when)
        case Stalled():
            return _Stalled(rule)


def is_finished(health: RunHealth) -> bool:
    """Whether its workers have all closed. Guests count only in a run that has no others."""
    members = [each for each in health.workers if not each.guest] or health.workers
    return bool(members) and all(w.state == "closed" for w in members) and not _is_unserved(health)


def _is_unserved(health: RunHealth) -> bool:
    return health.backlog + health.unpublished > 0 and health.aggregator is None


def _told(finding: Finding) -> str:
    """Without the heading of a traceback that does not follow."""
    first, *rest = finding.detail.split("\n")[:_LINES]
    return "; ".join([first, *(line for line in rest if not line.endswith(":"))])


class _Found(Condition):
    """The run has a finding of one kind. One that began and ended between two checks counts."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._found: list[Finding] = []
        self._known: set[object] = set()

    def consider(self, findings: Sequence[Finding]) -> None:
        own = [each for each in findings if each.kind == self._kind]
        self._found = [e for e in own if not e._is_over or identity(e) not in self._known]
        self._known = set(map(identity, own))

    def problems(self, health: RunHealth, now: float) -> dict[str, str]:
        if self._kind == "slow":
            return _slow_workers(self._found, health)
        return {f"{health.attempt} {identity(each)}": _told(each) for each in self._found}


def _slow_workers(found: Sequence[Finding], health: RunHealth) -> dict[str, str]:
    """A slow worker is one problem, whoever else is slow with it, until the run ends."""
    slow = [each for each in found if each.kind == "slow" and not is_finished(health)]
    return {worker: _told(each) for each in slow for worker in each.workers or [WHOLE]}


@dataclass(frozen=True)
class _Breach:
    """What is wrong with one field in one result."""

    text: str
    culprit: str = ""  # A streak belongs to one culprit.


@dataclass
class _Streak:
    """Of one field, over the iterations that have it."""

    iteration: int = -1
    length: int = 0
    culprit: str = ""
    before: tuple[int, str] = (0, "")  # Without `iteration`, which a revision may yet change.

    def extend(self, iteration: int, breach: _Breach | None) -> None:
        if iteration > self.iteration:
            self.iteration, self.before = iteration, (self.length, self.culprit)
        length, culprit = self.before
        if breach is None:
            self.length = 0
        else:
            self.length = 1 + (length if culprit == breach.culprit else 0)
            self.culprit = breach.culprit


class _OverResults(Condition):
    """Holds while some field's newest `iterations` values all breach the rule."""

    def __init__(self, iterations: int) -> None:
        self._iterations = iterations
        self._turns = Turns()
        self._streaks: dict[str, _Streak] = {}
        self._standing: dict[str, tuple[str, str]] = {}  # By field: its subject and text.
        self._since_last_call: dict[str, str] = {}
        self._reported: OrderedDict[tuple[int, str], None] = OrderedDict()

    def judge(self, result: Result) -> Iterator[tuple[str, _Breach | None]]:
        """Each field that the rule is about, with what is wrong with it."""
        raise NotImplementedError

    def observe(self, result: Result) -> None:
        if self._turns.is_turn(result.iteration, result.attempt):
            self._streaks, self._standing, self._reported = {}, {}, OrderedDict()
        iteration = result.iteration
        for field, breach in self.judge(result):
            if (streak := self._streaks.get(field)) is None:
                streak = self._streaks[field] = _Streak()
            if iteration >= streak.iteration:
                streak.extend(iteration, breach)
                self._standing.pop(field, None)
                if breach and streak.length >= self._iterations:
                    self._standing[field] = self._note(field, breach, iteration)
            elif breach and self._iterations == 1 and (iteration, field) not in self._reported:
                self._note(field, breach, iteration)

    def _note(self, field: str, breach: _Breach, iteration: int) -> tuple[str, str]:
        self._reported[iteration, field] = None
        if len(self._reported) > _REMEMBERED:
            self._reported.popitem(last=False)
        lasting = f" ({self._iterations} in a row)" if self._iterations > 1 else ""
        text = f"{breach.text} at iteration {iteration}{lasting}"
        subject = breach.culprit or field  # A slow worker is one problem, whatever it is slow at.
        self._since_last_call.setdefault(subject, text)
        return subject, text

    def problems(self, health: RunHealth, now: float) -> dict[str, str]:
        texts, self._since_last_call = dict(self._standing.values()) | self._since_last_call, {}
        return texts


class _Nonfinite(_OverResults):
    """A key has a NaN or ±inf."""

    def __init__(self, rule: Nonfinite) -> None:
        super().__init__(1)
        self._keys = Patterns(rule.keys)

    def judge(self, result: Result) -> Iterator[tuple[str, _Breach | None]]:
        for key in result:
            if self._keys.selects(key) and not is_derived(key, result):
                found = nonfinite(key, result)
                yield key, _Breach(f"{key} has {found}") if found else None


class _Straggler(_OverResults):
    """The same worker keeps being the slowest at a timer, by the rule's skew.

    With none of its options given, the finding `slow` counts too.
    """

    def __init__(self, rule: Straggler) -> None:
        super().__init__(rule.for_iterations)
        self._keys = Patterns(rule.keys)
        self._skew = rule.skew
        self._takes_findings = rule.model_fields_set.isdisjoint({"keys", "skew", "for_iterations"})
        self._found: list[Finding] = []

    def consider(self, findings: Sequence[Finding]) -> None:
        self._found = [each for each in findings if each.kind == "slow"]

    def problems(self, health: RunHealth, now: float) -> dict[str, str]:
        # Whoever waits for a slow worker is the slowest at the timer around the collective.
        groups = (group for each in self._found for group in each.groups)
        waiting = {worker for each in groups if each.role == "waiting" for worker in each.workers}
        waiting -= {worker for each in self._found for worker in each.workers}
        texts = {w: text for w, text in super().problems(health, now).items() if w not in waiting}
        return texts | _slow_workers(self._found if self._takes_findings else (), health)

    def judge(self, result: Result) -> Iterator[tuple[str, _Breach | None]]:
        if result.status != "complete":  # It lacks the very worker that is slowest.
            return
        for field in result:
            key = field.removesuffix(":skew")
            if key == field or f"{key}:slowest" not in result or not self._keys.selects(key):
                continue
            skew, worker = result[field], str(result[f"{key}:slowest"])
            if isinstance(skew, int | float) and skew >= self._skew:
                text = f"worker {worker} takes {skew:.1f}× the median for {key}"
                yield key, _Breach(text, worker)
            else:
                yield key, None


class _Threshold(_OverResults):
    """A field stays above or below a bound."""

    def __init__(self, rule: Threshold) -> None:
        super().__init__(rule.for_iterations)
        self._rule = rule
        self._fields = Patterns([rule.field])

    def judge(self, result: Result) -> Iterator[tuple[str, _Breach | None]]:
        rule = self._rule
        for field, value in result.items():
            # NaN is on neither side, so it neither fires a threshold nor clears one.
            if (
                not (self._fields.matches(field) and isinstance(value, int | float))
                or value != value
            ):
                continue
            if ":" not in rule.field and is_derived(field, result):  # `loss*` is not `loss:count`.
                continue
            shown = f"{value:.6g}" if isinstance(value, float) else value
            if rule.above is not None and value > rule.above:
                yield field, _Breach(f"{field} is {shown}, above {rule.above:.15g},")
            elif rule.below is not None and value < rule.below:
                yield field, _Breach(f"{field} is {shown}, below {rule.below:.15g},")
            else:
                yield field, None


class _Silent(Condition):
    """Workers have not been heard from, or have never joined."""

    def __init__(self, rule: Silent) -> None:
        self._for_s = rule.for_s
        self._last: dict[str, str] = {}
        self._joined: tuple[int, int] | None = None
        self._joined_at = 0.0
        self._found: list[Finding] = []

    def consider(self, findings: Sequence[Finding]) -> None:
        self._found = [each for each in findings if each.kind == "silent"]

    def needs_s(self) -> float:
        return self._for_s

    def problems(self, health: RunHealth, now: float) -> dict[str, str]:
        if _is_unserved(health):  # Nobody has read the joins and closes, so there is no news.
            return self._last
        workers = [each for each in health.workers if not each.guest]
        if self._joined != (health.attempt, len(workers)):
            self._joined, self._joined_at = (health.attempt, len(workers)), now
        silent = [w for w in workers if w.state != "closed" and w.silent_s >= self._for_s]
        absent = (health.world_size or 0) - len(workers)
        left = {each.worker: each for each in silent}
        texts: dict[str, str] = {}
        for finding in self._found:  # The earliest first, so a message begins with the cause.
            if lot := [left.pop(worker) for worker in finding.workers if worker in left]:
                text = f"{_unheard(lot)}: {_told(finding)}"
                texts |= {each.worker: text for each in lot}
        # These went down after another, or are not yet silent by the setting `silence_s`.
        texts |= dict.fromkeys(left, _unheard(list(left.values())) if left else "")
        if absent > 0 and now >= self._joined_at + self._for_s and not is_finished(health):
            texts[WHOLE] = f"{absent} of {health.world_size} workers never joined"
        self._last = texts
        return self._last


def _unheard(workers: Sequence[WorkerHealth]) -> str:
    names = workers_named([each.worker for each in workers])
    return f"nothing heard from {names} for {min(each.silent_s for each in workers):.0f} s"


class _Stalled(Condition):
    """A run that has not finished publishes no new iteration."""

    def __init__(self, rule: Stalled) -> None:
        self._for_s = rule.for_s
        self._progress: object = None
        self._moved_at = 0.0

    def needs_s(self) -> float:
        return self._for_s

    def problems(self, health: RunHealth, now: float) -> dict[str, str]:
        progress = health.attempt, health.iteration, health.iterations, is_finished(health)
        if progress != self._progress:
            self._progress, self._moved_at = progress, now
        if is_finished(health) or now < self._moved_at + self._for_s:
            return {}
        what = "result" if health.iteration is None else f"iteration after {health.iteration}"
        why = "; no aggregator is serving the run" if _is_unserved(health) else ""
        return {WHOLE: f"no {what} for {now - self._moved_at:.0f} s{why}"}
