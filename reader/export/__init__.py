"""Private. A run's results, written for other tools."""
