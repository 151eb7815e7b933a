"""Runs that an earlier release stored, each with what that release read in it."""

import json
from contextlib import suppress
from unittest import mock

from fixtures.readings import read_all

from runfold.aggregator.store.run_store import Store
from support.stored import restore


class OldRun:
    """A file that a script of fixtures/ wrote, in a simulation that goes on from its time."""

    def __init__(self, path, simulate):
        self.stored = stored = json.loads(path.read_text())
        self.sim = sim = simulate(**stored["settings"])
        restore(sim.client, sim.keys.prefix, _renamed(stored["keys"], stored["run"], sim.keys.run))
        sim.skip(stored["now"] - sim.now)

    def read(self):
        return read_all(self.sim.reader)

    def layout(self):
        return int(self.sim.client.hget(self.sim.keys.meta, "layout"))

    def migrate(self, commits=None):
        """Has an aggregator take the run, and die after migrating it or so many commits."""
        apply, done = Store.apply, []

        def apply_or_die(*arguments):
            if len(done) == commits or self.layout() > 1:
                raise _DeathError
            done.append(apply(*arguments))

        with mock.patch.object(Store, "apply", apply_or_die), suppress(_DeathError):
            self.sim.take_over()


class _DeathError(Exception):
    pass


def _renamed(keys, old, new):
    return {name.replace(old, new): key for name, key in keys.items()}
