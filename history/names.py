"""The names of the files and tables in a run's folder. Pure."""

import re

RUN_FILE = "run.json"

# A table is a folder of Parquet files, and goes by that folder's path within the run's.
RESULTS = "results"
WORKERS = "workers"
RECORDS = "private/records"

LOG = "private/log"  # Writers' claims, and manifests.
STAGED = "private/staged"  # Files that are not in their place yet.

# A file's name starts with its writer's, and of two writers the later has the higher name.
WRITER_CHARS = 20
OWN_FILE = re.compile(r"[0-9a-f]{20}(-\d+)?\.\w+")


def of_attempt(attempt: int, table: str) -> str:
    """The table of what an earlier attempt had of its own."""
    return f"attempts/{attempt}/{table}"
