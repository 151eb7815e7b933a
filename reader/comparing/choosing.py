"""Runs, keys and settings as users name them. A name that matches nothing is an error."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any

from runfold.core.stored.text import parse, render
from runfold.reader.comparing.summaries import (
    RunSummary,
    add_extremes,
    fields_of,
    health_of,
    last_of,
    read_summaries,
)
from runfold.reader.patterns import Patterns
from runfold.reader.sources.interface import RunSource
from runfold.reader.wording import NoMatchError, did_you_mean, some_of

EVERY_RUN = "*"
NOT_SET = "(not set)"

_EXTREME = re.compile(r"(.+):best_(min|max)")


def no_match(problem: str, typed: str, names: Iterable[str], kinds: str) -> NoMatchError:
    known = sorted(set(names), key=natural_order)
    if not (hint := did_you_mean(typed, known)):
        hint = f"the {kinds} are {some_of(known)}" if known else f"there are no {kinds}"
    return NoMatchError(f"{problem}; {hint}")


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text


def natural_order(name: str) -> tuple[list[Any], str]:
    """A sort key that puts `seed-2` before `seed-10`, and `lr-0.05` before `lr-0.1`."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", name)
    return [float(part) if at % 2 else part for at, part in enumerate(parts)], name


def choose_runs(
    source: RunSource,
    patterns: str | Sequence[str],
    group: str | None = None,
    tags: Sequence[str] = (),
    with_extremes: bool = False,
) -> tuple[list[RunSummary], dict[str, str]]:
    """In order of name, those in the group that have all the tags; and why any can't be read."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    names = _names(source, patterns)
    found, unreadable = read_summaries(source, names, with_extremes=False)
    typed = " or ".join(map(repr, patterns))
    among = "no run" if EVERY_RUN in patterns else f"no run that matches {typed}"
    if group is not None:
        groups = [run.record.group for run in found if run.record.group]
        if not (found := [run for run in found if run.record.group == group]):
            raise no_match(f"{among} is in the group {group!r}", group, groups, "groups")
        among = "no run of that group"
    for tag in filter(None, (part.strip() for each in tags for part in each.split(","))):
        known = [each for run in found for each in run.record.tags]
        if not (found := [run for run in found if tag in run.record.tags]):
            raise no_match(f"{among} has the tag {tag!r}", tag, known, "tags")
        among = f"no run with the tag {tag!r}"
    if with_extremes:
        found, more = add_extremes(source, found)
        unreadable |= more
    return found, unreadable


def _names(source: RunSource, patterns: Sequence[str]) -> list[str]:
    """Each pattern must match some, or a mistyped name would leave its run out in silence."""
    return sorted({name for each in patterns for name in _matches(source, each)}, key=natural_order)


def _matches(source: RunSource, pattern: str) -> list[str]:
    if pattern and not is_pattern(pattern) and source.has_run(pattern):
        return [pattern]
    names, matches = source.run_names(), Patterns([pattern]).matches
    if chosen := list(filter(matches, names)):
        return chosen
    source.check()  # A history that is not mounted is no empty one.
    if pattern == EVERY_RUN:
        return []
    problem = f"no run on {source.place} matches {pattern!r}"
    if near := _near_pattern(pattern, names):
        raise NoMatchError(f"{problem}; did you mean {' or '.join(map(repr, near))}?")
    raise no_match(problem, pattern, names, "runs")


def _near_pattern(pattern: str, names: list[str]) -> list[str]:
    """A wildcard stands for any length, so what counts is how much of the rest a name has."""
    if not is_pattern(pattern) or not (typed := re.sub(r"[*?]", "", pattern).casefold()):
        return []
    matcher, found = SequenceMatcher(b=typed), {}
    for name in sorted(names, key=natural_order):
        matcher.set_seq1(name.casefold())
        if (size := sum(each.size for each in matcher.get_matching_blocks())) >= 0.7 * len(typed):
            found[name] = size
    return sorted(found, key=lambda name: -found[name])[:3]


def require_key(runs: Sequence[RunSummary], key: str, is_number: bool = True) -> None:
    """Raises unless some run has this key or derived field."""
    if any(last_of(run, key) is not None for run in runs):
        return
    names = {name for run in runs for name in fields_of(run)}
    if not names and any(health_of(run).backlog for run in runs):
        why = "their snapshots wait for an aggregator, such as `runfold aggregate --drain`"
        raise NoMatchError(f"none of these runs has a result yet: {why}")
    if key not in names and (extreme := _EXTREME.fullmatch(key)) and extreme[1] in names:
        ways = f"the key {extreme[1]!r}, which compare ranks by its best value with `best`"
        raise NoMatchError(f"{key!r} is a column of the runs' table; give {ways}")
    if key not in names:
        keys = names if ":" in key else {name for run in runs for name in run.last}
        raise no_match(f"none of these runs has the key {key!r}", key, keys, "keys")
    if is_number:
        raise NoMatchError(f"the key {key!r} holds no number in any of these runs")


def setting_texts(runs: Sequence[RunSummary], setting: str) -> list[str]:
    """Each run's value of a setting. Two values have the same text only if they are equal.

    A setting is a path in the config, with `/` or `.` between its parts; `group` is the record's.
    """
    if setting == "group" and any(run.record.group for run in runs):
        return [NOT_SET if run.record.group is None else _text(run.record.group) for run in runs]
    configs = [dict(_paths(run.config)) for run in runs]
    known = {path for config in configs for path in config}
    dotted = setting.replace(".", "/")
    for path in (setting, dotted, setting.removeprefix("config/"), dotted.removeprefix("config/")):
        if path in known:
            return [_text(config[path]) if path in config else NOT_SET for config in configs]
    problem = f"none of these runs has the setting {setting!r} in its config"
    raise no_match(problem, setting, known, "settings")


def _paths(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        yield prefix + name, value
        if isinstance(value, dict):
            yield from _paths(value, f"{prefix}{name}/")


def _text(value: Any) -> str:
    """Text needs quotes only where it would read as something else."""
    if not isinstance(value, str):
        return render(_sorted(value))
    with suppress(ValueError, RecursionError):
        parse(value)
        return render(value)
    return render(value) if value in ("", NOT_SET) or ", " in value else value


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _sorted(value[name]) for name in sorted(value)}
    return list(map(_sorted, value)) if isinstance(value, list) else value
