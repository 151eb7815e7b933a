"""Private. What runs inside a training worker."""
