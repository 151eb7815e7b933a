"""Runs as they stand in Redis. No other part of reader/ or cli/ sends it a command."""
