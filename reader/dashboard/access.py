"""Who may see the dashboard: this machine, or else whoever has the token."""

import ipaddress
import re

_TOKEN = re.compile(r"[\w.~+/=-]{16,512}", re.ASCII)
_HOST_HEADER = re.compile(r"(?:\[([^\]]+)\]|([^:\[\]]+))(?::\d+)?")


def is_loopback(host: str) -> bool:
    """By its spelling alone: what any other name resolves to is up to whoever runs its DNS."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def names_loopback(host_header: str) -> bool:
    """Any port will do, so that an SSH tunnel works."""
    parts = _HOST_HEADER.fullmatch(host_header)
    return parts is not None and is_loopback(parts[1] or parts[2])


def check_access(host: str, token: str | None) -> None:
    if token is None and not is_loopback(host):
        raise ValueError(f"other machines can reach {host!r}, so the dashboard needs a token")
    if token is not None and not _TOKEN.fullmatch(token):
        raise ValueError("a token is 16 to 512 letters, digits or characters of _.~+/=-")
