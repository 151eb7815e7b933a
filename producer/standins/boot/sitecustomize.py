"""With this folder on PYTHONPATH, each Python calls `runfold.stand_in()` as it starts."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec


def _boot() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    if find_spec("runfold"):
        import_module("runfold.producer.standins.imports").stand_in()
    else:
        print(f"runfold: {sys.executable} lacks runfold, so it has no stand-ins", file=sys.stderr)
    # This module has hidden any other of its name, which is owed its turn.
    own = sys.modules.pop(__name__)
    if find_spec(__name__):
        import_module(__name__)
    else:
        sys.modules[__name__] = own


if __name__ == "sitecustomize":
    _boot()
