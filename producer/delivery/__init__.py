"""What runs in the background: batches in, snapshots to Redis or the spool."""
