"""The process that serves a stand-in for which nothing is set up: a local server, an aggregator.

Each line of stdin is a JSON value: the settings, then each run's name, then null. If the script
dies, stdin ends instead. Either way its runs are drained. stdout has answers and errors.
"""

import json
import signal
import sys
from contextlib import ExitStack, suppress

import psutil

from runfold.aggregator.local.server import local_server
from runfold.aggregator.service.daemon import Aggregator
from runfold.config.settings import Settings, load_settings
from runfold.producer.delivery.deaths import report_deaths
from runfold.producer.standins.destination import ANSWER

_REAPED_WITHIN_S = 10.0


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        settings = load_settings(**json.loads(sys.stdin.readline()))
        with local_server(settings.data_dir) as local:
            settings = local.put_in(settings)
            assert settings.history
            _say(
                url=local.url,
                history=settings.history.get_secret_value(),
                in_memory=local.in_memory,
            )
            _serve(settings)
    except Exception as error:
        _say(error=str(error))


def _serve(settings: Settings) -> None:
    aggregator, script = None, psutil.Process().parent()
    with ExitStack() as stack:
        while (line := sys.stdin.readline()) and (run := json.loads(line)):
            if aggregator is None:
                aggregator = Aggregator(settings, only_run=run)
                stack.callback(aggregator.drain)
                stack.enter_context(aggregator)
            else:
                aggregator.also_serve(run)
            stack.callback(report_deaths, settings, run)
            aggregator.announce()
            _say(serving=run)
        if script and not line:
            # It passes for live until its launcher has reaped it, and history would keep it so.
            psutil.wait_procs([script], _REAPED_WITHIN_S)


def _say(**fields: object) -> None:
    with suppress(OSError):  # The script is gone.
        print(f"\n{ANSWER}{json.dumps(fields)}", flush=True)


if __name__ == "__main__":
    main()
