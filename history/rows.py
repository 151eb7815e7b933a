"""A table's rows in memory, and their way from and to the text of Redis's hashes. Pure."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from runfold.core.own_values import OwnValues
from runfold.core.stored.text import render
from runfold.core.stored.tiers import Lines, SavedRecords
from runfold.history.arrow import pa, pc

Integers = NDArray[np.int64]
Texts = Mapping[str, str] | Mapping[bytes, bytes]  # A result hash: field → value, as in Redis.

_STATUS = ":status"  # The one field whose text in a hash is not JSON.
_NO_CODES = np.empty(0, np.int32)
_EXACT_BELOW = 2.0**53
_STARTS_NUMBER = np.isin(np.arange(256), list(b"-0123456789i"))


class Curve(NamedTuple):
    """One field, at the iterations that have it."""

    iterations: Integers  # In rising order.
    numbers: NDArray[np.float64]  # NaN in a row that has no number.
    is_number: NDArray[np.bool_]  # Tells a NaN that was logged from a row that has no number.
    # By row, as in a hash, what is no number, and also a whole number that a float can't hold.
    texts: dict[int, str]

    @classmethod
    def joined(cls, pieces: Sequence["Curve"]) -> "Curve":
        """One after the other. There must be a piece."""
        if len(pieces) == 1:
            return pieces[0]
        texts: dict[int, str] = {}
        before = 0
        for piece in pieces:
            rows = (np.fromiter(piece.texts, np.intp) + before).tolist()
            texts.update(zip(rows, piece.texts.values(), strict=True))
            before += len(piece.iterations)
        iterations, numbers, flags, _ = zip(*pieces, strict=True)
        return cls(np.hstack(iterations), np.hstack(numbers), np.hstack(flags), texts)


@dataclass(frozen=True)
class Rows:
    """Rows of one table. Those that come from a file are in order of field, then of iteration."""

    fields: list[str]  # Each once. Some may have no row.
    codes: NDArray[np.int32]  # Each row's field, as its place in `fields`.
    iterations: Integers
    cells: Any  # A pyarrow Table of the other columns.

    def __len__(self) -> int:
        return len(self.iterations)

    @property
    def memory_bytes(self) -> int:
        return int(self.codes.nbytes + self.iterations.nbytes + self.cells.nbytes)

    @classmethod
    def of_hashes(cls, hashes: Mapping[int, Texts]) -> Self:
        """Rows of results, from each iteration's hash."""
        in_order = sorted(hashes)
        return cls._of_texts(in_order, [hashes[iteration] for iteration in in_order])

    @classmethod
    def of_lines(cls, hashes: Mapping[int, Lines]) -> Self:
        """The same, with no Python object for a field."""
        in_order, fields = sorted(hashes), _Codes()
        coded = cache(lambda names: fields.of(names.split("\n")))
        codes: list[NDArray[np.int32]] = []
        last = ""
        for iteration in in_order:
            names = hashes[iteration].names
            codes.append(codes[-1] if names == last else coded(names))  # Hashing costs more.
            last = names
        iterations = np.repeat(np.array(in_order, np.int64), list(map(len, codes)))
        texts = _lines_of("\n".join([*(hashes[each].values for each in in_order), ""]))
        return cls._of_cells(fields.names(), np.concatenate([_NO_CODES, *codes]), iterations, texts)

    @classmethod
    def of_workers(cls, workers: Mapping[int, Mapping[str, Texts]]) -> Self:
        """Rows of workers' values, from each iteration's workers and their own fields."""
        listed = [(i, name, own) for i in sorted(workers) for name, own in workers[i].items()]
        rows = cls._of_texts([each[0] for each in listed], [each[2] for each in listed])
        owners = np.repeat(np.arange(len(listed)), [len(each[2]) for each in listed])
        names = pa.array([each[1] for each in listed], pa.string()).take(owners)
        cells = rows.cells.append_column("worker", names)
        return cls(rows.fields, rows.codes, rows.iterations, cells)

    @classmethod
    def of_own_values(cls, listed: Sequence[tuple[int, OwnValues]]) -> "Rows":
        """The same, from iterations in rising order and what their merges kept."""
        texts: dict[int, dict[str, dict[str, str]]] = {}
        fields, workers = _Codes(), _Codes()
        codes, owners, values, iterations = [], [], [], []
        for iteration, own in listed:
            for key, by_worker in own.texts.items():
                for worker, text in by_worker.items():
                    texts.setdefault(iteration, {}).setdefault(worker, {})[key] = text
            for numbers in own.numbers:
                codes.append(fields.of(numbers.keys).repeat(numbers.counts))
                owners.append(workers.of(own.workers)[numbers.workers])
                values.append(numbers.values)
                iterations.append(iteration)
        if not values:
            return cls.of_workers(texts)
        repeated = np.repeat(np.array(iterations, np.int64), list(map(len, values)))
        cells = {
            "value": np.concatenate(values),
            "text": pa.nulls(len(repeated), pa.string()),
            "worker": pa.array(workers.names(), pa.string()).take(np.concatenate(owners)),
        }
        rows = cls(fields.names(), np.concatenate(codes), repeated, pa.table(cells))
        return cls.joined([rows, cls.of_workers(texts)]) if texts else rows

    @classmethod
    def of_records(cls, records: Mapping[int, Mapping[str, bytes]]) -> Self:
        """Rows of private records, from each iteration's names and their bytes."""
        in_order = sorted(records)
        names, codes, iterations, data = _flattened(in_order, [records[i] for i in in_order])
        return cls(names, codes, iterations, pa.table({"data": data}))

    @classmethod
    def _of_texts(cls, iterations: Sequence[int], hashes: Sequence[Texts]) -> Self:
        fields, codes, repeated, texts = _flattened(iterations, hashes)
        return cls._of_cells(fields, codes, repeated, texts.cast(pa.string()))

    @classmethod
    def _of_cells(cls, fields: list[str], codes: Any, iterations: Integers, texts: Any) -> Self:
        is_status = codes == (fields.index(_STATUS) if _STATUS in fields else -1)
        return cls(fields, codes, iterations, _cells(texts, is_status))

    @classmethod
    def joined(cls, pieces: Sequence["Rows"]) -> Self:
        """One after the other, with their fields listed in order. There must be a piece."""
        fields = sorted({field for piece in pieces for field in piece.fields})
        code_of = {field: code for code, field in enumerate(fields)}
        codes = [np.array([code_of[f] for f in p.fields], np.int32)[p.codes] for p in pieces]
        iterations = np.concatenate([piece.iterations for piece in pieces])
        cells = pa.concat_tables([piece.cells for piece in pieces])
        return cls(fields, np.concatenate(codes), iterations, cells)

    def take(self, places: NDArray[np.intp]) -> "Rows":
        cells = self.cells.take(places)
        return Rows(self.fields, self.codes[places], self.iterations[places], cells)

    def slice(self, start: int, stop: int) -> "Rows":
        cells = self.cells.slice(start, stop - start)
        return Rows(self.fields, self.codes[start:stop], self.iterations[start:stop], cells)

    def where(self, kept: NDArray[np.bool_]) -> "Rows":
        if kept.all():
            return self
        places = np.flatnonzero(kept)
        if len(places) and places[-1] - places[0] == len(places) - 1:  # Which needs no copy.
            return self.slice(int(places[0]), int(places[-1]) + 1)
        return self.take(places)

    def within(self, start: int, stop: int | None) -> "Rows":
        after = self.iterations >= start
        return self.where(after if stop is None else after & (self.iterations < stop))

    def with_fields(self, selects: Callable[[str], bool]) -> "Rows":
        return self.where(np.array(list(map(selects, self.fields)), bool)[self.codes])

    def by_field(self) -> "Rows":
        """In a file's order, if `fields` is in order, as `joined` leaves it."""
        # NumPy sorts 16-bit keys in linear time.
        keys = self.codes.astype(np.uint16) if len(self.fields) <= 2**16 else self.codes
        rows = self.take(np.argsort(keys, kind="stable"))
        goes_back = (np.diff(rows.iterations) < 0) & (np.diff(rows.codes) == 0)
        return rows.take(np.lexsort((rows.iterations, rows.codes))) if goes_back.any() else rows

    def by_iteration(self) -> "Rows":
        return self.take(np.argsort(self.iterations, kind="stable"))

    def curves(self) -> Iterator[tuple[str, Curve]]:
        """Each field's rows, which must stand together. Numbers are views, not copies."""
        values, texts = self.cells["value"], self.cells["text"]
        numbers = values.to_numpy()
        is_number = values.is_valid().to_numpy() if values.null_count else np.ones(len(self), bool)
        for start, stop in _stretches(self.codes):
            field, own = self.fields[self.codes[start]], texts.slice(start, stop - start)
            found: dict[int, str] = {}
            if own.null_count < len(own):
                kept = own.drop_null()
                kept = pc.utf8_trim(kept, '"') if field == _STATUS else kept
                places = np.flatnonzero(own.is_valid().to_numpy()).tolist()
                if pc.all(pc.equal(kept, kept[0])).as_py():  # As `:status` mostly is.
                    found = dict.fromkeys(places, kept[0].as_py())
                else:
                    found = dict(zip(places, kept.to_numpy().tolist(), strict=True))
            rows = slice(start, stop)
            yield field, Curve(self.iterations[rows], numbers[rows], is_number[rows], found)

    def hashes(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Each iteration's hash, to the letter. An iteration's rows must stand together."""
        for start, stop in _stretches(self.iterations):
            own = self.slice(start, stop)
            stored = dict(zip(own.names(), own.texts(), strict=True))
            if _STATUS in stored:
                stored[_STATUS] = stored[_STATUS].strip('"')
            yield int(own.iterations[0]), stored

    def records(self) -> Iterator[SavedRecords]:
        """Each iteration's private records. An iteration's rows must stand together."""
        names, data = self.names(), self.column("data")
        for start, stop in _stretches(self.iterations):
            by_name = dict(zip(names[start:stop], data[start:stop], strict=True))
            yield SavedRecords(int(self.iterations[start]), by_name)

    def names(self) -> list[str]:
        """Each row's field."""
        return [self.fields[code] for code in self.codes.tolist()]

    def texts(self) -> list[str]:
        """Each row's value, as JSON or a bare `nan`, `inf` or `-inf`."""
        pairs = zip(self.cells["value"].to_numpy().tolist(), self.column("text"), strict=True)
        return [text or render(number) for number, text in pairs]

    def column(self, name: str) -> list[Any]:
        """`text`, `worker` or `data`."""
        return list(self.cells[name].to_numpy())


def _stretches(values: NDArray[Any]) -> Iterator[tuple[int, int]]:
    """The start and stop of each stretch of equal values."""
    changes = (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()
    return pairwise([0, *changes, len(values)] if len(values) else [])


class _Codes:
    """Numbers names in the order in which they first come."""

    def __init__(self) -> None:
        self._code_of: dict[Any, int] = {}
        self._last: Sequence[Any] = []
        self._last_codes = np.empty(0, np.int32)

    def of(self, names: Sequence[Any]) -> NDArray[np.int32]:
        if names != self._last:  # Most iterations have the names of the one before.
            codes = [self._code_of.setdefault(name, len(self._code_of)) for name in names]
            self._last, self._last_codes = names, np.array(codes, np.int32)
        return self._last_codes

    def names(self) -> list[str]:
        return [name if isinstance(name, str) else name.decode() for name in self._code_of]


def _flattened(
    iterations: Sequence[int], hashes: Sequence[Mapping[Any, Any]]
) -> tuple[Any, Any, Any, Any]:
    """The fields, and each row's code, iteration and bytes."""
    fields = _Codes()
    codes = [np.empty(0, np.int32), *(fields.of(list(stored)) for stored in hashes)]
    return (
        fields.names(),
        np.concatenate(codes),
        np.repeat(np.array(iterations, np.int64), list(map(len, hashes))),
        pa.array(list(chain.from_iterable(stored.values() for stored in hashes)), pa.binary()),
    )


def _lines_of(text: str) -> Any:
    """Each line of a text in which all end in a line break."""
    data = text.encode()
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    offsets = np.concatenate(([0], ends - np.arange(len(ends)))).astype(np.int32)
    buffers = pa.py_buffer(offsets), pa.py_buffer(data.translate(None, b"\n"))
    return pa.StringArray.from_buffers(len(ends), *buffers)


def _cells(texts: Any, is_status: NDArray[np.bool_]) -> Any:
    """The columns `value` and `text`, with no Python object for a value."""
    if not len(texts):
        return pa.table({"value": pa.array([], pa.float64()), "text": texts})
    starts = np.frombuffer(texts.buffers()[1], np.int32)[: len(texts)]
    is_number = _STARTS_NUMBER[np.frombuffer(texts.buffers()[2], np.uint8)[starts]]
    is_number |= pc.equal(texts, "nan").to_numpy(zero_copy_only=False)
    numbers = pc.if_else(is_number, texts, None).cast(pa.float64())
    has_text = ~is_number
    large = np.flatnonzero(np.abs(numbers.to_numpy(zero_copy_only=False)) >= _EXACT_BELOW)
    has_text[large] = [render(float(text)) != text for text in texts.take(large).to_pylist()]
    kept = pc.if_else(has_text, texts, None)
    if is_status.any():
        quoted = pc.binary_join_element_wise('"', texts.filter(is_status), '"', "")
        kept = pc.replace_with_mask(kept, is_status, quoted)
    return pa.table({"value": numbers, "text": kept})
