"""An epoch report, as `runfold show` prints it."""

from collections.abc import Mapping
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from runfold.cli.display.format import ALARM, QUIET, cell, value_cell
from runfold.core.epochs.shapes import has_epoch
from runfold.core.fields import base_key
from runfold.reader.wording import some_of

_INFO, _TIMING = "info_stat/", "info_stat/timing/"
_SECTIONS = {
    "test_collect_stat/": "Test",
    "train_collect_stat/": "Collection",
    "training_stat/": "Training",
    _TIMING: "Time",
    _INFO: "Totals",
}
_LABELS = {
    "n_collected_episodes": "episodes",
    "n_collected_steps": "steps",
    "returns_stat": "return",
    "lens_stat": "length",
}
_SECONDS = ("total_time", "train_time", "train_time_collect", "train_time_update", "test_time")


def is_epoch_field(name: str) -> bool:
    """Whether a field is shown by `epoch_report`, given that the result has a report."""
    return name == "epoch" or name.startswith(tuple(_SECTIONS))


def epoch_report(result: Mapping[str, Any]) -> RenderableType | None:
    if not has_epoch(result):
        return None
    sections: dict[str, dict[str, Any]] = {prefix: {} for prefix in _SECTIONS}
    for name, value in result.items():
        if prefix := next(filter(name.startswith, _SECTIONS), None):
            sections[prefix][name.removeprefix(prefix)] = value
    grid = Table.grid(padding=(0, 2))
    for _ in range(3):
        grid.add_column(overflow="fold")
    for prefix, fields in sections.items():
        rows = _timing_rows(fields) if prefix == _TIMING else {}
        for number, (name, text) in enumerate((rows | _rows(fields)).items()):
            title = Text("" if number else _SECTIONS[prefix], "bold")
            grid.add_row(title, cell(_LABELS.get(name, name)), text)
    return Group(Text.assemble("Epoch ", value_cell(result["epoch"]), style="bold"), grid)


def _timing_rows(fields: dict[str, Any]) -> dict[str, Text]:
    """Takes the known fields out of `fields`."""
    units = {**dict.fromkeys(_SECONDS, " s"), "update_speed": " steps/s"}
    return {
        name: Text.assemble(_take(fields, name), (unit, QUIET), _alarm(fields, name))
        for name, unit in units.items()
        if name in fields
    }


def _rows(fields: dict[str, Any]) -> dict[str, Text]:
    """A row for each field, where a summary is one row, and so is the best reward with its std."""
    rows = {}
    # Means come first, so that each can take its siblings; derived fields come last.
    for name in sorted(fields, key=lambda name: (base_key(name) != name, name[-5:] != "/mean")):
        if name not in fields:
            continue
        path = name.removesuffix("/mean")
        siblings = [f"{path}/{sibling}" for sibling in ("std", "min", "max")]
        text = Text.assemble(_take(fields, name))
        if path != name and path not in fields and all(each in fields for each in siblings):
            std, low, high = (_take(fields, sibling) for sibling in siblings)
            text = Text.assemble(text, " ± ", std, ("  from ", QUIET), low, (" to ", QUIET), high)
            if f"{path}/count" in fields:
                text = Text.assemble(text, (", count ", QUIET), _take(fields, f"{path}/count"))
        else:
            path = name
            if name == "best_reward" and "best_reward_std" in fields:
                spread = _take(fields, "best_reward_std")
                text = Text.assemble(text, " ± ", spread, _alarm(fields, "best_reward_std"))
        rows[path] = Text.assemble(text, _alarm(fields, name))
    return dict(sorted(rows.items()))


def _take(fields: dict[str, Any], name: str) -> Text:
    return value_cell(fields.pop(name), digits=4)


def _alarm(fields: dict[str, Any], name: str) -> Text:
    """Takes the counts of a field's non-finite values, if it has any."""
    if not isinstance(fields.get(f"{name}:nonfinite_workers"), list):
        return Text()
    workers = some_of([str(worker) for worker in fields.pop(f"{name}:nonfinite_workers")])
    counts = {"NaN": fields.pop(f"{name}:nan", 0), "inf": fields.pop(f"{name}:inf", 0)}
    what = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    return cell(f"  {what} from worker {workers}", ALARM)
