"""Restarts: from what each process's snapshots have shown, to the run's tree of attempts. Pure.

`decide` works out the whole tree anew from all the evidence, so the verdict does not depend on the
order in which that came, and later evidence revises it. docs/time.md states the rules.
"""

from runfold.aggregator.run.attempts.forks import Verdict, choose_configs, decide

__all__ = ["Verdict", "choose_configs", "decide"]
