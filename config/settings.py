"""Settings: from arguments or flags, then `RUNFOLD_*`, then `runfold.toml`."""

import json
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from runfold.config import checks
from runfold.config.history import HistoryAddress, is_history_url
from runfold.config.redis.address import Address
from runfold.config.secret import Secret
from runfold.core.limits import MIB
from runfold.core.names import identifier, run_name
from runfold.core.stored.run_record import checked_group, checked_notes

if TYPE_CHECKING:
    from runfold.config.alerts import Rule

DEFAULT_URL = "redis://127.0.0.1:6379/0"
DEFAULT_FILE = Path("runfold.toml")

_ENV_PREFIX = "RUNFOLD_"
_FILE_VARIABLE = "RUNFOLD_CONFIG"

log = logging.getLogger("runfold")


class SettingsError(ValueError):
    """Names the setting and where it came from, and never shows its value."""


def _in_state_dir(name: str) -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "runfold", name)


# A value goes through the checks that follow its type, in order.
_Switch = Annotated[bool, checks.switch]
_Count = Annotated[int | None, checks.count]
_Bytes = Annotated[int, checks.size]
_Seconds = Annotated[float, checks.number(gt=0, le=1e9)]
_Folder = Annotated[Path, checks.folder]


@dataclass(frozen=True)
class Settings:
    """docs/settings.md describes each one. `load_settings` reads and checks them."""

    url: Annotated[Secret | None, checks.url] = None
    prefix: Annotated[str, checks.text, checks.prefix] = "runfold"
    timeout_s: _Seconds = 5.0
    data_dir: _Folder = field(default_factory=partial(_in_state_dir, "server"))
    history: Annotated[Secret | None, checks.history] = None

    run: Annotated[str | None, checks.text, run_name] = None
    launch: Annotated[str | None, checks.text, lambda text: identifier(text, "launch")] = None
    group: Annotated[str | None, checks.text, checked_group] = None
    tags: Annotated[tuple[str, ...], checks.tags] = ()
    notes: Annotated[str | None, checks.text, checked_notes] = None
    offline: _Switch = False
    heartbeat_s: _Seconds = 1.0
    watch: _Switch = True
    spool_dir: _Folder = field(default_factory=partial(_in_state_dir, "spool"))
    spool_bytes: _Bytes = 1024 * MIB
    buffer_bytes: _Bytes = 64 * MIB
    replay_bytes: _Bytes = 64 * MIB

    deadline_s: _Seconds = 30.0
    silence_s: _Seconds = 15.0
    join_wait_s: Annotated[float, checks.number(ge=0, le=1e9)] = 2.0
    seal_after_s: _Seconds = 3600.0
    seal_bytes: _Bytes = 256 * MIB
    keep_iterations: _Count = None
    redis_iterations: _Count = None
    lease_s: _Seconds = 5.0

    alert_webhook: Annotated[Secret | None, checks.webhook] = None
    alerts: "tuple[Rule, ...]" = ()

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> Self:
        """From a pickle. One of an earlier release lacks the settings added since."""
        return cls(**{name: value for name, value in saved.items() if name in NAMES})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # In the first release this was a pydantic model, whose state has its values one level down.
        vars(self).update(vars(self.restored(state.get("__dict__", state))))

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
        url = self.history if self.local_history.login else Secret(self.local_history.url)
        return replace(self, url=url)

    def without_store_logins(self) -> Self:
        """For a pickle. Whoever loads it has an object store's credentials in the environment."""
        stores = {"url": self.files_address, "history": self.history_address}
        public = {name: Secret(each.url) for name, each in stores.items() if each and each.login}
        return self.restored(vars(self) | public)


NAMES = tuple(each.name for each in fields(Settings))


def load_settings(file: Path | None = None, **flags: Any) -> Settings:
    """The settings in force. A flag that is None was not given."""
    given = {name: value for name, value in flags.items() if value is not None}
    variables = {
        name.upper().removeprefix(_ENV_PREFIX).lower(): name
        for name, value in os.environ.items()
        if value and name.upper().startswith(_ENV_PREFIX) and name != _FILE_VARIABLE
    }
    for name in variables.keys() - NAMES:
        _warn_of_variable(variables.pop(name), name)
    named = file or os.environ.get(_FILE_VARIABLE)
    file = Path(named or DEFAULT_FILE)
    in_file = _read_file(file) if named or file.exists() else {}
    defaults = Settings()
    # Each value, and where it came from. A later one wins.
    found: dict[str, tuple[Any, str]] = {
        **{name: (getattr(defaults, name), "") for name in ("data_dir", "spool_dir")},
        **{name: (value, f" in {file}") for name, value in in_file.items()},
        **{name: (_read_variable(each, name), f" in {each}") for name, each in variables.items()},
        **{name: (value, "") for name, value in given.items()},
    }
    if unknown := found.keys() - NAMES:
        raise SettingsError(f"unknown setting {min(unknown)!r}")
    return Settings(**{name: _checked(name, *found[name]) for name in NAMES if name in found})


def _checked(name: str, value: Any, where: str) -> Any:
    if name == "alerts":
        return _checked_rules(value, where)
    try:
        for check in Settings.__annotations__[name].__metadata__:
            value = check(value)
    except ValueError as error:
        raise SettingsError(f"invalid setting {name!r}{where}: {error}") from None
    return value


def _checked_rules(given: Any, where: str) -> "tuple[Rule, ...]":
    from runfold.config.alerts import checked_rules  # It imports pydantic.

    try:
        return checked_rules(given, where, NAMES)
    except ValueError as error:
        raise SettingsError(str(error)) from None


def _read_variable(variable: str, name: str) -> Any:
    try:
        return json.loads(os.environ[variable]) if name == "alerts" else os.environ[variable]
    except ValueError:
        raise SettingsError(f"{variable} is not a JSON list of rules") from None


def _read_file(file: Path) -> dict[str, Any]:
    import tomllib

    try:
        settings = tomllib.loads(checks.expanded(file).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"can't read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{file} is not valid TOML: {error}") from None
    except ValueError as error:
        raise SettingsError(str(error)) from None
    for name in settings:
        if name not in NAMES:
            hint = _did_you_mean(name, repr)
            raise SettingsError(f"unknown setting {name!r} in {file}{hint}")
    return settings


@cache
def _warn_of_variable(variable: str, name: str) -> None:
    # Not an error: Kubernetes sets RUNFOLD_PORT and the like for any Service named runfold.
    hint = _did_you_mean(name, lambda s: _ENV_PREFIX + s.upper())
    log.warning("unknown setting %s is ignored%s", variable, hint)


def _did_you_mean(name: str, spell: Callable[[str], str]) -> str:
    import difflib

    near = difflib.get_close_matches(name.lower(), NAMES, n=1)
    return f"; did you mean {spell(near[0])}?" if near else ""
