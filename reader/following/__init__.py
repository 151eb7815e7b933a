"""Keeping up with a run as it goes on, through outages."""
