"""Settings: from arguments or flags, then `RUNFOLD_*`, then `runfold.toml`."""

import difflib
import json
import logging
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict
from pydantic_settings import SettingsError as VariableError

from runfold.config.alerts import RULES, Rule, checked_webhook, not_a_bool
from runfold.config.history import HistoryAddress, is_history_url
from runfold.config.redis.address import Address
from runfold.core.limits import MIB
from runfold.core.names import identifier, run_name
from runfold.core.stored.run_record import checked_group, checked_notes, checked_tags

DEFAULT_URL = "redis://127.0.0.1:6379/0"
DEFAULT_FILE = Path("runfold.toml")

_ENV_PREFIX = "RUNFOLD_"
_FILE_VARIABLE = "RUNFOLD_CONFIG"

log = logging.getLogger("runfold")


class SettingsError(ValueError):
    """Names the setting and where it came from, and never shows its value."""


def _state_dir() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "runfold")


def _checked_url(url: SecretStr) -> SecretStr:
    text = url.get_secret_value()
    (HistoryAddress if is_history_url(text) else Address).parse(text)
    return url


def _checked_history(given: SecretStr) -> SecretStr:
    address = HistoryAddress.parse(given.get_secret_value())
    return SecretStr(address.path) if address.scheme == "file" else given


def _whole_size(size: Any) -> Any:
    """pydantic stops at the first character that it doesn't know: "1,5 GiB" would be one byte."""
    if isinstance(size, str) and not re.fullmatch(r"\s*\d*\.?\d+\s*[A-Za-z]*\s*", size):
        raise ValueError('write a size as 1000000, "512 MiB" or "1.5 GB"')
    return size


def _tags(given: Any) -> Any:
    """A variable may hold them as a JSON list, as it does the alerts."""
    if isinstance(given, str) and given.lstrip().startswith("["):
        with suppress(ValueError):
            given = json.loads(given)
    try:
        return checked_tags(given)
    except TypeError as error:
        raise ValueError(str(error)) from None


def _expanded(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise SettingsError(f"{path} starts with ~ but names no user's home; write ~/") from None


_Bytes = Annotated[ByteSize, BeforeValidator(_whole_size)]
_Seconds = Annotated[float, Field(gt=0, le=1e9)]
# Made absolute at once, because training scripts change directory.
_Folder = Annotated[Path, AfterValidator(lambda path: _expanded(path).absolute())]
_History = Annotated[
    SecretStr,
    BeforeValidator(lambda given: os.fspath(given) if isinstance(given, os.PathLike) else given),
    AfterValidator(_checked_history),
]


class Settings(BaseSettings):
    """docs/settings.md describes each one."""

    model_config = SettingsConfigDict(
        env_prefix=_ENV_PREFIX,
        env_ignore_empty=True,
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
    )

    url: Annotated[SecretStr, AfterValidator(_checked_url)] | None = None
    prefix: Annotated[str, Field(pattern=r"^[\w.:-]{1,100}$")] = "runfold"
    timeout_s: _Seconds = 5.0
    data_dir: _Folder = Field(default_factory=lambda: _state_dir() / "server")
    history: _History | None = None

    run: Annotated[str, AfterValidator(run_name)] | None = None
    launch: Annotated[str, AfterValidator(lambda text: identifier(text, "launch"))] | None = None
    group: Annotated[str, AfterValidator(checked_group)] | None = None
    # With `str` among its types, a variable that is no JSON is taken as it stands.
    tags: Annotated[tuple[str, ...] | str, BeforeValidator(_tags)] = ()
    notes: Annotated[str, AfterValidator(checked_notes)] | None = None
    offline: bool = False
    heartbeat_s: _Seconds = 1.0
    watch: bool = True
    spool_dir: _Folder = Field(default_factory=lambda: _state_dir() / "spool")
    spool_bytes: _Bytes = ByteSize(1024 * MIB)
    buffer_bytes: _Bytes = ByteSize(64 * MIB)
    replay_bytes: _Bytes = ByteSize(64 * MIB)

    deadline_s: _Seconds = 30.0
    silence_s: _Seconds = 15.0
    join_wait_s: Annotated[float, Field(ge=0, le=1e9)] = 2.0
    seal_after_s: _Seconds = 3600.0
    seal_bytes: _Bytes = ByteSize(256 * MIB)
    keep_iterations: Annotated[int, Field(ge=1)] | None = None
    redis_iterations: Annotated[int, Field(ge=1)] | None = None
    lease_s: _Seconds = 5.0

    alert_webhook: Annotated[SecretStr, AfterValidator(checked_webhook)] | None = None
    alerts: tuple[Rule, ...] = ()

    @field_validator("*", mode="before")
    @classmethod
    def _no_bools(cls, value: Any, info: ValidationInfo) -> Any:
        is_switch = cls.model_fields[str(info.field_name)].annotation is bool
        return value if is_switch else not_a_bool(value)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle of an earlier release lacks the settings added since, which get defaults."""
        fields = Settings.model_fields.items()
        defaults = {name: field.get_default(call_default_factory=True) for name, field in fields}
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})

    @property
    def address(self) -> Address:
        """The server's, for all that needs one."""
        if files := self.files_address:
            raise SettingsError(
                f"the URL names a history, {files}, which can only be read; this needs a server"
            )
        return Address.parse(self.url.get_secret_value() if self.url else DEFAULT_URL)

    @property
    def files_address(self) -> HistoryAddress | None:
        """The history that `url` names, if it names one and not a server."""
        url = self.url.get_secret_value() if self.url else ""
        return HistoryAddress.parse(url) if is_history_url(url) else None

    @property
    def place(self) -> str:
        """What `url` names, with no credential."""
        return str(self.files_address or self.address)

    @property
    def history_address(self) -> HistoryAddress | None:
        return HistoryAddress.parse(self.history.get_secret_value()) if self.history else None

    @property
    def local_history(self) -> HistoryAddress:
        """The one that the local server has."""
        return self.history_address or HistoryAddress("file", str(self.data_dir / "history"))

    def reading_local_history(self) -> Self:
        url = self.history if self.local_history.login else SecretStr(self.local_history.url)
        return self.model_copy(update={"url": url})

    def without_store_logins(self) -> Self:
        """For a pickle. Whoever loads it has an object store's credentials in the environment."""
        stores = {"url": self.files_address, "history": self.history_address}
        public = {name: SecretStr(each.url) for name, each in stores.items() if each and each.login}
        return self.model_copy(update=public)


def load_settings(file: Path | None = None, **flags: Any) -> Settings:
    """The settings in force. A flag that is None was not given."""
    given = {name: value for name, value in flags.items() if value is not None}
    variables = {
        name.upper().removeprefix(_ENV_PREFIX).lower(): name
        for name, value in os.environ.items()
        if value and name.upper().startswith(_ENV_PREFIX) and name != _FILE_VARIABLE
    }
    for name in variables.keys() - Settings.model_fields.keys():
        _warn_of_variable(variables[name], name)
    named = file or os.environ.get(_FILE_VARIABLE)
    file = Path(named or DEFAULT_FILE)
    in_file = _read_file(file) if named or file.exists() else {}
    overridden = variables.keys() & Settings.model_fields.keys()
    try:
        return Settings(**{k: v for k, v in in_file.items() if k not in overridden} | given)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        name = str(problem["loc"][0])
        where = "" if name in given else f" in {variables[name] if name in overridden else file}"
        raise SettingsError(_explain(problem, where)) from None
    except VariableError:  # Only a list is decoded before it is validated.
        raise SettingsError(f"{variables['alerts']} is not a JSON list of rules") from None


def _explain(problem: Mapping[str, Any], where: str) -> str:
    name, *inside = problem["loc"]
    kind, why = problem["type"], problem["msg"].removeprefix("Value error, ")
    if name != "alerts":
        if kind == "extra_forbidden":
            return f"unknown setting {name!r}{where}"
        return f"invalid setting {name!r}{where}: {why}"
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
    if option in Settings.model_fields and option != "run":
        return f"{rule} holds the setting {option!r}; move it above the first [[alerts]]"
    return f"{rule} has no option {option!r}; it takes {', '.join(RULES[when].model_fields)}"


def _read_file(file: Path) -> dict[str, Any]:
    try:
        settings = tomllib.loads(_expanded(file).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"can't read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{file} is not valid TOML: {error}") from None
    for name in settings:
        # Checked here, since pydantic-settings takes names such as `_env_file` as orders to itself.
        if name not in Settings.model_fields:
            hint = _did_you_mean(name, repr)
            raise SettingsError(f"unknown setting {name!r} in {file}{hint}")
    return settings


@cache
def _warn_of_variable(variable: str, name: str) -> None:
    # Not an error: Kubernetes sets RUNFOLD_PORT and the like for any Service named runfold.
    hint = _did_you_mean(name, lambda s: _ENV_PREFIX + s.upper())
    log.warning("unknown setting %s is ignored%s", variable, hint)


def _did_you_mean(name: str, spell: Callable[[str], str]) -> str:
    near = difflib.get_close_matches(name.lower(), Settings.model_fields, n=1)
    return f"; did you mean {spell(near[0])}?" if near else ""
