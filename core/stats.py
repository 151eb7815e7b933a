"""Where pickles of format version 1 look for the stats classes."""

from runfold.core.epochs.stats import EpochStats, InfoStats, SequenceSummaryStats, TimingStats

__all__ = ["EpochStats", "InfoStats", "SequenceSummaryStats", "TimingStats"]
