"""`runfold aggregate` and `runfold up`: the commands that serve until they are stopped."""

import gc
import logging
import time
from contextlib import ExitStack
from typing import Annotated, NoReturn

import typer

from runfold.aggregator.local.server import IN_MEMORY, LocalServer, local_server
from runfold.aggregator.service.daemon import Aggregator
from runfold.aggregator.service.monitoring import serve_monitoring
from runfold.aggregator.service.tuning import tune_process
from runfold.cli.connection import connected
from runfold.cli.display.format import WARNING, log_to_stderr, print_json, tell
from runfold.cli.errors import CommandError, explaining_faults, needless_flag
from runfold.cli.options import ConfigOption, JsonOption, UrlOption
from runfold.cli.signals import stopping_on_signals
from runfold.config.extras import MissingExtraError
from runfold.config.redis.address import Address
from runfold.config.settings import DEFAULT_URL, Settings, load_settings
from runfold.reader.dashboard import DEFAULT_PORT, ListenError, serve

_LOOPBACK = "127.0.0.1"
_COLLECT_EVERY_S = 60.0
_REDIS_PORT = Address.parse(DEFAULT_URL).hosts[0][1]

log = logging.getLogger("runfold")

_DeadlineOption = Annotated[
    float | None,
    typer.Option(
        "--deadline",
        metavar="SECONDS",
        help="How long an iteration waits for missing workers. Default: the setting deadline_s.",
    ),
]


def aggregate(
    deadline_s: _DeadlineOption = None,
    drain: Annotated[
        bool, typer.Option("--drain", help="Publish all that waits, deadlines aside, and exit.")
    ] = False,
    metrics_port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, metavar="PORT", help="Serve /metrics, /healthz and /readyz here."
        ),
    ] = None,
    metrics_host: Annotated[
        str | None,
        typer.Option(metavar="HOST", help=f"The address for --metrics-port. Default: {_LOOPBACK}."),
    ] = None,
    url: UrlOption = None,
    config: ConfigOption = None,
) -> None:
    """Merge the snapshots of all runs into results.

    Start several for standby and scale. SIGTERM or Ctrl-C hands its runs to the others.
    """
    if drain and metrics_port is not None:
        raise CommandError("--drain exits at once, so it takes no --metrics-port", status=2)
    if metrics_host is not None and metrics_port is None:
        raise needless_flag("--metrics-host", without="--metrics-port")
    log_to_stderr(logging.INFO)
    if drain:
        if deadline_s is not None:
            tell("--deadline is ignored, since --drain waits for nobody", WARNING)
        with connected(url, config, deadline_s=deadline_s) as settings:
            _drain(Aggregator(settings))
        return
    # Not `connected`: it must outwait a server that is down, and with no URL it belongs where
    # workers with no URL write. A local server has the aggregator of `run` or `up`.
    aggregator = Aggregator(load_settings(config, url=url, deadline_s=deadline_s))
    with stopping_on_signals(), ExitStack() as stack:
        if metrics_port is not None:
            host = _LOOPBACK if metrics_host is None else metrics_host
            stack.enter_context(serve_monitoring(aggregator, host, metrics_port))
        _keep_going(stack.enter_context(aggregator))


def up(
    port: Annotated[
        int, typer.Option("--port", min=0, max=65535, metavar="PORT", help="The dashboard's port.")
    ] = DEFAULT_PORT,
    redis_port: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=65535,
            metavar="PORT",
            help=f"The local server's port. Default: {_REDIS_PORT} if it is free.",
        ),
    ] = None,
    deadline_s: _DeadlineOption = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a local server, an aggregator and the dashboard.

    It serves until stopped. With a URL, that server is used instead of a local one.
    """
    log_to_stderr(logging.INFO)
    settings = load_settings(config, url=url, deadline_s=deadline_s)
    if settings.url and redis_port is not None:
        raise CommandError(
            f"--redis-port is for a local server, but the URL is set to {settings.address}\n"
            "leave out --redis-port, or unset the URL"
        )
    with stopping_on_signals(), ExitStack() as stack:
        if settings.url is None:
            ports = (_REDIS_PORT, 0) if redis_port is None else (redis_port,)
            local = stack.enter_context(local_server(settings.data_dir, ports))
            settings = local.put_in(settings)
            _introduce(local, settings, redis_port)
            stack.enter_context(explaining_faults(settings, but=OSError))
            # No standby will come to publish what is still open.
            stack.callback(Aggregator(settings).drain)
        aggregator = stack.enter_context(Aggregator(settings))
        page = None
        try:
            page = stack.enter_context(serve(settings, port=port))
            log.info("the dashboard is at %s", page)
        except MissingExtraError as error:
            log.warning("there is no dashboard, because %s", error)
        except ListenError as error:
            raise CommandError(f"{error}\nchoose another with --port") from None
        if as_json:
            print_json({"server": str(settings.address), "dashboard": page})
        _keep_going(aggregator)


def _introduce(local: LocalServer, settings: Settings, wanted_port: int | None) -> None:
    if local.in_memory:
        log.warning("%s", IN_MEMORY)
    else:
        log.info("the local server keeps its data in %s", settings.data_dir)
    if wanted_port not in (None, 0, local.port):
        log.warning("another command has started the local server already, on port %d", local.port)
    if local.url == DEFAULT_URL:
        log.info("workers on this machine reach %s with no URL", local.url)
    else:
        log.info("workers need: export RUNFOLD_URL=%s", local.url)


def _drain(aggregator: Aggregator) -> None:
    try:
        drained = aggregator.drain()
    except ValueError as error:  # A run stored by a later version.
        raise CommandError(", ".join([str(error), *getattr(error, "__notes__", ())])) from None
    for run in drained:
        log.info("run %r: drained", run)
    if not drained:
        log.info("nothing was waiting")


def _keep_going(aggregator: Aggregator) -> NoReturn:
    tune_process()
    collect_at = time.monotonic() + _COLLECT_EVERY_S
    while aggregator.is_running():
        time.sleep(0.5)
        if time.monotonic() >= collect_at:  # A run that was let go of has cycles.
            gc.collect()
            collect_at = time.monotonic() + _COLLECT_EVERY_S
    raise CommandError("the aggregator has failed; the log above says why")
