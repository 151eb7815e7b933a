"""One Parquet file's bytes.

Rows are in order of field, so that one field is a row group or two of each file, found from the
groups' statistics. Like numbers then stand together too, which is what lets them compress.

Parquet's own checksums leave out the footer and the pages' headers, where a changed bit can give
other values or make pyarrow abort the process. So the manifest has a CRC-32 of each row group
and of the footer, and pyarrow sees only bytes that have passed.
"""

import zlib
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from runfold.history.arrow import pa, pq
from runfold.history.rows import Rows

_GROUP_ROWS = 65_536
_ENCODINGS = {"iteration": "DELTA_BINARY_PACKED", "value": "BYTE_STREAM_SPLIT"}


def encode(rows: Rows) -> Any:
    """A file's bytes, from rows that are in a file's order."""
    sink, groups = pa.BufferOutputStream(), range(0, len(rows), _GROUP_ROWS)
    tables = [_as_table(rows.slice(at, min(at + _GROUP_ROWS, len(rows)))) for at in groups]
    names = tables[0].column_names
    with pq.ParquetWriter(
        sink,
        tables[0].schema,
        compression="zstd",
        use_dictionary=[name for name in names if name not in (*_ENCODINGS, "data")],
        column_encoding={name: how for name, how in _ENCODINGS.items() if name in names},
        write_statistics=[name for name in names if name in ("iteration", "field", "text")],
        write_page_checksum=True,
        store_schema=False,  # Or pandas and Polars would read `field` as a categorical.
    ) as writer:
        for table in tables:
            writer.write_table(table)
    return sink.getvalue()


def _as_table(rows: Rows) -> Any:
    # A row group gets its whole dictionary written, so it is given only its own fields.
    lowest, highest = int(rows.codes[0]), int(rows.codes[-1])
    own = pa.array(rows.fields[lowest : highest + 1], pa.string())
    field = pa.DictionaryArray.from_arrays(rows.codes - np.int32(lowest), own, safe=False)
    cells = dict(zip(rows.cells.column_names, rows.cells.columns, strict=True))
    return pa.table({"iteration": rows.iterations, "field": field, **cells})


def checksums(data: Any) -> bytes:
    """Of each row group of a file, and then of its footer."""
    file = pa.BufferReader(data)
    edges = [*_group_starts(pq.read_metadata(file)), _footer_start(file), data.size]
    return b"".join(_checksum(data[start:stop]) for start, stop in pairwise(edges))


def decode(file: Any, checksums: bytes, fields: Collection[str] | None = None) -> Iterator[Rows]:
    """A file's row groups, or only the rows of some fields. A last colon matches any ending."""
    passed = np.zeros(file.size(), np.uint8)  # What is never filled takes no memory.

    def fetch(start: int, stop: int, checksum: bytes) -> None:
        if _checksum(data := file.read_at(stop - start, start)) != checksum:
            raise ValueError(f"bytes {start} to {stop} are not as they were saved")
        passed[start:stop] = np.frombuffer(data, np.uint8)

    fetch(footer_start := _footer_start(file), len(passed), checksums[-4:])
    parquet = pq.ParquetFile(pa.BufferReader(passed.data), read_dictionary=["field"])
    stems = tuple(field for field in fields or () if field.endswith(":"))

    def selects(field: str) -> bool:
        return field in (fields or ()) or field.startswith(stems)

    names, metadata = parquet.schema_arrow.names, parquet.metadata
    for number, (start, stop) in enumerate(pairwise([*_group_starts(metadata), footer_start])):
        group = metadata.row_group(number)
        if fields is not None and not _may_have(group.column(1).statistics, fields):
            continue
        fetch(start, stop, checksums[4 * number : 4 * number + 4])
        no_text = "text" in names and group.column(3).statistics.null_count == group.num_rows
        read = [name for name in names if name != "text" or not no_text]
        table = parquet.read_row_group(number, read, use_threads=False)
        if no_text:
            table = table.add_column(3, "text", pa.nulls(len(table), pa.string()))
        field = table["field"].combine_chunks()
        rows = Rows(
            field.dictionary.to_pylist(),
            field.indices.to_numpy(),
            table["iteration"].to_numpy(),
            table.select(names[2:]),
        )
        yield rows if fields is None else rows.with_fields(selects)


def _checksum(data: Any) -> bytes:
    return zlib.crc32(data).to_bytes(4)


def _footer_start(file: Any) -> int:
    """A file ends with its metadata, four bytes for the length of that, and `PAR1`."""
    end = file.size() - 8
    return max(0, int(end - int.from_bytes(file.read_at(4, end), "little")))


def _group_starts(metadata: Any) -> list[int]:
    """The first group is given the `PAR1` before it. `iteration` has no dictionary page."""
    later = range(1, metadata.num_row_groups)
    return [0, *(metadata.row_group(number).column(0).data_page_offset for number in later)]


def _may_have(statistics: Any, fields: Collection[str]) -> bool:
    if not statistics.has_min_max:  # A very long name is left out of them.
        return True
    lowest, highest = statistics.min, statistics.max
    return any(
        lowest <= field <= highest or (field.endswith(":") and lowest.startswith(field))
        for field in fields
    )
