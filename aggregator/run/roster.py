"""Who takes part in a run, in which attempt, and who is still worth waiting for. Pure."""

import math
from collections.abc import Iterator, Mapping, Set

from runfold.config.settings import Settings
from runfold.core.names import worker_order
from runfold.core.stored.records import Attempt, Process, RunState
from runfold.core.wire.snapshot import Header

_REPLAY_WAIT_S = 3.0  # After an outage, workers need their longest back-off to show that they live.


class Roster:
    def __init__(
        self, state: RunState, processes: dict[str, Process], settings: Settings, now: float
    ) -> None:
        self.processes = processes
        self.changed: set[str] = set()  # The processes that the next commit must store.
        self._attempts = state.attempts
        self._settings = settings
        self._beats: Mapping[str, float] = {}
        # Around a takeover, silence proves nothing: Redis may have been away.
        patience_s = min(_REPLAY_WAIT_S, settings.deadline_s, settings.silence_s) * bool(processes)
        self._patient_from, self.patient_until = now - patience_s, now + patience_s
        self.workers = self._workers_of(self.attempt)  # Each one's newest process.

    @property
    def attempt(self) -> int:
        return len(self._attempts) - 1

    @property
    def kept(self) -> int:
        """The last iteration that the current attempt took over from those before it."""
        kept = self._attempts[-1].resume_from
        return -1 if kept is None else kept

    def attempt_of(self, iteration: int) -> int:
        """The attempt that an iteration of the present history comes from."""
        for number in range(self.attempt, 0, -1):
            kept = self._attempts[number].resume_from
            if kept is None or kept < iteration:
                return number
        return 0

    # Joining

    def resumes(self, header: Header, synced: bool) -> bool:
        """Whether a process that has not been seen before starts an attempt."""
        started = self._attempts[-1].started
        return (
            header.resume_from is not None
            and header.kind in ("join", "flush")
            and not (header.guest or synced)
            and started is not None
            and header.started >= started
            and self._matching_attempt(header) is None
        )

    def is_rerun(self, process: Process) -> bool:
        """Whether a lone script found data but nobody live, apart from others being run again."""
        has_data = any(p.iteration >= 0 for p in self._forerunners(process))
        return has_data and process.joined >= self._busy_until()

    def is_surplus(self, header: Header) -> bool:
        """Whether a worker that is about to join is one more than the job has room for."""
        is_full = len(self.workers) >= (header.world_size or math.inf)
        return is_full and header.worker not in self.workers

    def _forerunners(self, process: Process) -> Iterator[Process]:
        """The workers whose data a lone script would take the place of."""
        scope = self.processes if process.resume_from is None else self.workers
        return (other for other in scope.values() if not other.guest and other is not process)

    def _busy_until(self) -> float:
        members = [
            (name, other)
            for name, other in self.processes.items()
            if other.attempt == self.attempt and not other.guest
        ]
        busy_until = 0.0
        for name, other in sorted(members, key=lambda each: (each[1].may_rerun, each[1].joined)):
            if not other.may_rerun or other.joined < busy_until:
                busy_until = max(busy_until, self._live_until(name, other))
        return busy_until

    def start_attempt(self, header: Header, kept: int, time: float) -> None:
        rerunning = [(name, p) for name, p in self.processes.items() if p.may_rerun]
        self._attempts.append(Attempt(header.launch, kept, header.started, time, time))
        for name, process in rerunning:
            process.may_rerun = False
            # Lone scripts started together rerun together.
            is_live = name == header.process or self._live_until(name, process) > time
            if is_live and header.process in self.processes:
                process.attempt = self.attempt
            self.changed.add(name)
        self.workers = self._workers_of(self.attempt)

    def join(self, header: Header, time: float, ended: float | None) -> Process:
        """For a process that comes through `sync`, `ended` is when it did, by its own clock."""
        current, synced = self._attempts[-1], ended is not None
        if current.started is None and not header.guest:
            current.launch, current.resume_from = header.launch, header.resume_from
            current.started, current.first_join = header.started, time
        if current.first_join is None:
            current.first_join = time
        process = self.processes[header.process] = Process(
            header.worker,
            header.guest,
            header.started,
            header.launch,
            header.resume_from,
            header.parent,
            attempt=self.attempt if header.guest else self._attempt_for(header, ended),
            joined=header.started if synced else time,
            seen=self._beats.get(header.process, 0.0),
            lone=header.lone,
        )
        if not header.guest and process.attempt == self.attempt:
            self._enrol(process, header, time, synced)
            if ended is not None:
                self._note_forerunner(ended)
        return process

    def _note_forerunner(self, ended: float) -> None:
        """Lone scripts that began after it, and have yet to flush, turn out to be run again."""
        for name, other in self.processes.items():
            if other.lone and other.iteration < 0 and other.started > ended:
                other.may_rerun = True
                self.changed.add(name)

    def _enrol(self, process: Process, header: Header, time: float, synced: bool) -> None:
        current = self._attempts[-1]
        current.last_join = time
        if header.world_size and not (synced and current.world_size):
            current.world_size = header.world_size
        kept, start = header.resume_from, (header.launch, header.resume_from)
        if kept is not None and start != (current.launch, current.resume_from):
            process.barred = any(
                other.iteration > kept and (other.launch, other.resume_from) != start
                for other in self.workers.values()
            )
        if header.lone and not self._began_beside_a_worker(process):
            # Their data may be yet to come: a Producer sends its last values when it is let go of.
            process.may_rerun = any(self._forerunners(process))
        earlier = self.workers.get(header.worker)
        if earlier is None or earlier.started <= process.started:
            self.workers[header.worker] = process
            if earlier:
                process.replaces_through = max(earlier.iteration, earlier.replaces_through)

    def _began_beside_a_worker(self, process: Process) -> bool:
        """By their own clocks, since an outage can hold a join back until its peers have gone."""
        peers = (other for other in self.workers.values() if not other.may_rerun)
        return any(other.worked_until > process.started for other in peers)

    def _matching_attempt(self, header: Header) -> int | None:
        if header.resume_from is None:
            return None
        for number in range(self.attempt, -1, -1):
            attempt = self._attempts[number]
            if (attempt.launch, attempt.resume_from) == (header.launch, header.resume_from):
                is_member = header.launch or (number == self.attempt and self._has_room_for(header))
                return number if is_member else None
        return None

    def _has_room_for(self, header: Header) -> bool:
        """With no launch id, a known id, a resized job or a worker too many shows another start."""
        size = self._attempts[-1].world_size
        if header.worker in self.workers:
            return False
        if not size or header.world_size is None:
            return True
        return header.world_size == size and (header.worker.isdecimal() or len(self.workers) < size)

    def _attempt_for(self, header: Header, ended: float | None) -> int:
        first, current = self._attempts[0], self._attempts[-1]
        if ended is not None and first.opened_after is not None and ended < (first.started or 0):
            return -1
        if (matching := self._matching_attempt(header)) is not None:
            return matching
        if ended is None and header.launch is not None and header.launch == current.launch:
            return self.attempt
        return self._attempt_at(header.started)

    def _attempt_at(self, worker_time: float) -> int:
        begun = (n for n, each in enumerate(self._attempts) if (each.started or 0) <= worker_time)
        return max(begun, default=0 if self._attempts[0].resume_from is None else -1)

    # Admitting snapshots

    def last_allowed(self, process: Process, header: Header, synced: bool) -> int | None:
        """The last iteration that a snapshot may have; None if its attempt is the current one."""
        if process.barred:
            return process.resume_from
        attempt = process.attempt
        if process.guest:
            parent = self.processes.get(process.parent or "")
            if parent and not parent.guest:
                attempt = parent.attempt
            else:  # An evaluator or an actor outlives attempts, and follows the current one.
                attempt = self._attempt_at(header.time) if synced else self.attempt
        later = self._attempts[attempt + 1 :]
        return min(each.last_inherited or 0 for each in later) if later else None

    # Waiting

    def hear(self, beats: Mapping[str, float]) -> None:
        """Takes the heartbeats. Behind the stream, some are of processes that have yet to join."""
        self._beats = beats
        for name, beat in beats.items():
            if process := self.processes.get(name):
                process.seen = max(process.seen, beat)

    def is_patient(self, now: float) -> bool:
        return self._patient_from <= now < self.patient_until

    def is_live(self, process: Process, now: float) -> bool:
        if process.left is not None:
            return False
        return now < process.seen + self._settings.silence_s or self.is_patient(now)

    def has_live_worker(self, now: float) -> bool:
        return any(self.is_live(process, now) for process in self.workers.values())

    def has_anyone_live(self, now: float) -> bool:
        return any(self.is_live(process, now) for process in self.processes.values())

    def expected(self, now: float) -> float:
        """How many workers make an iteration complete; infinite while more may be joining."""
        current = self._attempts[-1]
        if current.world_size:
            return current.world_size
        settled = now >= (current.first_join or 0) + self._settings.join_wait_s
        return len(self.workers) if settled else math.inf

    def is_awaited(self, iteration: int, now: float) -> bool:
        """Whether somebody worth waiting for still owes an iteration, and so all later ones."""
        current = self._attempts[-1]
        if iteration <= self.kept:
            return False
        if len(self.workers) < self.expected(now):
            # A rank that never joins has been silent since the others did.
            is_silent = now >= current.last_join + self._settings.silence_s
            if not (current.world_size and is_silent) or self.is_patient(now):
                return True
        return any(p.iteration < iteration and self.is_live(p, now) for p in self.workers.values())

    def missing(
        self, iteration: int, present: Set[str], size: int | None, last: float
    ) -> list[str]:
        """Who owes an iteration, the last of whose snapshots arrived at `last`."""
        number = self.attempt_of(iteration)
        workers = self.workers if number == self.attempt else self._workers_of(number)
        if size:
            ids = workers.keys() | present
            are_ranks = all(name.isdecimal() and int(name) < size for name in ids)
            expected = ids | set(map(str, range(size))) if are_ranks else ids
        else:
            first_join = self._attempts[number].first_join or 0
            joined_by = max(last, first_join + self._settings.join_wait_s)
            expected = {
                name
                for name, process in workers.items()
                if (process.joined <= joined_by or process.replaces_through >= 0)
                and (process.left is None or process.iteration >= iteration)
            }
            if undecided := [name for name in expected - present if workers[name].may_rerun]:
                # A script that is being run again owes its last run nothing.
                busy_until = self._busy_until()
                expected -= {name for name in undecided if workers[name].joined >= busy_until}
        return sorted(expected - present, key=worker_order)

    def forget_guests(self, left_before: float) -> Iterator[str]:
        """Drops guests that closed long ago, of which DataLoaders make new ones every epoch."""
        for name, process in list(self.processes.items()):
            if process.guest and process.left is not None and process.left < left_before:
                del self.processes[name]
                self.changed.discard(name)
                yield name

    def _live_until(self, name: str, process: Process) -> float:
        if process.left is not None:
            return process.left
        has_died = self._beats.get(name) == 0  # Someone on its machine has seen that it is gone.
        return process.seen + (0.0 if has_died else self._settings.silence_s)

    def _workers_of(self, attempt: int) -> dict[str, Process]:
        members = [p for p in self.processes.values() if p.attempt == attempt and not p.guest]
        return {process.worker: process for process in sorted(members, key=lambda p: p.started)}


def note_arrival(process: Process, seq: int) -> int | None:
    """How many more of a process's snapshots are now missing; None if this one is a duplicate.

    The first is the join, which holds no values and so is not missed.
    """
    highest = process.seq
    if seq > highest:
        process.seq = seq
        if seq == highest + 1:
            return 0
        process.gaps.append([highest + 1, seq - 1])
        return seq - max(highest, 1) - 1
    for index, (first, last) in enumerate(process.gaps):
        if first <= seq <= last:
            halves = ([first, seq - 1], [seq + 1, last])
            process.gaps[index : index + 1] = [half for half in halves if half[0] <= half[1]]
            return -1 if seq > 1 else 0
    return None
