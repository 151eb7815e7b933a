"""A tracker for Accelerate.

`Accelerator.log` reaches trackers on the main process only, and has no hook for the others. The
tracker's own `log` works on every rank, so no rank is waited for until it has logged.
"""

from collections.abc import Mapping
from typing import Any

from runfold.config.extras import import_extra
from runfold.producer.integrations.managed import Integration, ManagedProducer, leaves, shielded
from runfold.producer.process.identity import whole_number
from runfold.producer.producer import Producer
from runfold.producer.recording.configs import plain_config

_Tracker: Any = import_extra("accelerate.tracking", package="accelerate").GeneralTracker


class AccelerateTracker(Integration, _Tracker):  # type: ignore[misc]
    """Logs what it is given, on whichever ranks. The iteration is the `step` of the call.

    Args:
        run: The run's name. Default: `RUNFOLD_RUN`.
        **options: For the `Producer`.
    """

    name = "runfold"
    requires_logging_directory = False
    main_process_only = False

    def __init__(self, run: str | None = None, **options: Any) -> None:
        self._managed = ManagedProducer(run, options).checked()
        self._config: dict[str, Any] = {}
        self._last_step: int | None = None

    @property
    def metrics(self) -> Producer:
        """The Producer, for values of your own. They go to the step of the next `log`."""
        with self._managed.shield("opening the tracker"):
            self._open()
        return self._managed.for_user()

    @property
    def tracker(self) -> Producer:
        return self.metrics

    @shielded
    def store_init_configuration(self, values: Any) -> None:
        if self._managed.is_training:
            self._managed.warn("config", "a configuration after the first value is not kept")
        self._config |= plain_config(values)

    @shielded
    def log(self, values: Mapping[str, Any], step: int | None = None, **_: Any) -> None:
        """With no `step`, it is the one after this rank's last."""
        if step is None:
            resumed = self._managed.options.get("resume_from")
            last = resumed if self._last_step is None else self._last_step
            step = 0 if last is None else last + 1
        self._last_step = step = whole_number(step, "step", 0)
        self._open()
        for key, value in leaves(values):
            self._managed.log_reported(key, value)
        self._managed.flush(step)

    def log_images(self, *_: Any, **__: Any) -> None:
        self._managed.warn("images", "images and tables are not kept")

    log_table = log_images

    @shielded
    def finish(self) -> None:
        if self._config and self._last_step is None:
            self._open()
        self._managed.close()

    def _open(self) -> None:
        """As late as can be, when the ranks are launched and the configuration has come."""
        if not self._managed.is_training:
            # Accelerate's checkpoints don't hold the script's step, so the keys must show a resume.
            self._managed.open_training(None, config=self._config, sparse=True, knows_start=False)
