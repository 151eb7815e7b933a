"""A stand-in's run, from what the script asks for to a Producer, and the script told of it."""

import os
import shlex
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from runfold.config.settings import Settings, load_settings
from runfold.core.stored.run_record import checked_group, checked_notes, checked_tags
from runfold.producer.plan import Plan
from runfold.producer.producer import Producer
from runfold.producer.standins import destination
from runfold.producer.standins.claims import FolderClaims, Place
from runfold.producer.standins.imports import MADE_UP_RUN
from runfold.producer.standins.naming import Wish, claim_name
from runfold.producer.standins.values import refuse
from runfold.producer.worker import Worker

_LABELS: dict[str, Callable[[Any], object]] = {
    "group": checked_group,
    "tags": checked_tags,
    "notes": checked_notes,
}


class _SparseProducer(Producer):
    """One that owes no iteration, with settings that no argument can give."""

    def __init__(self, settings: Settings, run: str, **arguments: Any) -> None:
        self._settings = settings
        super().__init__(run, **arguments)

    def _open(self, plan: Plan) -> Worker:
        identity = replace(plan.identity, sparse=True)
        return super()._open(replace(plan, settings=self._settings, identity=identity))


class Setup:
    """The settings in force, and this process's rank. It raises for a setting that is invalid."""

    def __init__(self) -> None:
        self.settings = load_settings()
        self.place = Place.here(self.settings)
        self.folder = FolderClaims(self.settings, self.place)

    @property
    def chosen_name(self) -> str | None:
        """The setting `run`, unless `runfold run` has made that up."""
        run = self.settings.run
        return None if run == os.environ.get(MADE_UP_RUN) else run


class OpenedRun:
    """A run whose name is settled. It makes a Producer for it, again after each close."""

    def __init__(self, setup: Setup, wish: Wish, labels: Mapping[str, Any] | None = None) -> None:
        self.setup = setup
        self.settings = destination.with_server(setup.settings)
        self.claim, self._is_agreed = claim_name(self.settings, setup.place, wish)
        self.name = self.claim.name
        self.is_local = self.settings.url != setup.settings.url  # A companion serves it.
        self._labels = {}
        for name, given in (labels or {}).items():
            try:
                self._labels[name] = _LABELS[name](given) if given else None
            except (TypeError, ValueError) as error:
                refuse(name, "label", error)
        destination.have_served(setup.settings, self.name)
        if self.claim.is_first:
            self._tell(wish)

    def first_kept(self, kept: int | None) -> int | None:
        """What the first Producer resumes from, given what the script says."""
        if kept is None and not self._is_agreed and not self.claim.is_resumed:
            return -1  # Should the server have such a run, this is a new attempt and no blend.
        return kept

    def producer(self, resume_from: int | None, config: Mapping[str, Any] | None) -> Producer:
        place = self.setup.place
        return _SparseProducer(
            self.settings,
            self.name,
            worker=place.rank,
            world_size=place.world_size,
            resume_from=resume_from,
            config=config,
            **self._labels,
        )

    def _tell(self, wish: Wish) -> None:
        if self.claim.is_resumed:
            news = f"resuming run {self.name}"
        elif self.name != wish.name:
            news = f"the name {wish.name} is taken, so this is run {self.name}"
        else:
            news = f"logging to run {self.name}"
        show = f"runfold show {'-- ' * self.name.startswith('-')}{shlex.quote(self.name)}"
        look = f"`{show}` or `runfold dashboard`{', after `runfold sync`' * self.settings.offline}"
        with suppress(OSError, ValueError, AttributeError):  # stderr may be closed, or None.
            sys.stderr.write(f"runfold: {news}; see it with {look}\n")
