"""What a snapshot shows about its process, and what keys show about two starts."""

from collections.abc import Sequence

from runfold.aggregator.run.arrivals import Arrival
from runfold.core.key_samples import intersection, overlap, sample_of, union, union_of
from runfold.core.stored.records import Clock, Process
from runfold.core.wire.snapshot import Header, Snapshot

# A snapshot that is not marked as held up has taken this long to arrive, by a clock that is right.
_PROMPT_FROM_S, _PROMPT_TO_S = -0.05, 1.5
_SERVER = Clock.SERVER  # An enum's member is slow to look up.


def new_process(header: Header, arrival: Arrival) -> Process:
    return Process(
        header.worker,
        header.guest,
        header.started,
        header.launch,
        header.resume_from,
        header.parent,
        start=0,
        joined=arrival.time,
        lone=header.lone,
        name=header.process,
        world_size=header.world_size,
        from_scratch=header.from_scratch,
        sparse=header.sparse,
        reruns=header.reruns,
    )


def note(process: Process, header: Header, arrival: Arrival) -> bool:
    """Adds a snapshot to the evidence. True if it shows more than that the process goes on."""
    time, iteration, kind = header.time, header.iteration, header.kind
    delay_s = arrival.time - time
    is_as_usual = process.clock == _SERVER and delay_s >= (process.clock_offset_s or _PROMPT_FROM_S)
    is_news = not is_as_usual and _note_clock(process, delay_s, arrival)
    if time > process.last_time:
        process.last_time = time
    if kind in ("flush", "close") and time > process.worked_until:
        process.worked_until = time
    if kind in ("close", "drop"):
        process.left = time + process.clock_offset_s
    if iteration is None or kind not in ("flush", "rest"):
        return True
    if kind == "flush":
        process.advances += iteration > process.iteration
        if time > process.flushed:
            process.flushed = time
        if process.first is None or time < process.first_flushed:
            process.first, process.first_flushed, is_news = iteration, time, True
    if iteration > process.iteration:
        process.iteration = iteration
    if process.lowest is None or iteration < process.lowest:
        process.lowest, is_news = iteration, True
    if isinstance(snapshot := arrival.decoded, Snapshot) and not process.guest:
        keys = sample_of(snapshot)
        if process.second is None and process.advances == 2:
            # With none in common, the first was something else, such as an opening evaluation.
            process.usual_keys = intersection(process.keys, keys) or keys
            process.second, is_news = iteration, True
        if keys != process.keys and (keys := union(process.keys, keys)) != process.keys:
            if iteration != process.first and process.advances and not process.first_keys:
                process.first_keys = process.keys
            process.keys, is_news = keys, True
    return is_news


def _note_clock(process: Process, delay_s: float, arrival: Arrival) -> bool:
    """Works out how far the process's clock is from the server's. True if that moves it much.

    Delivery only ever adds to the delay, so the least that has been seen is the best measure.
    """
    before = process.clock, process.clock_offset_s
    if not arrival.was_held_up:
        if process.clock < Clock.SERVER or delay_s < process.clock_offset_s:
            is_right = _PROMPT_FROM_S < delay_s < _PROMPT_TO_S
            process.clock, process.clock_offset_s = Clock.SERVER, 0.0 if is_right else delay_s
    elif arrival.folder_clock:
        if process.clock == Clock.OWN:
            process.clock, process.clock_offset_s = arrival.folder_clock
    elif process.clock == Clock.OWN and delay_s < process.clock_offset_s + _PROMPT_FROM_S:
        process.clock_offset_s = delay_s  # It can't have been flushed after it arrived.
    moved_s = abs(process.clock_offset_s - before[1])
    # A drifting clock moves a little with every snapshot, which matters only around a start.
    return process.clock != before[0] or moved_s > (1.0 if process.advances > 2 else 0.0)


def mostly_repeats(later: Sequence[bytes], earlier: Sequence[bytes]) -> bool:
    """Whether one start's layer takes the place of another's, given their scripts' keys.

    Most of its keys must be repeats, and they must be at least half of what each script of the
    earlier start logged there. So a script that scores one metric again hides no training.
    """
    own = union_of(later)
    shared, count, _ = overlap(own, union_of(earlier))
    overlaps = (overlap(own, script) for script in earlier)
    return 2 * shared > count and all(2 * each.shared >= each.second for each in overlaps)


def are_akin(first: bytes, second: bytes) -> bool:
    """Whether two starts may be of one script, of which either may have logged little so far."""
    shared, *counts = overlap(first, second)
    return not (first and second) or 2 * shared > min(counts)


def lacks_many_of(keys: bytes, wanted: bytes) -> bool:
    """Half or more, of those that the samples can tell about."""
    shared, _, count = overlap(keys, wanted)
    return 0 < count >= 2 * shared


def is_mostly_within(keys: bytes, others: bytes) -> bool:
    shared, count, _ = overlap(keys, others)
    return 2 * shared > count
