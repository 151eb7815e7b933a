"""The entry point of the `runfold` command."""

import io
import os
import signal
import sys


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A key may be in any script.
    exit_status = execute(sys.argv[1:])
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Nobody is reading. Python would try again, and then exit with 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(exit_status)


def execute(arguments: list[str]) -> int:
    """Runs one command line, and returns its exit status."""
    try:
        # Imported here, so that Ctrl-C is quiet while the libraries load, too.
        from runfold.cli.app import dispatch

        return dispatch(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
