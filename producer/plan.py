"""What a Producer was asked to be."""

from dataclasses import dataclass, replace

from runfold.config.settings import Settings
from runfold.core.stored.run_record import Statement
from runfold.producer.process.identity import Identity


@dataclass(frozen=True)
class Plan:
    """A Producer's arguments and settings, checked and completed."""

    settings: Settings
    run: str
    identity: Identity
    config: str | None
    every_s: float | None
    from_checkpoint: bool = False  # A copy whose job is over: it sends only to a named iteration.
    labels: Statement | None = None  # None for a copy, which adds nothing to the run's record.

    @property
    def is_copy(self) -> bool:
        """Whether it came from another Producer, by a fork or a pickle."""
        return self.identity.parent is not None

    @property
    def destination(self) -> tuple[str, str, str]:
        """Equal for two Producers of the same run."""
        return str(self.settings.address), self.settings.prefix, self.run

    def for_copy(self) -> "Plan":
        return replace(self, identity=self.identity.for_copy(), config=None, labels=None)
