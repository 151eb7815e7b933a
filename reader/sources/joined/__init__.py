"""Runs in Redis, with what has left it read from their history. `core/stored/tiers.py` says how."""
