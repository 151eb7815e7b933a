"""runfold with no training framework installed."""

import json
import subprocess
import sys

SCRIPT = """
import inspect, json, sys

FRAMEWORKS = "accelerate gymnasium keras lightning ray stable_baselines3 tianshou torch "
FRAMEWORKS += "transformers"

class Uninstalled:
    def find_spec(self, name, *_):
        if name in FRAMEWORKS.split():
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, Uninstalled())
import runfold
from runfold import *
inspect.getmembers(runfold)
errors = {}
for name in runfold._INTEGRATIONS:
    try:
        exec(f"from runfold import {name}")
    except ImportError as error:
        errors[name] = str(error).partition("pip install ")[2]
print(json.dumps(errors))
"""


def test_the_package_works_and_each_integration_says_what_to_install():
    output = subprocess.run([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, check=True)
    assert json.loads(output.stdout) == {
        "AccelerateTracker": "accelerate",
        "KerasCallback": "keras",
        "LightningCallback": "lightning",
        "LightningLogger": "lightning",
        "RLlibCallback": "'ray[rllib]'",
        "SB3Callback": "stable-baselines3",
        "TianshouLogger": "tianshou",
        "TransformersCallback": "'transformers[torch]'",
        "log_episodes": "gymnasium",
    }
