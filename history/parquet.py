"""One Parquet file's bytes.

Rows are in order of field, so that one field is a row group or two of each file, found from the
groups' statistics. Like numbers then stand together too, which is what lets them compress.
"""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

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


def decode(file: Any, fields: Collection[str] | None = None) -> Iterator[Rows]:
    """A file's row groups, or only the rows of some fields. A last colon matches any ending."""
    parquet = pq.ParquetFile(file, read_dictionary=["field"], page_checksum_verification=True)
    stems = tuple(field for field in fields or () if field.endswith(":"))

    def selects(field: str) -> bool:
        return field in (fields or ()) or field.startswith(stems)

    names, metadata = parquet.schema_arrow.names, parquet.metadata
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        if fields is not None and not _may_have(group.column(1).statistics, fields):
            continue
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


def _may_have(statistics: Any, fields: Collection[str]) -> bool:
    if not statistics.has_min_max:  # A very long name is left out of them.
        return True
    lowest, highest = statistics.min, statistics.max
    return any(
        lowest <= field <= highest or (field.endswith(":") and lowest.startswith(field))
        for field in fields
    )
