"""What a run looks like in Redis: key names, records, and values as text."""
