"""The daemon: its threads, its share of the runs, and its monitoring."""
