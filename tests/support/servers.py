"""Real servers on free loopback ports, each stopped by its process id."""

import shutil
import subprocess
import time
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from support.ports import free_port


def poll(condition, timeout_s=20.0, every_s=0.01):
    """The first true value of `condition()`."""
    give_up_at = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > give_up_at:
            raise AssertionError(f"still false after {timeout_s} s: {condition}")
        time.sleep(every_s)
    return value


def default_binary():
    return shutil.which("redis-server") or shutil.which("valkey-server")


class RedisServer:
    """Its port is fixed when it is made, so a test can use the URL before the server is up."""

    def __init__(self, folder, *options, binary=None):
        self.folder = Path(folder)
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.options = [str(option) for option in options]
        self.binary = binary or default_binary()
        self.process = None
        self.client = redis.Redis(
            "127.0.0.1", self.port, protocol=2, retry=Retry(NoBackoff(), 0), socket_timeout=10
        )

    def command(self):
        basics = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(self.folder)]
        return [self.binary, *basics, "--save", "", *self.options]

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / "server.log", "ab") as log:
            self.process = subprocess.Popen(self.command(), stdout=log, stderr=log)
        try:
            poll(self._answers)
        except BaseException:
            self.kill()
            raise
        return self

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "server.log").read_text()
        try:
            return self.client.ping()
        except (redis.AuthenticationError, redis.exceptions.NoPermissionError):
            return True
        except redis.RedisError:
            return False

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None
        self.client.close()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
