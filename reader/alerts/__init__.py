"""Private. Rules that watch runs, and the messages that they send."""
