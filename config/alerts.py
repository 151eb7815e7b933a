"""Alert rules, as `runfold.toml` states them. docs/alerts.md describes each."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from runfold.config.checks import not_a_bool


def _listed(patterns: Any) -> Any:
    return [patterns] if isinstance(patterns, str) else patterns


def _printable(pattern: str) -> str:
    if not pattern.isprintable():
        raise ValueError(f"{pattern!r} has a character that no name may have, so nothing can match")
    return pattern


_Text = Annotated[str, Field(min_length=1)]
_Pattern = Annotated[_Text, AfterValidator(_printable)]
_Patterns = Annotated[tuple[_Pattern, ...], BeforeValidator(_listed), Field(min_length=1)]
_Seconds = Annotated[float, Field(gt=0, le=1e9)]
_Iterations = Annotated[int, Field(ge=1, le=1_000)]
_NUMBERS = ("clear_after_s", "for_s", "for_iterations", "skew", "above", "below")


class _Rule(BaseModel):
    """The options that every alert rule has."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: _Text | None = None
    runs: _Patterns = ("*",)
    clear_after_s: Annotated[float, Field(ge=0, le=1e9)] = 10.0

    # Not on `when`, since pydantic allows none on a discriminator.
    _no_bools = field_validator(*_NUMBERS, mode="before", check_fields=False)(not_a_bool)


class Nonfinite(_Rule):
    """Fires when a key has a NaN or ±inf."""

    when: Literal["nonfinite"] = "nonfinite"
    keys: _Patterns = ("*",)


class Silent(_Rule):
    """Fires when a worker has not been heard from for `for_s`."""

    when: Literal["silent"] = "silent"
    for_s: _Seconds = 60.0


class Straggler(_Rule):
    """Fires when one worker stays `skew` times as slow as the median at a timer."""

    when: Literal["straggler"] = "straggler"
    keys: _Patterns = ("*",)
    skew: Annotated[float, Field(gt=1)] = 2.0
    for_iterations: _Iterations = 10


class Found(_Rule):
    """Fires for each finding of its kind."""

    when: Literal["failed", "hung", "slow", "diverged"]


class Stalled(_Rule):
    """Fires when a run that has not finished has no new iteration for `for_s`."""

    when: Literal["stalled"] = "stalled"
    for_s: _Seconds = 600.0


class Threshold(_Rule):
    """Fires when a field stays above or below a bound."""

    when: Literal["threshold"] = "threshold"
    field: _Pattern
    above: float | None = None
    below: float | None = None
    for_iterations: _Iterations = 1

    @model_validator(mode="after")
    def _can_fire_and_clear(self) -> Self:
        if self.above is None and self.below is None:
            raise ValueError("a threshold needs `above`, `below` or both")
        if self.above is not None and self.below is not None and self.below > self.above:
            raise ValueError("`below` is greater than `above`, so every value would fire it")
        return self


Rule = Annotated[
    Nonfinite | Silent | Straggler | Found | Stalled | Threshold, Field(discriminator="when")
]
RULES: dict[str, type[BaseModel]] = {
    "nonfinite": Nonfinite,
    "silent": Silent,
    "straggler": Straggler,
    "stalled": Stalled,
    "threshold": Threshold,
    **dict.fromkeys(("failed", "hung", "slow", "diverged"), Found),
}


def checked_rules(given: Any, where: str, settings: Collection[str]) -> tuple[Rule, ...]:
    """Raises a ValueError that names the rule, and `where` it is. `settings` has their names."""
    try:
        return TypeAdapter(tuple[Rule, ...]).validate_python(given)
    except ValidationError as error:
        raise ValueError(_explain(error.errors(include_input=False)[0], where, settings)) from None


def _explain(problem: Mapping[str, Any], where: str, settings: Collection[str]) -> str:
    inside = problem["loc"]
    kind, why = problem["type"], problem["msg"].removeprefix("Value error, ")
    if not inside:
        return f"invalid setting 'alerts'{where}: it is a list, so head each rule with [[alerts]]"
    rule = f"alert rule {inside[0] + 1}{where}"
    if kind.startswith("union_tag"):
        return f"{rule}: `when` must be one of {', '.join(RULES)}"
    if len(inside) < 3:
        return f"{rule}: {why}"
    _, when, option, *_ = inside
    if kind == "missing":
        return f"{rule} needs {option!r}"
    if kind != "extra_forbidden":
        return f"{rule} has an invalid {option!r}: {why}"
    if option in settings and option != "run":
        return f"{rule} holds the setting {option!r}; move it above the first [[alerts]]"
    return f"{rule} has no option {option!r}; it takes {', '.join(RULES[when].model_fields)}"
