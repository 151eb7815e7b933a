"""TensorBoard event files, through TensorBoard's own writer: neither torch nor TensorFlow."""

import hashlib
import html
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runfold.config.extras import import_extra
from runfold.reader.export.points import Binned, Matrix
from runfold.reader.export.sink import Curves, as_text
from runfold.reader.fields import as_number

# A tag belongs to one plugin, and a key may hold numbers at other times. No key starts with `:`.
_TEXT = ":text/"


class TensorBoard(Curves):
    """Scalars and histograms, and all else as text. It replaces an earlier export of the run."""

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
            elif isinstance(value, Binned):
                _add_histogram(event, key, value)
            elif isinstance(value, Matrix):
                _add_markdown(event, _TEXT + key, _table(value))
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


def _add_histogram(event: Any, tag: str, binned: Binned) -> None:
    """A bucket is known by its upper edge. The first one's lower edge is `min`."""
    (counts, edges), histogram = binned.histogram, event.summary.value.add(tag=tag).histo
    histogram.min, histogram.max = edges[0], edges[-1]
    histogram.num, histogram.sum = counts.sum(), binned.mean * counts.sum()
    histogram.bucket_limit.extend(edges[1:])
    histogram.bucket.extend(counts)


def _table(matrix: Matrix) -> str:
    """As HTML, in which a class's name can be kept from meaning anything."""
    labels = [f"<th>{html.escape(as_text(label))}</th>" for label in matrix.labels]
    rows = [["<th>target \\ predicted</th>", *labels]]
    for label, counts in zip(labels, matrix.counts, strict=True):
        rows.append([label, *(f"<td>{count}</td>" for count in counts)])
    return f"<table>{''.join(''.join(['<tr>', *row, '</tr>']) for row in rows)}</table>"


def _add_text(event: Any, tag: str, text: str) -> None:
    # Indented, because the page reads everything else as Markdown.
    _add_markdown(event, tag, "\n".join(f"    {line}" for line in text.splitlines()))


def _add_markdown(event: Any, tag: str, markdown: str) -> None:
    value = event.summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = "DT_STRING"
    value.tensor.string_val.append(markdown.encode())
