"""What `wandb.init` returns."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, Self

from runfold.core.nearest import nearest_key
from runfold.producer.standins import values
from runfold.producer.standins.channel import Channel
from runfold.producer.standins.values import Row, dropping, ignore, warn_once
from runfold.producer.standins.wandb_types import Artifact, Config, Summary
from runfold.producer.warner import log as logger

SUMMARY = "summary/"  # Before a final figure's key, which a curve may have too.

_PLAIN = {float, int}

ACTIVE: list["Run"] = []  # Oldest first.


def _fixed_label(label: str) -> Any:
    def refuse(run: "Run", value: object) -> None:
        warn_once("label", f"a run keeps the {label} of `init`; see `runfold edit` and `mv`")

    return property(lambda run: run._about[label], refuse)


class Run:
    """One run, with W&B's steps: a row gathers values until it is committed or the step moves."""

    def __init__(self, channel: Channel, about: Mapping[str, Any], step: int) -> None:
        self._channel = channel
        self._about = about
        self._lock = threading.RLock()  # Over the step and the row. A signal's handler may log.
        self._step = step
        self._row: Row = {}
        self._is_row_plain = True
        self._figures: Row = {}  # Set in the summary, and not yet sent.
        self._logged_at = self._figures_at = time.monotonic()
        self._prefixes: dict[str, str] = {}  # By the folder of each writer that logs here.
        self._has_logged = self._is_finished = False
        self._on_finish: Callable[[Run, bool], None] = ignore
        self.starting_step, self.start_time = step, time.time()
        self.config = Config(channel.configure)
        self.summary = Summary(self._set_figures)
        self.settings = self._settings = SimpleNamespace(
            mode=about["mode"], run_id=about["id"], run_name=about["name"]
        )
        self._attach_id = about["id"]
        channel.before_close = self._send_the_rest

    def log(
        self,
        data: Mapping[str, Any],
        step: Any = None,
        commit: bool | None = None,
        sync: Any = None,
    ) -> None:
        if type(data) is not dict and not isinstance(data, Mapping):
            raise TypeError(f"wandb.log takes a mapping, not {type(data).__name__}")
        is_plain = type(data) is dict and _PLAIN.issuperset(map(type, data.values()))
        row = data if is_plain else values.add_leaves({}, data)
        with self._lock:
            if self._is_finished:
                self._warn_finished()
            elif step is None or self._move_to(step):
                self._row.update(row)
                self._is_row_plain &= is_plain
                self._has_logged, self._logged_at = True, time.monotonic()
                # As numbers where they are, since a tensor would hold its graph.
                last = data if is_plain else {key: row.get(key, data[key]) for key in data}
                self.summary._items.update(last)
                if commit or (commit is None and step is None):
                    self._commit()
                    self._step += 1

    def _move_to(self, given: Any) -> bool:
        if type(given) is int and given == self._step:
            return True
        if (step := values.as_step(given)) is None:
            return False
        # A job that resumes from a checkpoint repeats the steps since then, and its values stand.
        if step < self._step and self._has_logged:
            warn_once(
                "order",
                f"step {step} comes after step {self._step}, so as in W&B its values are left out",
            )
            return False
        if step != self._step:
            self._commit()
            self._step = step
        return True

    def _commit(self) -> None:
        row, self._row = self._row, {}
        if row:
            self._channel.add_row(self._step, row, self._is_row_plain, self._logged_at)
        self._is_row_plain = True

    def _set_figures(self, figures: Mapping[str, Any]) -> None:
        if self._is_finished:
            self._warn_finished()
        else:
            values.add_leaves(self._figures, figures, SUMMARY)
            self._figures_at = time.monotonic()

    def _prefix_for(self, folder: str) -> str:
        """Writers of `train` and `val` have the same tags, which must not be averaged."""
        if folder not in self._prefixes:
            name = os.path.basename(folder.rstrip("/"))
            taken = {prefix.removesuffix("/") for prefix in self._prefixes.values()}
            self._prefixes[folder] = f"{nearest_key(name, taken)}/" if taken else ""
        return self._prefixes[folder]

    def _warn_finished(self) -> None:
        warn_once("finished", f"run {self.name} has finished, so it takes no more values")

    def _send_the_rest(self) -> None:
        with self._lock:
            if self._row:
                self._commit()
                self._step += 1
        figures, self._figures = self._figures, {}
        if figures:
            self._channel.add_row(self._channel.highest_step(), figures, at=self._figures_at)

    def finish(self, exit_code: int | None = None, quiet: bool | None = None) -> None:
        self._finish(SystemExit(exit_code) if exit_code else None)

    def _finish(self, error: BaseException | None) -> None:
        if not self._is_finished:
            self._is_finished = True
            self._send_the_rest()
            self._channel.holders -= 1
            self._on_finish(self, error is None)
            self._channel.close(error)

    def define_metric(self, name: str, step_metric: Any = None, *_: Any, **options: Any) -> Any:
        if step_metric:
            warn_once(
                "axis",
                "results are filed by W&B's step, whatever `define_metric` says; "
                f"the dashboard can chart them against {str(step_metric)!r}",
            )
        if options.get("summary"):
            values.drop("`define_metric`'s summaries")
        return SimpleNamespace(name=name, step_metric=step_metric, **options)

    def alert(self, title: str, text: str, *_: Any, **__: Any) -> None:
        logger.warning("runfold: alert from run %s: %s: %s", self.name, title, text)

    def log_artifact(self, artifact_or_path: Any = None, *_: Any, **__: Any) -> Artifact:
        values.drop(Artifact.kind)
        is_one = isinstance(artifact_or_path, Artifact)
        return artifact_or_path if is_one else Artifact(artifact_or_path)

    use_artifact = upsert_artifact = finish_artifact = link_artifact = log_artifact

    def save(self, *_: Any, **__: Any) -> list[str]:
        values.drop(Artifact.kind)
        return []

    log_code = log_model = link_model = dropping(Artifact.kind)
    watch = dropping("`watch`'s gradients and parameters")
    write_logs = dropping("console logs")
    unwatch = mark_preempting = pin_config_keys = display = _label = ignore

    @property
    def step(self) -> int:
        return self._step

    @property
    def dir(self) -> str:
        """A folder for the script's own files. runfold keeps nothing there."""
        os.makedirs(folder := str(self._about["dir"]), exist_ok=True)
        return folder

    def get_url(self) -> str:
        return str(self._about["url"])

    def project_name(self) -> str:
        return str(self._about["project"])

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_about"][name]
        except KeyError:
            raise values.lacking("a W&B run", name) from None

    name, tags, notes = map(_fixed_label, ("name", "tags", "notes"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._finish(error)

    def __repr__(self) -> str:
        return f"<runfold's stand-in for the W&B run {self.name!r}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _copy, (self._channel, self._about, self._step, self.config.as_dict())


# Pickles name this function, so it may not move.
def _copy(channel: Channel, about: Mapping[str, Any], step: int, config: dict[str, Any]) -> Run:
    run = Run(channel, about, step)
    run.config._items.update(config)
    return run


def syncing_run() -> Run | None:
    """The one to which TensorBoard's writers log too, by `sync_tensorboard`."""
    return next((run for run in reversed(ACTIVE) if run._about["syncs"]), None)


def _leave_rows_to_parent() -> None:
    for run in ACTIVE:
        run._row, run._figures, run._lock = {}, {}, threading.RLock()


os.register_at_fork(after_in_child=_leave_rows_to_parent)
