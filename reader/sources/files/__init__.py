"""Runs as they stand in a history, with no server."""
