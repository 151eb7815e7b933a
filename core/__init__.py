"""Private. Reducers, the snapshot codec, results and key names: no Redis, clock or thread."""
