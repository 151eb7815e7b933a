"""`runfold alert`."""

import logging
import time
from contextlib import closing
from dataclasses import asdict
from typing import Annotated

import typer

from runfold.cli.connection import changing, server_name
from runfold.cli.display.format import WARNING, log_to_stderr, print_json, tell
from runfold.cli.errors import CommandError
from runfold.cli.options import ConfigOption, JsonOption, UrlOption
from runfold.cli.signals import Stop, stoppable
from runfold.config.settings import Settings, load_settings
from runfold.reader.alerts.alarm import Alert, rule_name
from runfold.reader.alerts.monitor import Monitor
from runfold.reader.alerts.webhook import Webhook, post
from runfold.reader.patterns import Patterns
from runfold.reader.sources.opening import open_source
from runfold.reader.wording import counted, did_you_mean, printable, some_of

_CHECK_EVERY_S = 1.0
_LAST_DELIVERY_S = 5.0


def alert(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN]...", help="Only these runs; * and ? are wildcards."),
    ] = None,
    test: Annotated[
        bool, typer.Option("--test", help="Post one message to the webhook, and exit.")
    ] = False,
    as_json: JsonOption = False,
    url: UrlOption = None,
    config: ConfigOption = None,
) -> None:
    """Watch runs, and report when a rule in runfold.toml starts firing and when it clears."""
    log_to_stderr(logging.WARNING, "%(message)s")
    if test:
        if runs or as_json:
            tell("--test posts one fixed message, so RUN and --json are ignored", WARNING)
        _test_webhook(load_settings(config, url=url))
        return
    with changing(url, config) as settings, stoppable() as stop:
        webhook = Webhook(settings.alert_webhook) if settings.alert_webhook else None
        try:
            _watch(settings, runs or [], webhook, as_json, stop)
        finally:
            left = webhook.close(_LAST_DELIVERY_S) if webhook else 0
    if left:
        raise CommandError(f"{counted(left, 'message')} did not reach the webhook")


def _watch(
    settings: Settings, runs: list[str], webhook: Webhook | None, as_json: bool, stop: Stop
) -> None:
    with closing(open_source(settings)) as source:
        names, monitor = source.run_names(), Monitor(source, settings.alerts, Patterns(runs))
        alerts = monitor.check()
        rules = some_of([rule_name(rule) for rule in monitor.rules], most=20)
        target = "posting to the webhook" if webhook else "no alert_webhook is set"
        which = some_of(runs) or "all runs"
        tell(f"watching {which} on {server_name(settings)} for {rules}; {target}")
        for pattern in runs:  # A mistyped name would otherwise pass for a run with no trouble.
            if not any(map(Patterns([pattern]).matches, names)):
                hint = did_you_mean(pattern, names) or "`runfold runs` lists them"
                tell(f"no run matches {pattern!r} yet; {hint}", WARNING)
        while True:
            for each in alerts:
                if webhook:
                    webhook.send(f"runfold: {each}")
                _print(each, as_json)
            if stop.wait(_CHECK_EVERY_S):
                return
            alerts = monitor.check()


def _print(alert: Alert, as_json: bool) -> None:
    if as_json:
        print_json({"time": round(time.time(), 3), **asdict(alert)})
    else:
        print(time.strftime("%Y-%m-%d %H:%M:%S"), printable(str(alert)), flush=True)


def _test_webhook(settings: Settings) -> None:
    if settings.alert_webhook is None:
        raise CommandError("there is no webhook\nset RUNFOLD_ALERT_WEBHOOK, or alert_webhook")
    if failure := post(settings.alert_webhook, "runfold: this is a test; alerts will arrive here"):
        raise CommandError(f"the webhook {failure.why}")
    tell("the webhook took the message")
