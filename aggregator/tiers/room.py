"""Iterations leaving Redis: the old ones to make room, or all when history takes its place."""

import math
import time
from collections.abc import Collection

from runfold.aggregator import changes as change
from runfold.aggregator.changes import Change
from runfold.aggregator.publish.results import notice
from runfold.aggregator.store.commit import Commit
from runfold.aggregator.store.run_store import Store
from runfold.aggregator.store.tiers import FEWEST_KEPT, TierStore
from runfold.aggregator.tiers.ledger import Ledger
from runfold.aggregator.tiers.standing import restored, saved_state
from runfold.config.settings import Settings
from runfold.core.stored.keys import BOARDS
from runfold.core.stored.tree import Tree
from runfold.history.manifest import Manifest

_LOOK_EVERY_S = 1.0
_LEAVING_FIELDS = 100_000  # In one commit, during which Redis frees them and does nothing else.
_HIDDEN_KEPT = 2_000  # So that a job that has gone back a little needs no history to go on.


def needs_keeping(store: Store, settings: Settings) -> bool:
    """Whether a run that is otherwise idle has something to save or let go. Needs no lease."""
    address, tiers = settings.history_address, TierStore(store)
    if address is None or not tiers.has_known_layout():
        return False
    mark = tiers.mark()
    if mark is None or mark.is_behind or mark.beating or mark.fault or mark.url != address.url:
        return True
    if tiers.edits() and tiers.liveness() != mark.liveness:
        return True
    results = tiers.count_results()
    is_over = results > (settings.redis_iterations or math.inf)
    return is_over or (tiers.count_stacks() > 2 * FEWEST_KEPT and tiers.is_near_full())


class Room:
    """Lets saved iterations leave, a page at a time."""

    def __init__(self, store: Store, settings: Settings, ledger: Ledger) -> None:
        self.has_excess = True  # Some may be free to leave.
        self._tiers, self._ledger = TierStore(store), ledger
        self._limit = settings.redis_iterations
        self._is_pressed, self._look_at = False, 0.0

    def is_pressed(self) -> bool:
        """Whether the server is near its `maxmemory`."""
        if (now := time.monotonic()) >= self._look_at:
            self._is_pressed, self._look_at = self._tiers.is_near_full(), now + _LOOK_EVERY_S
            self.has_excess |= self._is_pressed
        return self._is_pressed

    def make(self, highest: int, busy: Collection[int]) -> None:
        mark, kept = self._ledger.mark, self._limit
        if not self.has_excess or mark.unlisted_from is not None:
            return
        kept_above = max(kept or 0, _HIDDEN_KEPT)
        if self._is_pressed:
            half = max(self._tiers.count_results() // 2, FEWEST_KEPT)
            kept, kept_above = min(kept or half, half), FEWEST_KEPT
        stretches = list(self._tiers.leaving(highest, kept, kept_above, busy)) if kept else []
        self.has_excess = bool(stretches)
        if stretches:
            most = max(1, _LEAVING_FIELDS // self._tiers.width())
            for stacks in (
                each[n : n + most] for each in stretches for n in range(0, len(each), most)
            ):
                mark.left_through = max(mark.left_through, stacks[-1].iteration)
                self._ledger.commit(change.Leave(stacks))
            self._look_at = 0.0 if self._is_pressed else self._look_at


def restore(store: Store, ledger: Ledger, manifest: Manifest, url: str) -> None:
    """Makes Redis go on from a save. If this is cut short, the next owner begins it again."""
    tiers, keys, was = TierStore(store), store.keys, store.load_meta().state
    state, has_published = saved_state(manifest), was.highest >= 0
    notices = max(state.notices, was.notices) + has_published
    hashes, saved = restored(manifest, url, notices)
    # From the first commit on, readers find in history whatever has left.
    mark = ledger.mark
    mark.origin, mark.serial, mark.left_through = saved.origin, saved.serial, saved.left_through
    while stacks := tiers.stacks_from(0):
        ledger.commit(change.Leave(stacks))
    while iterations := tiers.unsaved_through(math.inf):
        ledger.commit(change.MarkSaved(iterations))
    by_key = {f"{keys.base}:{name}": fields for name, fields in hashes.items()}
    boards = {getattr(keys, name): manifest.hashes.get(name, {}) for name in (*BOARDS, "edits")}
    changes: list[Change] = [change.Restore(by_key, tiers.windows(), boards)]
    if has_published:
        attempt = Tree.unpack(packed).current if (packed := hashes["meta"].get(b"tree")) else 0
        changes.append(notice(notices, "rewritten", attempt, -1))
    store.apply(Commit(keys, changes), {})
