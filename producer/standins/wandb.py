"""The module `wandb`, for `from runfold import wandb`. docs/moving.md says what is kept."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from enum import Enum
from types import ModuleType
from typing import Any

from runfold.producer.standins import values, wandb_types
from runfold.producer.standins.channel import Channel
from runfold.producer.standins.imports import VERSIONS, module_of
from runfold.producer.standins.naming import Wish, as_name, script_name
from runfold.producer.standins.opening import OpenedRun, Setup
from runfold.producer.standins.wandb_run import ACTIVE
from runfold.producer.standins.wandb_run import Run as Run
from runfold.producer.standins.wandb_types import Artifact as Artifact
from runfold.producer.standins.wandb_types import Audio as Audio
from runfold.producer.standins.wandb_types import CommError as CommError
from runfold.producer.standins.wandb_types import Config as Config
from runfold.producer.standins.wandb_types import Error as Error
from runfold.producer.standins.wandb_types import Histogram as Histogram
from runfold.producer.standins.wandb_types import Html as Html
from runfold.producer.standins.wandb_types import Image as Image
from runfold.producer.standins.wandb_types import Object3D as Object3D
from runfold.producer.standins.wandb_types import Settings as Settings
from runfold.producer.standins.wandb_types import Table as Table
from runfold.producer.standins.wandb_types import UsageError as UsageError
from runfold.producer.standins.wandb_types import Video as Video

__version__ = VERSIONS["wandb"]
__path__: list[str] = []  # Its submodules are found only by `imports.py`.


def _before_init(_: object) -> None:
    raise Error("call wandb.init() before you change wandb.config or wandb.summary")


run: Run | None = None
config: Any = Config(_before_init)
summary: Any = wandb_types.Summary(_before_init)

# An argument of `init` → its name in `Settings` and, in capitals after WANDB_, in the environment.
_SOURCES = {
    "id": ("run_id", "RUN_ID"),
    "name": ("run_name", "NAME"),
    "notes": ("run_notes", "NOTES"),
    "tags": ("run_tags", "TAGS"),
    "group": ("run_group", "RUN_GROUP"),
    "job_type": ("run_job_type", "JOB_TYPE"),
    "dir": ("root_dir", "DIR"),
    **{
        name: (name, name.upper())
        for name in ("entity", "project", "mode", "resume", "resume_from", "fork_from", "reinit")
    },
}
_POSITIONAL = "entity", "project", "dir", "id", "name", "notes", "tags", "config"
_MOMENT = re.compile(r"(.+)\?_step=(\d+)(\.0)?")


def init(*positional: Any, **arguments: Any) -> Run:
    """Begins a run, or resumes one. It takes all of W&B's arguments."""
    given = _completed(dict(zip(_POSITIONAL, positional, strict=False)) | arguments)
    if run and given["reinit"] in ("return_previous", False):
        return run
    if given["reinit"] != "create_new":
        for earlier in list(ACTIVE):
            earlier.finish()
    settings = wandb_types.as_settings(given.get("config"))
    unwanted, wanted = given.get("config_exclude_keys") or (), given.get("config_include_keys")
    settings = {k: v for k, v in settings.items() if k not in unwanted and k in (wanted or [k])}
    is_off = given["mode"] == "disabled" or os.environ.get("WANDB_DISABLED", "").lower() == "true"
    new = _disabled(given) if is_off else _opened(given, settings)
    new.config._items.update(settings)
    ACTIVE.append(new)
    if run is None:
        _make_current(new)
    return new


def _completed(arguments: dict[str, Any]) -> dict[str, Any]:
    settings = arguments.get("settings") or {}
    settings = settings if isinstance(settings, Mapping) else vars(settings)
    for name, (setting, variable) in _SOURCES.items():
        found = arguments.get(name), settings.get(setting), os.environ.get(f"WANDB_{variable}")
        arguments[name] = next((each for each in found if each is not None and each != ""), None)
    arguments["syncs"] = bool(arguments.get("sync_tensorboard") or arguments.get("tensorboard"))
    return arguments


def _opened(given: dict[str, Any], settings: dict[str, Any]) -> Run:
    setup, run_id, resume = Setup(), given["id"], given["resume"]
    rewind, fork = (_MOMENT.fullmatch(str(given[each])) for each in ("resume_from", "fork_from"))
    if isinstance(resume, str) and resume.lower() not in ("allow", "must", "never", "auto"):
        run_id = run_id or resume  # As older scripts give it.
    unfinished = (
        f"unfinished {os.path.abspath(given['dir'] or '')} {given['project']} {given['name']}"
    )
    is_auto = resume in (True, "auto") and not run_id
    if rewind or is_auto:
        run_id = rewind[1] if rewind else setup.folder.name_of(unfinished)
    resumes = bool(run_id and (rewind or (resume and resume != "never")))
    names = given["name"], setup.chosen_name, run_id, setup.settings.run, given["project"]
    wish = Wish(
        as_name(next(filter(None, names), script_name()), setup.place),
        run_id and f"id {run_id}",
        resumes,
        run_id and as_name(run_id, setup.place),
    )
    group = given["group"] or setup.settings.group or given["project"]
    opened = OpenedRun(
        setup, wish, {"group": group, "tags": given["tags"], "notes": given["notes"]}
    )
    is_resumed = opened.claim.is_resumed
    kept = (int(rewind[2]) if rewind else opened.claim.last_step) if is_resumed else None
    if (rewind or resume == "must") and not is_resumed:
        values.warn_once("must", f"there is no run with the id {run_id!r}, so this is a new one")
    if fork:
        values.warn_once("fork", f"the steps of {fork[1]!r} stay there, and are not copied")
    channel = Channel(opened, settings)
    channel.holders, channel.notes_steps = 1, True
    channel.open(opened.first_kept(kept))
    if kept is None and opened.claim.is_first:
        setup.folder.note_step(opened.name, -1)  # A run that was removed may have had the name.
    # The name serves as the id, so a script that saves its run's id can resume it anywhere.
    about = _about(given, opened.name, run_id or opened.name, is_resumed, opened.settings.place)
    new = Run(channel, about, int(fork[2]) + 1 if fork else 0 if kept is None else kept + 1)
    if is_auto:
        setup.folder.remember(unfinished, about["id"])

    def on_finish(finished: Run, went_well: bool) -> None:
        _forget(finished)
        if is_auto and went_well:
            setup.folder.remember(unfinished, "")

    new._on_finish = on_finish
    return new


def _disabled(given: dict[str, Any]) -> Run:
    name = given["name"] or "disabled"
    about = _about(
        given | {"mode": "disabled", "syncs": False}, name, given["id"] or name, False, ""
    )
    new = Run(Channel(None), about, 0)
    new._on_finish = lambda finished, _: _forget(finished)
    return new


def _about(
    given: dict[str, Any], name: str, run_id: str, resumed: bool, url: str
) -> dict[str, Any]:
    """A run's attributes."""
    tags, mode = given["tags"] or (), given["mode"] or "online"
    about = {each: given[each] or "" for each in ("entity", "project", "group", "job_type")}
    folder = os.path.join(given["dir"] or "", "wandb", re.sub(r"[^\w-]", "_", name), "files")
    return about | {
        "name": name,
        "id": run_id,
        "resumed": resumed,
        "notes": given["notes"],
        "tags": tuple(tags.split(",") if isinstance(tags, str) else tags),
        "path": f"{about['entity']}/{about['project']}/{run_id}",
        "dir": os.path.abspath(folder),
        "url": url,
        "project_url": url,
        "mode": mode,
        "offline": mode == "offline",
        "disabled": mode == "disabled",
        "sweep_id": None,
        "sweep_url": None,
        "syncs": given["syncs"],
    }


def _make_current(new: Run | None) -> None:
    global run, config, summary
    run = new
    config = new.config if new else Config(_before_init)
    summary = new.summary if new else wandb_types.Summary(_before_init)


def _forget(finished: Run) -> None:
    ACTIVE.remove(finished)
    if finished is run:
        _make_current(None)


def _current(call: str) -> Run:
    if run is None:
        raise Error(f"call wandb.init() before wandb.{call}()")
    return run


def log(
    data: Mapping[str, Any], step: Any = None, commit: bool | None = None, sync: Any = None
) -> None:
    (run or _current("log")).log(data, step, commit)


def finish(exit_code: int | None = None, quiet: bool | None = None) -> None:
    if run:
        run.finish(exit_code)


def login(*_: Any, **__: Any) -> bool:
    """There is nothing to log in to."""
    return True


def termlog(string: str = "", *_: Any, **__: Any) -> None:
    print(string, file=sys.stderr)


def _attach(attach_id: str | None = None, run_id: str | None = None, **_: Any) -> Run:
    """Lightning calls this in the processes that it spawns."""
    return init(id=attach_id or run_id, resume="allow")


def _of_current(name: str) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        return getattr(_current(name), name)(*arguments, **options)

    return call


def _generate_id(length: int = 8) -> str:
    return os.urandom(length).hex()[:length]


def _sync_tensorboard(*_: Any, **__: Any) -> None:
    values.warn_once("patch", "pass sync_tensorboard=True to `wandb.init` to log both to one run")


class AlertLevel(Enum):
    """An alert is a warning in the log, whatever its level."""

    INFO = "INFO"
    WARN = "WARN"
    ERROR = "ERROR"


alert, define_metric = _of_current("alert"), _of_current("define_metric")
log_artifact, use_artifact = _of_current("log_artifact"), _of_current("use_artifact")
log_model, link_model, save = map(_of_current, ("log_model", "link_model", "save"))
watch = _of_current("watch")
join, attach, termwarn, termerror = finish, _attach, termlog, termlog
require = setup = teardown = unwatch = mark_preempting = pin_config_keys = values.ignore
Molecule = Object3D
Plotly = Graph = plot_table = visualize = wandb_types.Chart
JoinedTable = Classes = wandb_types.Chart


def _submodule(name: str, **names: object) -> ModuleType:
    return module_of(f"wandb.{name}", names)


_CHARTS = "bar confusion_matrix histogram line line_series plot_table pr_curve roc_curve scatter"
_MEDIA = Audio, Histogram, Html, Image, Object3D, Table, Video

plot = _submodule("plot", **dict.fromkeys(_CHARTS.split(), wandb_types.Chart))
data_types = _submodule("data_types", **{each.__name__: each for each in _MEDIA})
errors = _submodule("errors", Error=Error, UsageError=UsageError, CommError=CommError)
util = _submodule("util", generate_id=_generate_id)
gym = _submodule("gym", monitor=values.dropping(Video.kind))
tensorboard = _submodule("tensorboard", patch=_sync_tensorboard, unpatch=values.ignore)
wandb_run = _submodule("wandb_run", Run=Run)
sdk = wandb_sdk = _submodule(
    "sdk",
    wandb_run=wandb_run,
    wandb_config=_submodule("sdk.wandb_config", Config=Config),
    lib=_submodule(
        "sdk.lib",
        RunDisabled=Run,
        disabled=_submodule("sdk.lib.disabled", RunDisabled=Run),
        runid=_submodule("sdk.lib.runid", generate_id=_generate_id),
        config_util=_submodule("sdk.lib.config_util", ConfigError=wandb_types.ConfigError),
    ),
)


def __getattr__(name: str) -> Any:
    raise values.lacking("wandb", name)
