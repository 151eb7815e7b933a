"""What can go wrong with a history."""

from enum import Enum


class Cause(Enum):
    """The kind of a fault. Each value reads on from the name of a file or a folder."""

    MISSING = "is missing"
    DAMAGED = "is cut or damaged"
    FOREIGN = "is not this run's"
    LATER_VERSION = "was written by a later release; upgrade runfold"
    OUTDATED = "is an older copy of this run's history"
    DENIED = "is not open to this user"
    FULL = "can't be written, because the disk is full"
    UNREACHABLE = "can't be reached"
    ONE_RUN = "is one run's folder, and no history"
    TAKEN = "already holds a run"
    SUPERSEDED = "has been removed, or taken over by another writer"


class HistoryError(OSError):
    """Names a file or a folder and what is wrong with it, and never shows a credential."""

    def __init__(self, where: str, cause: Cause, detail: str = "") -> None:
        super().__init__(f"{where} {cause.value}" + (f": {detail}" if detail else ""))
        self.where = where
        self.cause = cause
        self.detail = detail

    def __reduce__(self) -> tuple[type["HistoryError"], tuple[str, Cause, str]]:
        return HistoryError, (self.where, self.cause, self.detail)

    @property
    def may_pass(self) -> bool:
        """Whether waiting may mend it, as when a disk is not mounted yet."""
        return self.cause in (Cause.MISSING, Cause.FULL, Cause.UNREACHABLE)
