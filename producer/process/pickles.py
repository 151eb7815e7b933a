"""What a pickle of a Producer holds, and what a copy that is made from one may do.

A pickle may be on its way to another process of the job, which needs the server's password and
must log. Or it may be a checkpoint, which must hold no password, and which must not add to a run
that ended long ago. Python does not say which, so the module that is pickling has to tell.
"""

import re
import sys
import time
import traceback
from dataclasses import asdict, fields, replace
from enum import Enum
from typing import Any

from runfold.config.history import is_history_url
from runfold.config.redis.address import Address, without_passwords
from runfold.config.secret import Secret
from runfold.config.settings import Settings, SettingsError, load_settings
from runfold.producer.plan import Plan
from runfold.producer.process.identity import Identity, has_died, is_this_process
from runfold.producer.process.lifecycle import open_workers
from runfold.producer.warner import Warner
from runfold.producer.worker import Worker

_PICKLES = re.compile(r"runfold\.producer\.|(.+\.)?(cloudpickle|dill|pickle|copyreg)\b")
_SENDS_TO_PROCESS = re.compile(
    r"(copy|multiprocessing|torch\.distributed\.distributed_c10d|joblib\.(externals\.loky|pool)"
    r"|ray\.(_private|_common|actor|remote_function|util)"
    r"|gymnasium\.vector|stable_baselines3\.common\.vec_env)\b"
)
_SAVES_TO_FILE = re.compile(
    r"(torch\.serialization|joblib\.numpy_pickle|stable_baselines3\.common\.save_util)\b"
)
_LONGEST_JOURNEY_S = 24 * 3600
_NOT_FOR_WORKERS: dict[str, Any] = {
    "history": None,
    "alert_webhook": None,
    "alerts": (),
}  # Secrets.


class _Purpose(Enum):
    """What a pickle is for."""

    PROCESS = "process"
    FILE = "file"
    UNKNOWN = "unknown"


def dump(worker: Worker) -> dict[str, Any]:
    """Names and values, so that it outlasts our classes."""
    plan = worker.plan
    url = plan.settings.url and url_to_pickle(plan.settings.url.get_secret_value(), worker.warn)
    return {
        "settings": dict(vars(plan.settings), url=url and Secret(url), **_NOT_FOR_WORKERS),
        "run": plan.run,
        "identity": asdict(plan.identity),
        "every_s": plan.every_s,
        "purpose": _purpose().value,
        "time": time.time(),
        "from_checkpoint": plan.from_checkpoint,
    }


def load(saved: Any) -> Plan:
    """The plan of a copy. A setting that the pickle lacks gets its default."""
    if not isinstance(saved, dict):  # The first release pickled objects, which load as bare ones.
        saved = vars(saved) | {"settings": vars(saved.settings), "identity": vars(saved.identity)}
    known = {each.name for each in fields(Identity)}
    identity = Identity(**{name: v for name, v in saved["identity"].items() if name in known})
    url = saved["settings"]["url"] and Secret(
        url_from_pickle(saved["settings"]["url"].get_secret_value())
    )
    settings = Settings.restored(saved["settings"] | {"url": url})
    plan = Plan(settings, saved["run"], identity, None, saved["every_s"]).for_copy()
    if _is_checkpoint(saved, identity):
        return replace(plan, every_s=None, from_checkpoint=True)
    return plan


def url_to_pickle(url: str, warn: Warner) -> str:
    public, purpose = without_passwords(url), _purpose()
    if purpose is _Purpose.UNKNOWN and public != url:
        warn(
            "pickled",
            "a pickle of this Producer holds the server's password, in case it is meant for "
            "another process. Don't share it; `torch.save` leaves the password out",
        )
    return public if purpose is _Purpose.FILE else url


def url_from_pickle(url: str) -> str:
    """A URL with no password gives way to this process's own URL for the same server."""
    try:
        own = load_settings().url
    except SettingsError:  # They are no reason to refuse a checkpoint.
        return url
    if own and not is_history_url(own.get_secret_value()) and without_passwords(url) == url:
        ours, theirs = Address.parse(own.get_secret_value()), Address.parse(url)
        if (ours.shown, ours.options.get("db")) == (theirs.shown, theirs.options.get("db")):
            return own.get_secret_value()
    return url


def _purpose() -> _Purpose:
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    caller = next((name for name in modules if not _PICKLES.match(name)), "")
    if _SENDS_TO_PROCESS.match(caller):
        return _Purpose.PROCESS
    return _Purpose.FILE if _SAVES_TO_FILE.match(caller) else _Purpose.UNKNOWN


def _is_checkpoint(saved: dict[str, Any], identity: Identity) -> bool:
    """Whether the job that made the pickle is over, as far as can be told from here."""
    original, purpose = (
        identity.parent or identity.process,
        _Purpose(saved.get("purpose", "unknown")),
    )
    if saved.get("from_checkpoint") or purpose is _Purpose.PROCESS:
        return bool(saved.get("from_checkpoint"))
    live = [w.plan for w in open_workers() if not (w.recorder.closed or w.plan.from_checkpoint)]
    if any(original in (plan.identity.process, plan.identity.parent) for plan in live):
        return False
    is_old = time.time() - saved.get("time", identity.started) > _LONGEST_JOURNEY_S
    return purpose is _Purpose.FILE or is_old or is_this_process(original) or has_died(original)
