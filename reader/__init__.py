"""Private. Everything that reads results, and never writes to Redis."""
