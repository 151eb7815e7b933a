"""Alert rules, as `runfold.toml` states them. docs/alerts.md describes each."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)


def _listed(patterns: Any) -> Any:
    return [patterns] if isinstance(patterns, str) else patterns


def _printable(pattern: str) -> str:
    if not pattern.isprintable():
        raise ValueError(f"{pattern!r} has a character that no name may have, so nothing can match")
    return pattern


def not_a_bool(value: Any) -> Any:
    """For a setting that is no switch, where pydantic would take `true` for 1."""
    if isinstance(value, bool):
        raise ValueError("it takes a value, not true or false")
    return value


_Text = Annotated[str, Field(min_length=1)]
_Pattern = Annotated[_Text, AfterValidator(_printable)]
_Patterns = Annotated[tuple[_Pattern, ...], BeforeValidator(_listed), Field(min_length=1)]
_Seconds = Annotated[float, Field(gt=0, le=1e9)]
_Iterations = Annotated[int, Field(ge=1, le=1_000)]
_NUMBERS = ("clear_after_s", "for_s", "for_iterations", "skew", "above", "below")


class _Rule(BaseModel):
    """The options that every alert rule has."""

    # Built on first use, since every worker imports this and few have rules.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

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


def checked_webhook(secret: SecretStr) -> SecretStr:
    """The URL is the webhook's password, so no error repeats any of it."""
    url = secret.get_secret_value().strip()
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound:
        raise ValueError("it must be an http:// or https:// URL")
    if not (url.isascii() and url.isprintable()) or " " in url:
        raise ValueError("percent-encode the spaces and other special characters in the URL")
    if parts.username is not None:
        raise ValueError("a user name and password in the URL are not supported")
    return SecretStr(url)
