"""Prints a run's results so far, then each new or revised one, until it is stopped.

python examples/subscriber.py RUN
"""

import sys

from runfold import Reader

for result in Reader(sys.argv[1]).follow():
    print(result.iteration, result.status, dict(result), flush=True)
