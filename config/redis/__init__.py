"""A URL turned into a client, and what can go wrong with it."""
