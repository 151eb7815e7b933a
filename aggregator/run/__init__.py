"""Decisions about one run: who takes part, and when each iteration is due."""
