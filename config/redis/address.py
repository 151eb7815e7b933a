"""A server's URL, taken apart. Neither its `repr` nor its errors show a password."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, Self
from urllib.parse import parse_qsl, unquote, urlencode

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
_AMBIGUOUS = "the URL is ambiguous; percent-encode any / ? # @ in the password, or @ in the path"
_STRAY_OPTION = "the URL has = & or ; before its query; options go after a ?, joined by &"

_URL = re.compile(
    r"(?P<scheme>[\w+]+)://(?P<authority>[^/?]*)(?P<path>[^?]*)(?:\?(?P<query>.*))?", re.DOTALL
)
_NODE = re.compile(
    r"(?:\[(?P<ipv6>[\da-f:.]+(?:%\w+)?)\]|(?P<name>[\w.-]*))(?::(?P<port>.*))?", re.I
)


@dataclass(frozen=True)
class Address:
    """Where a server is, and how to log in to it."""

    shown: str  # The URL without its credentials and query.
    topology: Topology
    hosts: tuple[tuple[str, int], ...]  # Empty for a Unix socket.
    service: str  # The name that Sentinel knows the primary by.
    options: dict[str, Any] = field(repr=False)  # Arguments for redis-py.

    def __str__(self) -> str:
        return self.shown

    @classmethod
    def parse(cls, url: str) -> Self:
        # By hand, because what urlsplit makes of brackets and of several hosts varies by release.
        parts = _URL.fullmatch(url.strip())
        scheme = parts["scheme"].lower() if parts else ""
        if not parts or scheme not in _SCHEMES:
            known = ", ".join(f"{each}://" for each in _SCHEMES)
            raise ValueError(
                f"the URL must start with {known} or, to read a history, file://, s3:// or gs://"
            )
        if "#" in url or "@" in parts["path"]:
            raise ValueError(_AMBIGUOUS)
        if re.search("[\ud800-\udfff]", url):
            raise ValueError("the URL has a byte that is not UTF-8")
        # Whatever is shown must not be the place where a mistyped password has ended up.
        if re.search("[=&;]", parts["path"]):
            raise ValueError(_STRAY_OPTION)
        topology = _SCHEMES[scheme]
        options = _query_options(parts["query"] or "")
        credentials, _, hosts = parts["authority"].rpartition("@")
        for name, text in zip(("username", "password"), credentials.split(":", 1), strict=False):
            if text:
                options[name] = unquote(text)
        shown = f"{scheme}://{hosts}{parts['path']}"
        if scheme == "unix":
            if hosts or not parts["path"]:
                raise ValueError("a socket's URL is unix:///path/to/redis.sock, with three slashes")
            socket_path = unquote(parts["path"])
            return cls(shown, topology, (), "", {**options, "unix_socket_path": socket_path})

        path = [unquote(part) for part in parts["path"].split("/") if part]
        if topology == "sentinel" and not path:
            raise ValueError("a Sentinel URL needs a service: redis+sentinel://host:port/service")
        service = path.pop(0) if topology == "sentinel" else ""
        if path:
            options["db"] = _database("/".join(path))
        if topology == "cluster" and options.pop("db", 0):
            raise ValueError("a Cluster has only database 0")
        if scheme.startswith("rediss"):
            options["ssl"] = True
        elif any(name.startswith("ssl_") for name in options):
            raise ValueError("the URL has ssl_ options, so it must start with rediss")
        default_port = 26379 if topology == "sentinel" else 6379
        nodes = tuple(_host_and_port(host, default_port) for host in hosts.split(","))
        if topology == "single" and len(nodes) > 1:
            raise ValueError("several hosts need redis+sentinel:// or redis+cluster://")
        return cls(shown, topology, nodes, service, options)


def without_passwords(url: str) -> str:
    """The URL itself if it has none. A user's name goes with the password."""
    if not any(name.endswith("password") for name in Address.parse(url).options):
        return url
    base, _, query = url.strip().partition("?")
    pairs = [each for each in parse_qsl(query) if not each[0].endswith(("password", "username"))]
    return re.sub("//[^/]*@", "//", base, count=1) + (f"?{urlencode(pairs)}" if pairs else "")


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
            raise ValueError(_AMBIGUOUS)
        elif name not in _OVERRULED_OPTIONS:
            known = ", ".join((*_TEXT_OPTIONS, "ssl_check_hostname", "db"))
            raise ValueError(f"the URL's query has an unknown option; it may have {known}")
    return options


def _database(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("the database in the URL is not a number")
    return int(text)


def _host_and_port(text: str, default_port: int) -> tuple[str, int]:
    node = _NODE.fullmatch(text.strip())
    if not node:
        raise ValueError(_STRAY_OPTION if "=" in text else "a host in the URL is not a host name")
    host, port = node["ipv6"] or node["name"], node["port"] or str(default_port)
    if not host:
        raise ValueError("the URL names no host")
    try:
        host.encode("idna")  # As the socket will.
    except UnicodeError:
        raise ValueError("a host in the URL has a part that is empty or too long") from None
    if not re.fullmatch("[0-9]{1,5}", port) or int(port) > 65535:
        raise ValueError("a port in the URL is not a number from 0 to 65535")
    return host, int(port)
