"""Where a history is: a folder, or an object store's URL. Nothing shown has a credential."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self
from urllib.parse import parse_qsl, unquote, urlencode

# pyarrow's names. None of them holds a secret, so a run can record them for its readers.
_OPTIONS = {
    "s3": ("endpoint_override", "scheme", "region", "tls_ca_file_path", "allow_bucket_creation"),
    "gs": ("endpoint_override", "scheme", "project_id", "retry_limit_seconds"),
}
_SCHEME = re.compile(r"([\w+]+)://(.*)", re.DOTALL)
_BUCKET = re.compile(
    r"(?:(?P<login>[^/?#@]*)@)?(?P<path>[\w.-]+(?:/[^?#@]*)?)(?:\?(?P<query>[^#@]*))?"
)


@dataclass(frozen=True)
class HistoryAddress:
    """The setting `history`, taken apart."""

    scheme: Literal["file", "s3", "gs"]
    path: str  # An absolute folder, or a bucket and a folder in it.
    options: tuple[tuple[str, str], ...] = ()
    login: str = field(default="", repr=False)  # As it stood in the URL, before the @.

    def __str__(self) -> str:
        return self.show(self.path)

    def show(self, path: str) -> str:
        """How a message names a path in this store."""
        return path if self.scheme == "file" else f"{self.scheme}://{path}"

    @property
    def url(self) -> str:
        """All that leads to it but the credentials. It parses back, and is safe to store."""
        if self.scheme == "file":
            return Path(self.path).as_uri()
        path = re.sub(r"[%?#@]", lambda found: f"%{ord(found[0]):02X}", self.path)
        return f"{self.scheme}://{path}?{urlencode(self.options)}".removesuffix("?")

    @classmethod
    def parse(cls, text: str) -> Self:
        url = _SCHEME.fullmatch(text.strip())
        if url is None:
            return cls("file", _absolute(text))
        scheme, rest = url[1].lower(), url[2]
        if scheme == "file":
            path = unquote(re.sub("^localhost(?=/)", "", rest))
            if not path.startswith(("/", "~")):
                raise ValueError("a file URL has three slashes, as in file:///data/history")
            return cls("file", _absolute(path))
        if scheme not in _OPTIONS:
            raise ValueError("a history is a folder, or a file://, s3:// or gs:// URL")
        if (parts := _BUCKET.fullmatch(rest)) is None:
            raise ValueError(
                f"write {scheme}://BUCKET/FOLDER, and percent-encode any / ? # @ in a secret key"
            )
        options = tuple(parse_qsl(parts["query"] or "", keep_blank_values=True))
        if any(name not in _OPTIONS[scheme] or "@" in value for name, value in options):
            raise ValueError(f"the URL's options can be {', '.join(_OPTIONS[scheme])}, with no @")
        path = "/".join(filter(None, unquote(parts["path"]).split("/")))
        return cls("s3" if scheme == "s3" else "gs", path, options, parts["login"] or "")


def is_history_url(url: str) -> bool:
    """Whether the setting `url` names a history, and not a server."""
    return url.strip().lower().startswith(("file://", "s3://", "gs://"))


def _absolute(folder: str) -> str:
    if not folder.strip():
        raise ValueError("it is empty")
    expanded = os.path.expanduser(folder)
    if expanded.startswith("~"):
        raise ValueError("it starts with ~ but names no user's home; write ~/")
    path = Path(expanded).absolute()
    # Runs record it, and a way through the working directory ends when that is deleted.
    return os.path.realpath(path) if ".." in path.parts else str(path)
