"""`runfold dashboard`."""

import logging
import secrets
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from runfold.aggregator.local.server import is_running
from runfold.cli.connection import is_local_history, reading, server_name
from runfold.cli.display.format import log_to_stderr
from runfold.cli.errors import CommandError
from runfold.cli.options import ConfigOption, JsonOption, UrlOption
from runfold.cli.signals import stopping_on_signals
from runfold.config.settings import Settings
from runfold.core.stored.text import strict_json
from runfold.reader.dashboard import DEFAULT_PORT, ListenError, serve
from runfold.reader.dashboard.access import check_access, is_loopback

_LOOK_EVERY_S = 1.0

_Port = Annotated[int, typer.Option(min=0, max=65535, metavar="P", help="0 takes a free port.")]
_Host = Annotated[
    str, typer.Option(metavar="ADDRESS", help="Where to listen. Beyond loopback, a token is made.")
]
_TokenFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Require the token that this file holds.")
]


def dashboard(
    port: _Port = DEFAULT_PORT,
    host: _Host = "127.0.0.1",
    token_file: _TokenFile = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Serve live charts of all runs, until stopped."""
    log_to_stderr(logging.WARNING)
    token = token_for(host, token_file)
    with stopping_on_signals(), ExitStack() as stack:
        settings = stack.enter_context(reading(url, config, may_be_down=True))
        page = _serve(stack, settings, host, port, token)
        # A lasting token does not belong in a service's log.
        shown = page.partition("?")[0] if token_file else page
        line = f"Dashboard of {server_name(settings)} at {shown}  (Ctrl-C stops it)"
        print(strict_json({"url": shown}) if as_json else line, flush=True)
        while True:
            time.sleep(_LOOK_EVERY_S)
            is_fallback = settings.url is None or is_local_history(settings)
            if is_fallback and is_running(settings.data_dir):
                stack.close()  # Files trail a live run. Open pages connect again by themselves.
                settings = stack.enter_context(reading(url, config, may_be_down=True))
                _serve(stack, settings, host, urlsplit(page).port or port, token)


def _serve(stack: ExitStack, settings: Settings, host: str, port: int, token: str | None) -> str:
    try:
        return stack.enter_context(serve(settings, host=host, port=port, token=token))
    except ListenError as error:
        raise CommandError(f"{error}\nchoose another with --port or --host") from None


def token_for(host: str, file: Path | None) -> str | None:
    """Never from a flag, which every user of the machine could read in `ps`."""
    if file is None:
        return None if is_loopback(host) else secrets.token_urlsafe(24)
    try:
        token = file.expanduser().read_text(encoding="utf-8-sig", errors="replace").strip()
        check_access(host, token)
    except OSError as error:
        raise CommandError(f"can't read {file}: {error.strerror}") from None
    except ValueError as error:
        raise CommandError(f"{file} holds no usable token: {error}") from None
    return token
