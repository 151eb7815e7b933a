"""The list of an unsealed iteration's stream entries: words that each end in a space.

A word is an entry's id. For a guest's snapshot, `@` and its host follow, in hexadecimal: the
process whose start the guest's values belong to.
"""

from collections.abc import Mapping

Hosts = dict[bytes, str | None]  # Entry id → a guest's host, or None. In the order of filing.


def pack_held(hosts: Mapping[bytes, str | None]) -> bytes:
    if hosts and not any(hosts.values()):
        return b" ".join(hosts) + b" "
    return b"".join(
        b"%b@%b " % (entry_id, host.encode().hex().encode()) if host else entry_id + b" "
        for entry_id, host in hosts.items()
    )


def unpack_held(data: bytes | None) -> Hosts:
    words = (word.partition(b"@") for word in (data or b"").split())
    return {entry_id: bytes.fromhex(host.decode()).decode() or None for entry_id, _, host in words}


def held_ids(data: bytes | None) -> list[bytes]:
    return data.split() if data and b"@" not in data else list(unpack_held(data))


def arrival(entry_id: bytes) -> float:
    """When the server took an entry."""
    return int(entry_id.partition(b"-")[0]) / 1000
