"""Snapshots as bytes: what workers send, and how it is checked."""
