"""msgpack from a sender that may be broken, read in bounded memory.

The library allocates each list from its stated length, and turns one byte into an object of up to
64, so anything large is measured before it is unpacked.
"""

from typing import Any, NamedTuple

import msgpack

from runfold.core.limits import MAX_SNAPSHOT_BYTES, MAX_SNAPSHOT_TEXT, MAX_SNAPSHOT_VALUES, MIB

# Within both of these, no input is worth measuring: it can't reach a limit, or take 100 MB.
SMALL_BYTES = 1_000_000
_SHORT_LIST = 1024

_LISTS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_MAPS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_TEXTS = frozenset([*range(0xA0, 0xC0), 0xD9, 0xDA, 0xDB])


class Size(NamedTuple):
    """Three measures of a msgpack document, or a limit on each."""

    total_bytes: int
    values: int  # A `bin` is one, however many samples it holds.
    text_bytes: int


SNAPSHOT_LIMITS = Size(MAX_SNAPSHOT_BYTES, MAX_SNAPSHOT_VALUES, MAX_SNAPSHOT_TEXT)

_PAST = ("more than {:g} MiB", "more than {:,} msgpack values", "more than {:g} MiB of text")
_UNITS = (MIB, 1, MIB)


def describe_limit(index: int, limits: Size = SNAPSHOT_LIMITS) -> str:
    return _PAST[index].format(limits[index] // _UNITS[index])


def measure(data: bytes, limits: Size = SNAPSHOT_LIMITS) -> Size:
    """Builds no object. It stops counting once `data` is past its limit of bytes or of values."""
    if len(data) > limits.total_bytes:
        return Size(len(data), 0, 0)
    reader = msgpack.Unpacker(max_buffer_size=len(data) + 1)
    reader.feed(data)
    values, seen, text_bytes = 1, 0, 0
    while seen < values <= limits.values:
        seen += 1
        start = reader.tell()
        marker = data[start] if start < len(data) else None
        if marker in _LISTS:
            values += reader.read_array_header()
        elif marker in _MAPS:
            values += 2 * reader.read_map_header()
        else:
            reader.skip()
            if marker in _TEXTS:
                text_bytes += reader.tell() - start
    return Size(len(data), values, text_bytes)


def is_cut_short(data: bytes) -> bool:
    """Whether `data` is the start of a value, and not all of one."""
    reader = msgpack.Unpacker(max_buffer_size=len(data) + 1)
    reader.feed(data)
    try:
        reader.skip()
    except (msgpack.OutOfData, ValueError) as error:
        return isinstance(error, msgpack.OutOfData)
    return False


def unpack(data: bytes, limits: Size = SNAPSHOT_LIMITS) -> Any:
    """Plain data, or ValueError. Extension types are refused, so no code runs to build a value."""
    if len(data) <= SMALL_BYTES:
        try:
            return msgpack.unpackb(
                data, max_array_len=_SHORT_LIST, max_map_len=_SHORT_LIST, max_ext_len=0
            )
        except ValueError:
            pass  # It has a long list, or a fault that is named below.
    try:
        size = measure(data, limits)
        past = [index for index, limit in enumerate(limits) if size[index] > limit]
        if not past:
            return msgpack.unpackb(data, max_ext_len=0)
    except msgpack.OutOfData:
        problem = "it is cut short"
    except msgpack.StackError:
        problem = "it is nested too deeply"
    except ValueError as error:
        problem = str(error) or "it has a byte that means nothing"
    else:
        raise ValueError(f"too large: it has {describe_limit(past[0], limits)}")
    raise ValueError(f"not readable as msgpack: {problem}")
