"""A run's processes: the evidence about each, and the verdict that it leads to. Pure."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from runfold.aggregator import changes as change
from runfold.aggregator.changes import Change
from runfold.aggregator.run.arrivals import Arrival
from runfold.aggregator.run.attempts import Verdict, choose_configs, decide, evidence, warnings
from runfold.aggregator.run.attempts.starts import flushed_at
from runfold.aggregator.run.attendance import Liveness, Team
from runfold.aggregator.run.journal import Journal
from runfold.aggregator.run.laggards import Laggards
from runfold.aggregator.run.sequence import Forgotten, note_arrival
from runfold.core.layers import Lineage
from runfold.core.names import worker_order
from runfold.core.stored.records import Process
from runfold.core.stored.tree import Tree
from runfold.core.wire.snapshot import Header, Snapshot

_FORGOTTEN = "forgotten: this guest was silent for so long that it may have been counted already"

Repeat = tuple[str, str]  # The author of a layer, and of an earlier start's whose keys it repeats.


class Revision(NamedTuple):
    """How a new verdict, or new evidence, bears on what is published."""

    first: int  # No result before this one changes.
    regroups: bool = False  # Processes have changed start, so layers must be merged again.
    opens_attempt: bool = False

    def joined(self, other: "Revision | None") -> "Revision":
        if other is None:
            return self
        regroups, opens = self.regroups or other.regroups, self.opens_attempt or other.opens_attempt
        return Revision(min(self.first, other.first), regroups, opens)


@dataclass(slots=True)
class Intake:
    """What a batch of arrivals has brought."""

    flushes: list[Arrival] = field(default_factory=list)  # Valid, and not seen before.
    changes: list[Change] = field(default_factory=list)
    has_guests: bool = False
    reached_before: dict[str, int] = field(default_factory=dict)  # By each process that flushed.


class Roster:
    """Owns the processes and the tree. `judge` brings the tree up to date with the evidence."""

    def __init__(
        self,
        processes: dict[str, Process],
        tree: Tree,
        forgotten: Forgotten,
        floor: int,
        liveness: Liveness,
    ) -> None:
        """`floor` is the last iteration that keep_iterations has removed."""
        self._floor = floor
        self._floors: dict[int, int] = {}  # By start, as far as they have been worked out.
        self._processes = Journal(processes)
        self._stored_tree = tree
        self._forgotten = forgotten
        self._liveness = liveness
        self._beats: Mapping[str, float] = {}
        self._synced_at = -math.inf
        self._has_news = True  # The evidence may lead to another verdict.
        self._horizon = -math.inf  # Once a process has flushed after this, going on is no news.
        self._unjudged: set[str] = set()
        self._configs: dict[str, str] = {}  # By process, until it is judged.
        self._repeats: dict[tuple[int, int], tuple[int, Repeat]] = {}  # By pair of starts.
        self.lineage = Lineage(tree, self._processes)
        self.teams: list[Team] = []  # One for each start.

    @property
    def processes(self) -> Mapping[str, Process]:
        return self._processes

    @property
    def attempt(self) -> int:
        return self.lineage.tree.current

    def team(self, start: int) -> Team | None:
        """None until a worker joins. Guests' values count as start 0's meanwhile."""
        return self.teams[start] if self.teams else None

    def changes(self) -> list[Change]:
        """All that has changed since the last call."""
        found: list[Change] = []
        if edited := self._processes.take_edits():
            found.append(change.SaveProcesses(edited))
        if self.lineage.tree is not self._stored_tree:
            if self.lineage.tree != self._stored_tree:
                found.append(change.SetMeta({"tree": self.lineage.tree.pack()}))
            self._stored_tree = self.lineage.tree
        return found

    # Evidence

    def take(self, arrivals: Sequence[Arrival]) -> Intake:
        intake, unfiled = Intake(), []
        for arrival in arrivals:
            if self._take(arrival, intake):
                intake.flushes.append(arrival)
            else:
                unfiled.append(arrival.id)
        intake.changes += (
            change.Discard(unfiled),
            change.Acknowledge([arrival.id for arrival in arrivals]),
            change.Count("snapshots", len(arrivals)),
            change.Count("bytes", sum(len(arrival.data) for arrival in arrivals)),
        )
        return intake

    def _take(self, arrival: Arrival, intake: Intake) -> bool:
        """Whether it is a flush to be filed."""
        decoded, changes = arrival.decoded, intake.changes
        header = decoded.header
        if header is not None and not self._is_new(header, arrival, intake):
            return False
        if not isinstance(decoded, Snapshot):
            reason = f"invalid: {decoded.reason}"
            changes.append(change.Refusal(arrival.id, header, reason, arrival.data))
            return False
        header = decoded.header
        if header.guest and self._forgotten.may_have_counted(header):
            if decoded.keys():
                changes.append(change.Refusal(arrival.id, header, _FORGOTTEN, arrival.data))
            return False
        if decoded.config is not None:
            self._configs[header.process] = decoded.config
        if header.kind in ("close", "drop"):
            changes.append(change.ForgetBeats([header.process]))
        intake.has_guests |= header.guest
        return header.kind in ("flush", "rest")

    def _is_new(self, header: Header, arrival: Arrival, intake: Intake) -> bool:
        """Adds a snapshot to the evidence, unless it is a duplicate."""
        name = header.process
        if name in self._processes:
            process = self._processes.edit(name)
        else:
            process = self._processes.put(name, evidence.new_process(header, arrival))
            process.seen = self._beats.get(name, 0.0)
            if not process.guest:
                self._unjudged.add(name)
                self._has_news = True
        missing = note_arrival(process, header.seq)
        if missing != 0:
            intake.changes.append(change.Count("lost", missing) if missing else _DUPLICATE)
            if missing is None:
                return False
        if arrival.was_synced:
            self._synced_at = arrival.time
        elif arrival.time > process.seen:
            process.seen = arrival.time
        intake.reached_before.setdefault(name, process.iteration)
        if process.guest or self._has_news:
            evidence.note(process, header, arrival)
        else:
            was_quiet = flushed_at(process) <= self._horizon
            is_news = evidence.note(process, header, arrival)
            self._has_news = is_news or was_quiet or self.teams[process.start].is_superseded
        return True

    def note_refusal(self, refusal: change.Refusal) -> None:
        header, reason = refusal.header, refusal.reason
        if header and header.process in self._processes:
            process = self._processes.edit(header.process)
            process.refused += 1
            process.reason, process.last_refused = reason, max(process.last_refused, header.seq)

    def note_guest(self, host: str | None, iteration: int) -> None:
        """A layer may come to name the host as its author."""
        process = self._processes.get(host or "")
        if process and (process.lowest is None or iteration < process.lowest):
            self._processes.edit(process.name).lowest = iteration

    def note_overwrites(self, names: Iterable[str], iteration: int) -> None:
        for name in names:
            process = self._processes.get(name)
            if process and (process.overwrote is None or iteration < process.overwrote):
                self._processes.edit(name).overwrote = iteration
                if process.guest:
                    process.warning = warnings.overwrite(iteration)
                else:
                    self._has_news = True

    def forget_overwrites(self, revision: Revision) -> None:
        """The rewrite notes again those that still hold."""
        for name, process in self._processes.items():
            is_noted_again = not process.guest and (revision.regroups or not process.came_back)
            overwrote = process.overwrote
            if is_noted_again and overwrote is not None and overwrote >= revision.first:
                self._processes.edit(name).overwrote = None
                self._has_news = True

    def note_removal(self, authors: Iterable[str], iteration: int) -> None:
        self._floor, self._floors = max(self._floor, iteration), {}
        for name in authors:
            if name in self._processes and iteration > self._processes[name].removed_through:
                self._processes.edit(name).removed_through = iteration

    def may_repeat(self, later: int, earlier: int, iteration: int) -> bool:
        """Whether it matters if one start repeats another's keys at this iteration."""
        known = self._repeats.get((later, earlier))
        return not self.teams[later].resumes and (known is None or iteration <= known[0])

    def note_repeats(self, found: Sequence[Repeat], iteration: int) -> Revision | None:
        """Takes all that `may_repeat` and do. If one no longer does, later ones need a look."""
        start_of, revision = self.lineage.start_of, None
        pairs = {(start_of(later), start_of(earlier)): (later, earlier) for later, earlier in found}
        for pair, (known, (later, earlier)) in list(self._repeats.items()):
            if known == iteration and pair not in pairs:
                del self._repeats[pair], self._processes.edit(later).repeats[earlier]
                self._has_news, revision = True, Revision(iteration + 1, regroups=True)
        for pair, (later, earlier) in pairs.items():
            if pair not in self._repeats or iteration < self._repeats[pair][0]:
                self._repeats[pair] = iteration, (later, earlier)
                self._processes.edit(later).repeats[earlier] = iteration
                self._has_news = True
        return revision

    # The verdict

    @property
    def needs_judging(self) -> bool:
        return self._has_news or bool(self._configs)

    def judge(self) -> tuple[Revision | None, list[Change]]:
        verdict = decide(self._processes.values())
        changes = self._keep_configs(verdict)
        revision = self._revision(verdict)
        tree = verdict.tree
        self.lineage = Lineage(tree, self._processes)
        view = self.lineage.view(tree.current)
        self.teams = [
            Team(group, view.get(number, -1) < math.inf, self._liveness)
            for number, group in enumerate(verdict.groups)
        ]
        for number, (group, start) in enumerate(zip(verdict.groups, tree.starts, strict=True)):
            warning = "\n".join(start.warnings)
            for came_back, members in ((False, group.members), (True, group.returned)):
                for p in members:
                    if (p.start, p.came_back, p.warning) != (number, came_back, warning):
                        p = self._processes.edit(p.name)
                        p.start, p.came_back, p.warning = number, came_back, warning
        self._index_evidence()
        self._has_news, self._unjudged, self._floors = False, set(), {}
        return revision, changes

    def _revision(self, verdict: Verdict) -> Revision | None:
        old, new = self.lineage.tree, verdict.tree
        before, after = self.lineage.view(old.current), new.view(new.current)
        moves = {(0, 0): 0}  # The old start and the new → the lowest iteration that it concerns.
        for number, group in enumerate(verdict.groups):
            for p in group.everyone:
                if p.lowest is not None and p.name not in self._unjudged:
                    move = p.start, number
                    moves[move] = min(p.lowest, moves.get(move, p.lowest))
        firsts: list[float] = []
        for (was, now), lowest in moves.items():
            if was != now or old.attempt_of(was) != new.attempt_of(now):
                firsts.append(lowest)
            elif (last := before.get(was, -1)) != after.get(now, -1):
                firsts.append(min(last, after.get(now, -1)) + 1)
        if opens := new.current > old.current:
            firsts += [kept + 1 for each in new.attempts[-1:] if (kept := each.kept) is not None]
        if not firsts:
            return None
        regroups = any(was != now for was, now in moves)
        if any(now == len(new.starts) - 1 > 0 for _, now in moves):
            # Its guests' values may be in a layer that it inherited, and now hides.
            regroups = regroups or any(process.guest for process in self._processes.values())
        return Revision(int(min(firsts)), regroups, opens)

    def _keep_configs(self, verdict: Verdict) -> list[Change]:
        """Stores a config unless a lower worker of its start has given one."""
        configs, self._configs, fields = self._configs, {}, {}
        for group in verdict.groups if configs else ():
            givers = [p for p in group.everyone if p.config or p.name in configs]
            lowest = min((worker_order(p.worker) for p in givers), default=None)
            for p in givers:
                if p.name in configs and worker_order(p.worker) == lowest:
                    name = f"config:{hashlib.sha256(configs[p.name].encode()).hexdigest()[:16]}"
                    self._processes.edit(p.name).config, fields[name] = name, configs[p.name]
        if not fields:
            return []
        choose_configs(verdict)
        return [change.SetMeta(fields)]

    def _index_evidence(self) -> None:
        start_of, self._repeats = self.lineage.start_of, {}
        horizon = -math.inf
        for team in self.teams:
            for p in team.everyone:
                horizon = max(horizon, (p.first_flushed or p.started) + p.clock_offset_s)
                for earlier, iteration in p.repeats.items():
                    pair, found = (p.start, start_of(earlier)), (iteration, (p.name, earlier))
                    self._repeats[pair] = min(found, self._repeats.get(pair, found))
        self._horizon = horizon if sum(len(team.everyone) for team in self.teams) > 1 else -math.inf

    def removed_through(self, start: int) -> int:
        """The last iteration whose result keep_iterations has taken from a start's attempt."""
        if not self.teams:
            return self._floor
        if start not in self._floors:
            view = self.lineage.view(self.lineage.tree.attempt_of(start))
            removed = {n: max(p.removed_through for p in self.teams[n].everyone) for n in view}
            self._floors[start] = int(max(min(last, removed[n]) for n, last in view.items()))
        return self._floors[start]

    # Heartbeats

    def hear(self, beats: Mapping[str, float]) -> None:
        """Behind the stream, some heartbeats are of processes that have yet to join."""
        self._beats = beats
        for name, beat in beats.items():
            if process := self._processes.get(name):
                process.seen = max(process.seen, beat)  # Redis has it already, so it is no edit.

    def doubts_a_sender(self, arrivals: Sequence[Arrival], now: float) -> bool:
        """Whether a synced snapshot is from a process that is not known to live.

        It proves nothing itself. But `sync --follow` sends all ranks' heartbeats ahead of it, and
        unless those are heard first, its iteration would be published without the others.
        """
        headers = (each.decoded.header for each in arrivals if each.was_synced)
        senders = (self._processes.get(header.process) for header in headers if header)
        return any(p is None or not self._liveness.is_live(p, now) for p in senders)

    def has_live_worker(self, now: float) -> bool:
        return any(t.has_live_worker(now) for t in reversed(self.teams) if not t.is_superseded)

    def has_anyone_live(self, now: float) -> bool:
        return any(self._liveness.is_live(process, now) for process in self._processes.values())

    def is_awaited(self, iteration: int, now: float) -> bool:
        return any(team.is_awaited(iteration, now) for team in self.teams)

    def laggards(self, start: int, now: float) -> Laggards:
        # Guests count for the newest start alone, or one that was killed would lag for good.
        is_newest = start >= len(self.teams) - 1
        everyone = self._processes.values() if is_newest else ()
        guests_at = max((process.iteration for process in everyone if process.guest), default=-1)
        may_grow = not is_newest and self.may_have_come_back(now)
        return Laggards(self.team(start), self._liveness, now, guests_at, may_grow)

    def may_have_come_back(self, now: float) -> bool:
        """Whether the newest start may yet turn out to be part of an earlier one."""
        return len(self.teams) > 1 and self.teams[-1].may_be_part_of(self.teams[:-1], now)

    def is_being_synced(self, now: float) -> bool:
        """Spools have no heartbeats, but more of them may be on the way."""
        return now < self._synced_at + self._liveness.settings.join_wait_s

    def may_more_join(self, now: float) -> bool:
        if self.teams:
            return self.teams[-1].expected(now) == math.inf
        first_join = min((process.joined for process in self._processes.values()), default=0.0)
        return now < first_join + self._liveness.settings.join_wait_s

    def first_guest_heard(self) -> float:
        """When the guest that has been silent longest was last heard from."""
        guests = (process for process in self._processes.values() if process.guest)
        return min(map(_last_heard, guests), default=math.inf)

    def forget_guests(self, heard_before: float) -> list[Change]:
        """Drops guests that ended long ago, of which DataLoaders make new ones every epoch."""
        gone = [p for p in self._processes.values() if p.guest and _last_heard(p) <= heard_before]
        if not gone:
            return []
        self._forgotten = self._forgotten.with_(gone)
        for process in gone:
            self._processes.take(process.name)
        return [change.SetMeta({"forgotten": self._forgotten.pack()})]


_DUPLICATE = change.Count("duplicates")


def _last_heard(process: Process) -> float:
    return max(process.seen, process.joined)
