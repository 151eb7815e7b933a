"""Merged snapshots turned into results, lifetime totals and `latest`."""
