"""A server's URL, taken apart. Neither its `repr` nor its errors show a password."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self
from urllib.parse import parse_qsl, unquote, urlsplit

Topology = Literal["single", "sentinel", "cluster"]

_SCHEMES: dict[str, Topology] = {
    "redis": "single",
    "rediss": "single",
    "unix": "single",
    "redis+sentinel": "sentinel",
    "rediss+sentinel": "sentinel",
    "redis+cluster": "cluster",
    "rediss+cluster": "cluster",
}
_TEXT_OPTIONS = (
    "username",
    "password",
    "sentinel_username",
    "sentinel_password",
    "client_name",
    "ssl_ca_certs",
    "ssl_ca_path",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_password",
    "ssl_cert_reqs",
)
# A URL shared with another program may carry these. Exactly-once delivery depends on runfold's own.
_OVERRULED_OPTIONS = (
    "decode_responses",
    "health_check_interval",
    "legacy_responses",
    "max_connections",
    "protocol",
    "retry_on_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
    "socket_timeout",
)
_ENCODE_HINT = "percent-encode any / ? # [ ] in the password"


@dataclass(frozen=True)
class Address:
    shown: str  # The URL without its credentials and query.
    topology: Topology
    hosts: tuple[tuple[str, int], ...]  # Empty for a Unix socket.
    service: str  # The name that Sentinel knows the primary by.
    options: dict[str, Any] = field(repr=False)  # Arguments for redis-py.

    def __str__(self) -> str:
        return self.shown

    @classmethod
    def parse(cls, url: str) -> Self:
        try:
            parts = urlsplit(url.strip())
        except ValueError:
            raise ValueError(f"the URL can't be parsed; {_ENCODE_HINT}") from None
        if parts.scheme not in _SCHEMES:
            raise ValueError("the URL must start with " + ", ".join(f"{s}://" for s in _SCHEMES))
        if parts.fragment or (parts.netloc and "@" in parts.path):
            raise ValueError(f"the URL is ambiguous; {_ENCODE_HINT}")
        topology = _SCHEMES[parts.scheme]
        options = _query_options(parts.query)
        credentials, _, hosts = parts.netloc.rpartition("@")
        for name, text in zip(("username", "password"), credentials.split(":", 1), strict=False):
            if text:
                options[name] = unquote(text)
        shown = f"{parts.scheme}://{hosts}{parts.path}"
        if parts.scheme == "unix":
            if hosts or not parts.path:
                raise ValueError("a socket's URL is unix:///path/to/redis.sock, with three slashes")
            return cls(
                shown, topology, (), "", {**options, "unix_socket_path": unquote(parts.path)}
            )

        path = [unquote(part) for part in parts.path.split("/") if part]
        if topology == "sentinel" and not path:
            raise ValueError("a Sentinel URL needs a service: redis+sentinel://host:port/service")
        service = path.pop(0) if topology == "sentinel" else ""
        if path:
            options["db"] = _database("/".join(path))
        if topology == "cluster" and options.pop("db", 0):
            raise ValueError("a Cluster has only database 0")
        if parts.scheme.startswith("rediss"):
            options["ssl"] = True
        elif any(name.startswith("ssl_") for name in options):
            raise ValueError("the URL has ssl_ options, so it must start with rediss")
        default_port = 26379 if topology == "sentinel" else 6379
        nodes = tuple(_host_and_port(host, default_port) for host in hosts.split(","))
        if topology == "single" and len(nodes) > 1:
            raise ValueError("several hosts need redis+sentinel:// or redis+cluster://")
        return cls(shown, topology, nodes, service, options)


def _query_options(query: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, text in parse_qsl(query, keep_blank_values=True):
        if name in _TEXT_OPTIONS:
            options[name] = text
        elif name == "db":
            options[name] = _database(text)
        elif name == "ssl_check_hostname":
            options[name] = text.lower() not in ("0", "false", "no")
        elif "@" in name + text:
            raise ValueError(f"the URL is ambiguous; {_ENCODE_HINT}")
        elif name not in _OVERRULED_OPTIONS:
            known = ", ".join((*_TEXT_OPTIONS, "ssl_check_hostname", "db"))
            raise ValueError(f"the URL's query has an unknown option; it may have {known}")
    return options


def _database(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("the database in the URL is not a number")
    return int(text)


def _host_and_port(text: str, default_port: int) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text.strip()}")
        host, port = parts.hostname, parts.port
    except ValueError:
        raise ValueError("a port in the URL is not a number from 0 to 65535") from None
    if not host:
        raise ValueError("the URL names no host")
    return host, default_port if port is None else port
