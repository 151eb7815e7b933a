"""`SummaryWriter`, as torch and tensorboardX have it."""

import os
import socket
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from runfold.core.limits import MAX_WHOLE
from runfold.producer.standins import values, wandb_run
from runfold.producer.standins.channel import Channel
from runfold.producer.standins.naming import Wish, as_name, script_name, without_rank
from runfold.producer.standins.opening import OpenedRun, Setup
from runfold.producer.standins.values import Binned, Samples, as_number, as_step, dropping, text_of

# By log folder and where it is sent. A second writer of one folder adds to the first one's run.
_CHANNELS: dict[tuple[object, ...], Channel] = {}
os.register_at_fork(after_in_child=_CHANNELS.clear)


class SummaryWriter:
    """Takes the calls of TensorBoard's writer, and logs to a run that is named after `log_dir`.

    docs/moving.md says what is kept. No event file is written.
    """

    def __init__(
        self,
        log_dir: Any = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: int = 120,
        filename_suffix: str = "",
        write_to_disk: bool = True,
        *_: Any,
        logdir: Any = None,
        **__: Any,
    ) -> None:
        given = log_dir or logdir
        when = time.strftime("%b%d_%H-%M-%S")
        self.log_dir = self.logdir = given or f"runs/{when}_{socket.gethostname()}{comment}"
        self.purge_step, self.max_queue, self.flush_secs = purge_step, max_queue, flush_secs
        self.filename_suffix = filename_suffix
        self._default_step: Any = None
        self._prefix = ""  # Of its tags, where it shares a run with another folder's writer.
        self._release: weakref.finalize[..., SummaryWriter] | None = None
        self._channel = Channel(None)
        if write_to_disk:
            if "://" not in str(self.log_dir):
                with suppress(OSError):  # Scripts keep checkpoints there, and number runs by it.
                    os.makedirs(self.log_dir, exist_ok=True)
            self._open(given and str(given), comment)

    def _open(self, folder: str | None, comment: str) -> None:
        if synced := wandb_run.syncing_run():
            self._prefix = synced._prefix_for(_whole(str(self.log_dir)))
            self._hold(synced._channel)
            return
        setup = Setup()
        place, chosen = setup.place, setup.chosen_name
        alias: str | None
        if folder:
            name = as_name(chosen or _short(folder), place)
            alias = f"folder {chosen} {without_rank(_whole(folder), place)}"
        else:
            name, alias = as_name(setup.settings.run or f"{script_name()}{comment}", place), None
        step = None if self.purge_step is None else as_step(max(self.purge_step, 0))
        where = alias, setup.settings.url, setup.settings.prefix, place.rank
        if channel := _CHANNELS.get(where):
            if step is not None:
                channel.close()
            self._hold(channel, None if step is None else step - 1)
            return
        run = OpenedRun(setup, Wish(name, alias, step is not None, chosen and name))
        self._hold(Channel(run), run.first_kept(None if step is None else step - 1))
        if alias:
            _CHANNELS[where] = self._channel

    def _hold(self, channel: Channel, resume_from: int | None = None) -> None:
        self._channel = channel
        channel.holders += 1
        self._release = weakref.finalize(self, _let_go, channel)
        self._release.atexit = False
        channel.open(resume_from)

    def add_scalar(
        self, tag: str, scalar_value: Any, global_step: Any = None, *_: Any, **__: Any
    ) -> None:
        is_usual = type(global_step) is int and 0 <= global_step <= MAX_WHOLE and self._release
        if is_usual or (global_step := self._step(global_step)) is not None:
            try:
                number = scalar_value if type(scalar_value) is float else as_number(scalar_value)
            except Exception as error:  # A script's own objects may raise anything.
                values.refuse(tag, "scalar", error)
            else:
                key = self._prefix + tag if type(tag) is str else self._key(tag)
                self._channel.add(global_step, key, number)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Any = None,
        walltime: Any = None,
    ) -> None:
        for tag, value in tag_scalar_dict.items():
            self.add_scalar(f"{text_of(main_tag)}/{text_of(tag)}", value, global_step)

    def add_text(
        self, tag: str, text_string: str, global_step: Any = None, walltime: Any = None
    ) -> None:
        if (step := self._step(global_step)) is not None:
            self._channel.add(step, self._key(tag), values.as_text(tag, str(text_string)))

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: Any = None,
        max_bins: int | None = None,
    ) -> None:
        if (step := self._step(global_step)) is None:
            return
        with _refusing(tag, "histogram"):
            samples = _flat(values)
            if bins is None or isinstance(bins, str) or not np.isfinite(samples).all():
                self._channel.add_samples(step, self._key(tag), Samples(samples))
            else:
                counts, edges = np.histogram(samples, bins)
                known = samples.sum(), samples.min(), samples.max()
                self._channel.add(step, self._key(tag), Binned(_flat(counts), _flat(edges), *known))

    def add_histogram_raw(
        self,
        tag: str,
        min: Any,
        max: Any,
        num: Any,
        sum: Any,
        sum_squares: Any,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: Any = None,
        walltime: Any = None,
    ) -> None:
        if (step := self._step(global_step)) is None:
            return
        with _refusing(tag, "histogram"):
            total, low, high = map(as_number, (sum, min, max))
            limits = _flat(bucket_limits)  # Each bucket's right edge.
            edges = np.concatenate((np.minimum(limits[:1], low), limits))
            self._channel.add(
                step, self._key(tag), Binned(_flat(bucket_counts), edges, total, low, high)
            )

    def add_tensor(
        self, tag: str, tensor: Any, global_step: Any = None, walltime: Any = None
    ) -> None:
        if (step := self._step(global_step)) is not None:
            self._channel.add_row(step, values.add_leaves({}, {tag: tensor}, self._prefix))

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any] | None = None,
        hparam_domain_discrete: Any = None,
        run_name: str | None = None,
        global_step: Any = None,
        *,
        name: str | None = None,
    ) -> None:
        """A call that names a run or changes a hyperparameter is a trial, with its own run."""
        channel = self._channel
        if isinstance(hparam_domain_discrete, str):  # tensorboardX has the name, then the step.
            name, run_name, global_step = hparam_domain_discrete, None, run_name
        known = channel.config.keys() & hparam_dict.keys()
        differs = any(str(channel.config[key]) != str(hparam_dict[key]) for key in known)
        if channel.run and (run_name or name or differs):
            folder = os.path.join(self.log_dir, str(run_name or name or "trial"))
            setup = channel.run.setup
            wish = Wish(as_name(f"{channel.run.name}/{os.path.basename(folder)}", setup.place))
            run = OpenedRun(setup, wish, {"group": channel.run.name})
            channel = Channel(run, hparam_dict)
            channel.holders += 1
            channel.open(run.first_kept(None))
        else:
            channel.configure(hparam_dict)
        step = channel.highest_step() if global_step is None else as_step(global_step)
        if metric_dict and step is not None:
            channel.add_row(step, values.add_leaves({}, metric_dict, wandb_run.SUMMARY))
        if channel is not self._channel:
            channel.close()

    add_image = add_images = add_image_with_boxes = add_figure = dropping("images")
    add_video = dropping("videos")
    add_audio = dropping("sounds")
    add_graph = add_onnx_graph = add_openvino_graph = dropping("graphs")
    add_embedding = dropping("embeddings")
    add_mesh = dropping("3D objects")
    add_pr_curve = add_pr_curve_raw = dropping("precision-recall curves")
    add_custom_scalars = dropping("charts and layouts")
    add_custom_scalars_multilinechart = add_custom_scalars_marginchart = add_custom_scalars
    export_scalars_to_json = dropping("JSON files of scalars")

    @contextmanager
    def use_metadata(self, *, global_step: Any = None, walltime: Any = None) -> Iterator[None]:
        before, self._default_step = self._default_step, global_step
        try:
            yield
        finally:
            self._default_step = before

    def get_logdir(self) -> Any:
        return self.log_dir

    @property
    def file_writer(self) -> "_FileWriter":
        return _FileWriter(self)

    def _get_file_writer(self) -> "_FileWriter":
        return self.file_writer

    def flush(self) -> None:
        """Has all that was added sent now, and returns at once."""
        self._channel.hurry()

    def close(self) -> None:
        self.__exit__()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, _kind: object = None, error: BaseException | None = None, *_: object
    ) -> None:
        if release := self._release:
            self._release = None
            release()
        if not self._channel.holders:
            self._channel.close(error)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_release": None}

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy of a model should log to the same place.

    def __getattr__(self, name: str) -> Any:
        raise values.lacking("SummaryWriter", name)

    def _key(self, tag: object) -> str:
        return self._prefix + text_of(tag)

    def _step(self, given: Any) -> int | None:
        if not self._release:  # As the originals do, a closed writer opens again.
            self._hold(self._channel)
        given = self._default_step if given is None else given
        return 0 if given is None else as_step(given)


class _Hyperparameters(NamedTuple):
    """What stands for one of TensorBoard's summaries of them."""

    settings: Mapping[str, Any]


def hparams(
    hparam_dict: Mapping[str, Any] | None = None, *_: Any, **__: Any
) -> tuple[_Hyperparameters, ...]:
    """Lightning and Stable-Baselines3 call this, and pass what it makes to the file writer."""
    return _Hyperparameters(hparam_dict or {}), _Hyperparameters({}), _Hyperparameters({})


class _FileWriter:
    """The object behind a SummaryWriter, which some libraries reach for."""

    def __init__(self, writer: SummaryWriter) -> None:
        self._writer = writer
        self.flush, self.close, self.get_logdir = writer.flush, writer.close, writer.get_logdir

    def add_summary(self, summary: Any, *_: Any, **__: Any) -> None:
        if not isinstance(summary, _Hyperparameters):
            values.drop("TensorBoard's raw events")
        elif summary.settings:
            self._writer._channel.configure(summary.settings)

    add_event = dropping("TensorBoard's raw events")

    def __getattr__(self, name: str) -> Any:
        raise values.lacking("FileWriter", name)


def _let_go(channel: Channel) -> None:
    channel.holders -= 1


def _flat(given: Any) -> Any:
    return values.as_floats(given).ravel()


@contextmanager
def _refusing(tag: object, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        values.refuse(tag, what, error)


def _whole(folder: str) -> str:
    return folder if "://" in folder else os.path.realpath(folder)


def _short(folder: str) -> str:
    """Its way from the working directory, without the usual `runs/`; elsewhere, its last parts."""
    parts = Path(os.path.relpath(folder)).parts
    if "://" in folder or parts[:1] == ("..",):
        parts = Path(folder).parts
        parts = parts[-2:] if parts[-1].lower().startswith(("rank", "version_")) else parts[-1:]
    return "/".join(parts).removeprefix("runs/")
