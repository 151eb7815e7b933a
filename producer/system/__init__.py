"""System readings: one process on each host takes them for its run."""
