"""Typed epoch reports, in the shape that Tianshou users know."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from runfold.core.epochs.shapes import fields_of, flat_floats, has_epoch, is_summary, summary_fields
from runfold.core.fields import base_key
from runfold.core.reducers.record import join


def _as_mapping(stats: Any) -> Any:
    fields = fields_of(stats)
    return stats if fields is None else fields


_Section = Annotated[dict[str, Any] | None, BeforeValidator(_as_mapping)]


class _Stats(BaseModel):
    """What the stats models share: no unknown fields, and NaN allowed in JSON."""

    # from_attributes lets Tianshou's dataclasses stand wherever one of these models does.
    model_config = ConfigDict(extra="forbid", from_attributes=True, ser_json_inf_nan="constants")


_Model = TypeVar("_Model", bound=BaseModel)


class SequenceSummaryStats(_Stats):
    """A sequence's moments. With `count` they pool exactly; without, workers weigh the same."""

    mean: float
    std: float  # Of the population.
    min: float
    max: float
    count: int | None = Field(default=None, ge=0)

    @classmethod
    def from_sequence(cls, values: Any) -> Self:
        """Of a sequence, array or tensor. An empty one has count 0, and is left out of a merge."""
        floats = flat_floats(values if hasattr(values, "shape") else list(values))
        return cls(**summary_fields(floats))


class TimingStats(_Stats):
    """Seconds since training began, each the longest of any worker. Speeds add up."""

    total_time: float = 0.0
    train_time: float = 0.0
    train_time_collect: float = 0.0
    train_time_update: float = 0.0
    test_time: float = 0.0
    update_speed: float = 0.0  # Environment steps for each second of `train_time`.


class InfoStats(_Stats):
    """Totals since training began. The three `best_` fields all come from one worker."""

    gradient_step: int = Field(
        default=0, validation_alias=AliasChoices("gradient_step", "update_step")
    )
    best_score: float | None = None
    best_reward: float | None = None
    best_reward_std: float | None = None
    train_step: int = 0
    train_episode: int = 0
    test_step: int = 0
    test_episode: int = 0
    timing: TimingStats = Field(default_factory=TimingStats)

    @property
    def update_step(self) -> int:
        """`gradient_step`, by its name in Tianshou 2."""
        return self.gradient_step


class EpochStats(_Stats):
    """One epoch. In the mappings, `n_collected_*` add up, summaries pool, other numbers average."""

    epoch: int
    info_stat: InfoStats = Field(default_factory=InfoStats)
    train_collect_stat: _Section = None
    test_collect_stat: _Section = None
    training_stat: _Section = None


def epoch_from(fields: Mapping[str, Any], key: str = "") -> EpochStats | None:
    """The report among a result's fields. Fields that the models lack stay in the result only."""
    if not has_epoch(fields, key):
        return None
    report = _under(fields, key)
    info = _under(report, "info_stat")
    timing = _under(info, "timing")
    times = {name: timing[name] for name in TimingStats.model_fields if name in timing}
    info["timing"] = _as_merged(TimingStats, **times)
    info.setdefault("gradient_step", info.get("update_step", 0))
    sections = ("train_collect_stat", "test_collect_stat", "training_stat")
    known = {name: info[name] for name in InfoStats.model_fields if name in info}
    return _as_merged(
        EpochStats,
        epoch=report["epoch"],
        info_stat=_as_merged(InfoStats, **known),
        **{name: _nest(_under(report, name)) or None for name in sections},
    )


def _as_merged(model: type[_Model], /, **fields: Any) -> _Model:
    """A report is readable even if a worker gave a counter that no int can hold, such as NaN."""
    try:
        return model.model_validate(fields)
    except ValidationError:
        return model.model_construct(**fields)


def _under(fields: Mapping[str, Any], path: str) -> dict[str, Any]:
    """The fields below `path`, without derived ones such as `:nan`."""
    prefix = join(path, "")
    return {
        name.removeprefix(prefix): value
        for name, value in fields.items()
        if name.startswith(prefix) and (base_key(name) == name or base_key(name) not in fields)
    }


def _nest(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Splits names at `/`, except below a name that has a value itself."""
    nested: dict[str, Any] = {}
    groups: dict[str, dict[str, Any]] = {}
    for name, value in fields.items():
        head, slash, rest = name.partition("/")
        if slash and head not in fields:
            groups.setdefault(head, {})[rest] = value
        else:
            nested[name] = value
    for head, group in groups.items():
        numeric = all(isinstance(value, int | float) for value in group.values())
        nested[head] = (
            _as_merged(SequenceSummaryStats, **group)
            if numeric and is_summary(group)
            else _nest(group)
        )
    return nested
