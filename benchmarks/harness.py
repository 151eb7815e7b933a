"""Timing contenders in turns, so that a drift in the machine's speed hits them all alike."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

Contender = Callable[[], float]  # Does the work once, and returns the seconds that count.


def timed(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    work()
    return clock() - start


def repeated(work: Callable[[], object]) -> Contender:
    """The mean of as many calls as fill a tenth of a second, as a daemon makes them one by one."""

    def contender() -> float:
        seconds = [timed(work)]
        while sum(seconds) < 0.1:
            seconds.append(timed(work))
        return statistics.fmean(seconds)

    return contender


def race(contenders: Mapping[str, Contender], rounds: int) -> dict[str, list[float]]:
    """Each contender's seconds in each round, after one round of warming up."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    gc.collect()
    gc.freeze()  # The collector would otherwise keep walking torch, Ray and the others' inputs.
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            gc.collect()  # Nobody pays for another's garbage.
            seconds[name].append(contender())
    gc.unfreeze()
    return {name: samples[1:] for name, samples in seconds.items()}


def ratios(slow: Sequence[float], fast: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(slow, fast, strict=True)]


def duration(seconds: float | Sequence[float]) -> str:
    value = seconds if isinstance(seconds, float) else statistics.median(seconds)
    unit, size = next(
        (each for each in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)) if value >= each[1]),
        ("ns", 1e-9),
    )
    return f"{figure(value / size)} {unit}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(samples: Sequence[float], unit: str = "×") -> str:
    """The median, and the quartiles."""
    low, median, high = statistics.quantiles(samples, n=4)
    return f"{figure(median)}{unit} ({figure(low)} to {figure(high)})"


def heading(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def ratio_heading(title: str) -> None:
    heading(title, "Work", "runfold", "Against", "Its time", "Ratio (quartiles)")


def ratio_row(work: str, ours: Sequence[float], name: str, theirs: Sequence[float]) -> None:
    row(work, duration(ours), name, duration(theirs), spread(ratios(theirs, ours)))
