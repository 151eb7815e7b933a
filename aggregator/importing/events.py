"""Events turned into points, in each of the forms that TensorBoard's writers have used."""

from collections import Counter
from typing import Any

import numpy as np

from runfold.aggregator.importing.event_file import EventFile
from runfold.aggregator.importing.points import FileSpan, Points
from runfold.config.extras import import_extra
from runfold.core.limits import MAX_ITEM_BYTES
from runfold.core.reducers.base import Fields, Spec
from runfold.core.reducers.histogram import DEFAULT_BINS, Binned, Histogram, already_binned
from runfold.core.stored.text import render

_TEXT_ENDING = "/text_summary"  # torch and tensorboardX add it to the tag that they are given.
_KINDS = {"simple_value": "scalars", "histo": "histograms", "image": "images"}
_BINS = Spec(Histogram.name, bins=DEFAULT_BINS)
_UNREADABLE = "values that can't be read"


def _tensorboard(module: str) -> Any:
    return import_extra(f"tensorboard.{module}", extra="tensorboard")


class EventReader:
    """Reads a folder's files, in order, into `points`."""

    def __init__(self) -> None:
        self.points = Points()
        self.left_out: Counter[str] = Counter()  # By what they are, in words.
        self.renamed: dict[str, str] = {}  # Tag → key.
        self.cut_texts = 0
        self._events = _tensorboard("compat.proto.event_pb2")
        self._hparams = _tensorboard("plugins.hparams.plugin_data_pb2").HParamsPluginData
        self._as_array = _tensorboard("util.tensor_util").make_ndarray
        self._decode_error = import_extra("google.protobuf.message").DecodeError
        self._plugins: dict[str, str] = {}  # By tag. Only a tag's first value need name its own.
        self._codes: dict[tuple[str, str], int] = {}  # By tag and kind.

    def read(self, file: EventFile, known_bytes: int) -> None:
        points, parse = self.points, self._events.Event.FromString
        start = new = len(points)
        for record in file.records():
            try:
                event = parse(record)
            except self._decode_error:
                self.left_out[_UNREADABLE] += 1
                continue
            what = event.WhichOneof("what")
            if what == "summary":
                for value in event.summary.value:
                    try:
                        self._take(event, value)
                    except (ValueError, TypeError, KeyError, self._decode_error):
                        self.left_out[_UNREADABLE] += 1
            elif what == "session_log":
                if event.session_log.status == self._events.SessionLog.START:
                    points.purges.append((len(points), event.step))
            elif what in ("graph_def", "meta_graph_def", "tagged_run_metadata"):
                self.left_out["graphs"] += 1
            if file.good_until <= known_bytes:
                new = len(points)
        points.files.append(FileSpan(start, new, len(points)))

    def _take(self, event: Any, value: Any) -> None:
        tag, form = value.tag or value.node_name, value.WhichOneof("value")
        if form == "simple_value":  # Nearly all are, so it goes first.
            self._add(event, tag, "scalars", value.simple_value)
            return
        if plugin := value.metadata.plugin_data.plugin_name:
            self._plugins.setdefault(tag, plugin)
        kind = _KINDS.get(form) or self._plugins.get(tag) or form
        if kind == "hparams":
            self._take_hparams(value.metadata.plugin_data.content)
        elif kind == "scalars":
            self._add(event, tag, kind, self._number_in(value.tensor))
        elif kind == "text":
            self._add(event, tag, kind, other={"": self._text_in(value.tensor)})
        elif kind == "histograms":
            is_old = form == "histo"
            found = (
                _old_histogram(value.histo) if is_old else _buckets(self._as_array(value.tensor))
            )
            if found:
                self._add(event, tag, kind, other=Histogram().compute([found], _BINS))
            else:
                self.left_out["empty histograms"] += 1
        elif kind:
            self.left_out["tensors" if kind == "tensor" else kind] += 1

    def _add(
        self, event: Any, tag: str, kind: str, number: float = 0.0, other: Fields | None = None
    ) -> None:
        points = self.points
        code = self._codes.get((tag, kind))
        if code is None:
            name = tag.removesuffix(_TEXT_ENDING) if kind == "text" else tag
            code = self._codes[tag, kind] = points.add_key(name)
            if points.keys[code] != name:
                self.renamed[tag] = points.keys[code]
        if other:
            points.others[len(points)] = other
        points.codes.append(code)
        points.steps.append(event.step)
        points.times.append(event.wall_time)
        points.numbers.append(number)

    def _number_in(self, tensor: Any) -> float:
        if len(tensor.float_val) == 1 and not tensor.tensor_shape.dim:
            return float(tensor.float_val[0])
        return float(self._as_array(tensor).item())

    def _text_in(self, tensor: Any) -> Any:
        """One text, or a table of them as lists."""
        texts = [each.decode(errors="replace") for each in tensor.string_val]
        shape = [dim.size for dim in tensor.tensor_shape.dim]
        item = texts[0] if len(texts) == 1 else np.array(texts, object).reshape(shape).tolist()
        if len(render(item).encode()) > MAX_ITEM_BYTES:
            self.cut_texts += 1
            item = "\n".join(texts)[:MAX_ITEM_BYTES]
            while (size := len(render(item).encode())) > MAX_ITEM_BYTES:
                item = item[: len(item) * MAX_ITEM_BYTES // size]
        return item

    def _take_hparams(self, content: bytes) -> None:
        stated = self._hparams.FromString(content).session_start_info.hparams
        for name in sorted(stated):
            kind = stated[name].WhichOneof("kind")
            is_plain = kind in ("number_value", "string_value", "bool_value")
            self.points.config[name] = getattr(stated[name], kind) if is_plain else None


def _old_histogram(histo: Any) -> Binned | None:
    """It has each bucket's upper limit. The outer ones may be infinite, so its range ends them."""
    counts, limits = np.array(histo.bucket), np.array(histo.bucket_limit)
    if not len(used := np.flatnonzero(counts)):
        return None
    first, last = used[0], used[-1]
    edges = np.concatenate(([histo.min], limits[first:last], [histo.max]))
    edges = np.maximum.accumulate(edges)  # A writer may have rounded the range to 32 bits.
    return already_binned(counts[first : last + 1], edges, histo.sum, histo.min, histo.max, _BINS)


def _buckets(table: Any) -> Binned | None:
    """Rows of a left edge, a right edge and a count."""
    left, right, counts = np.asarray(table, np.float64).reshape(-1, 3).T
    if not counts.any():
        return None
    return already_binned(counts, np.append(left, right[-1]), None, None, None, _BINS)
