"""A run's name: the script's, with a suffix if that is taken, or that of the run it resumes."""

import re
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from runfold.config.redis.client import Server
from runfold.config.redis.faults import FAULTS
from runfold.config.settings import Settings
from runfold.core.limits import MAX_NAME_CHARS
from runfold.core.nearest import nearest_name
from runfold.producer.standins.claims import Claim, FolderClaims, Place, ServerClaims
from runfold.producer.standins.values import text_of

_ROOM_FOR_SUFFIX = 10


@dataclass(frozen=True)
class Wish:
    """What a script has asked for."""

    name: str
    alias: str | None = None  # What a later launch knows the run by: W&B's id, or a log folder.
    resumes: bool = False
    former_name: str | None = None  # The run to resume, if it exists and the alias names none.


def claim_name(settings: Settings, place: Place, wish: Wish) -> tuple[Claim, bool]:
    """Also whether the server has agreed. If not, it may have another run of that name."""
    folder = FolderClaims(settings, place)
    if not settings.offline:
        try:
            with Server(settings) as server:
                return _claim(ServerClaims(settings, place, server, folder), wish), True
        except FAULTS:  # The Producer is about to meet the same fault, and will explain it.
            pass
    return _claim(folder, wish), False


def _claim(claims: FolderClaims | ServerClaims, wish: Wish) -> Claim:
    claim = None
    if wish.resumes:
        known = wish.alias and claims.name_of(wish.alias), wish.former_name
        if former := next((name for name in known if name and claims.has(name)), None):
            claim = claims.claim(former, resumes=True)
    numbers = count(1)
    while claim is None:
        suffix = f"-{number}" if (number := next(numbers)) > 1 else ""
        claim = claims.claim(wish.name + suffix, resumes=False)
    if wish.alias:
        claims.remember(wish.alias, claim.name)
    return claim


def without_rank(text: str, place: Place) -> str:
    """So that the ranks of a launch merge, though each has a folder or a name of its own."""
    own = rf"(^|[-_./ ])rank[-_= ]?0*{place.rank}(?!\d)"
    return text if place.world_size == 1 else re.sub(own, "", text, flags=re.I)


def as_name(given: object, place: Place) -> str:
    text = nearest_name(without_rank(text_of(given), place))
    return text.strip("/")[: MAX_NAME_CHARS - _ROOM_FOR_SUFFIX] or script_name()


def script_name() -> str:
    stem = Path(sys.argv[0] if sys.argv else "").stem
    return stem[:100] if re.fullmatch(r"[^\W_][\w.-]*", stem) else "run"
