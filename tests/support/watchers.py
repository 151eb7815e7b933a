"""For tests of the commands that watch a run: results to give them, and ways to hear from them."""

import json
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from runfold.core.result import Result
from runfold.reader.sources.health import RunHealth, WorkerHealth
from support.servers import poll

SECRET = "T000/B000/hunter2"


def result(iteration, fields, **about):
    usual = {"status": "complete", "workers": 2, "expected": 2, "missing": [], "revision": 0}
    about = usual | {"attempt": 0, "time": 1000.0} | about
    return Result(iteration=iteration, _fields=fields, **about)


def worker(name, state="live", silent_s=0.0, guest=False):
    return WorkerHealth(name, guest, state, silent_s, iteration=0, refused=0, reason="")


def health(*workers, **changes):
    counts = dict.fromkeys(("backlog", "held_bytes", "refused", "lost", "duplicates", "attempt"), 0)
    usual = {"run": "run", "now": 1000.0, "resumed_from": [None], "iteration": 0, "iterations": 1}
    usual |= {"world_size": None, "aggregator": "a", "workers": list(workers or [worker("0")])}
    return RunHealth(**counts | usual | changes)


def log_items(producer, rows, start=0):
    """An iteration for each mapping, whose values may be of any type."""
    for iteration, items in enumerate(rows, start):
        for key, value in items.items():
            producer.log_value(key, value, reduce="item")
        producer.flush(iteration)


class Running:
    """A real `runfold` process, whose output goes to files."""

    def __init__(self, folder, *arguments):
        self._out, self._err = folder / "stdout.txt", folder / "stderr.txt"
        with open(self._out, "w") as out, open(self._err, "w") as err:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "runfold.cli", *arguments],
                stdout=out,
                stderr=err,
                # Tests that were started in the background have inherited an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def until(self, condition):
        poll(lambda: condition() or self.process.poll() is not None, timeout_s=90)
        assert condition(), self.err

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(90)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


class WebhookServer(ThreadingHTTPServer):
    """Answers with each of `statuses` in turn, and then with 200."""

    def __init__(self, *statuses):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/{SECRET}"
        self.statuses = list(statuses)
        self.requests = []
        self.texts = []  # Those that were taken.
        self.answering = threading.Event()
        self.answering.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append((self.path, self.headers["Content-Type"], body))
        server.answering.wait()
        status = server.statuses.pop(0) if server.statuses else 200
        if status == 200:
            server.texts.append(body["text"])
        self._answer(status)

    def do_GET(self):
        self._answer(200)

    def _answer(self, status):
        self.send_response(status)
        self.send_header("Location", "/moved")
        if status == 429:
            self.send_header("Retry-After", "7")
        self.end_headers()

    def log_message(self, *_):
        pass
