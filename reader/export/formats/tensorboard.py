"""TensorBoard event files, through TensorBoard's own writer: neither torch nor TensorFlow."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runfold.config.extras import import_extra
from runfold.reader.export.sink import Curves, as_text
from runfold.reader.fields import as_number

# A tag belongs to one plugin, and a key may hold numbers at other times. No key starts with `:`.
_TEXT = ":text/"


class TensorBoard(Curves):
    """Numbers as scalars, and all else as text. It replaces an earlier export of the run."""

    def __init__(self, out: str, run: str) -> None:
        super().__init__()
        writers = import_extra("tensorboard.summary.writer.event_file_writer", extra="tensorboard")
        self._events = import_extra("tensorboard.compat.proto.event_pb2", extra="tensorboard")
        folder = Path(out).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard would draw an earlier export of the run and this one as a single curve.
        suffix = f".runfold-{hashlib.sha256(run.encode()).hexdigest()[:12]}"
        for earlier in folder.glob(f"events.out.tfevents.*{suffix}"):
            earlier.unlink()
        self._writer = writers.EventFileWriter(str(folder), filename_suffix=suffix)

    def describe(self, config: Mapping[str, Any], time: float) -> None:
        self.rewind(0, time)  # Readers drop old points only at a START that is not the first.
        if config:
            event = self._events.Event(step=0, wall_time=time)
            _add_text(event, ":config", as_text(config))
            self._writer.add_event(event)

    def add(self, iteration: int, time: float, points: Mapping[str, Any]) -> None:
        event = self._events.Event(step=iteration, wall_time=time)
        for key, value in points.items():
            if (number := as_number(value)) is not None:
                event.summary.value.add(tag=key, simple_value=number)
            else:
                _add_text(event, _TEXT + key, as_text(value))
        self._writer.add_event(event)

    def rewind(self, iteration: int, time: float) -> None:
        event = self._events.Event(step=iteration, wall_time=time)
        event.session_log.status = self._events.SessionLog.START
        self._writer.add_event(event)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _add_text(event: Any, tag: str, text: str) -> None:
    value = event.summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = "DT_STRING"
    # Indented, because the page reads everything else as Markdown.
    value.tensor.string_val.append("\n".join(f"    {line}" for line in text.splitlines()).encode())
