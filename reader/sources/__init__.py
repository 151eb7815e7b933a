"""Where runs are read from.

`interface.py` is all that the rest of reader/ and cli/ knows of it, `values.py` and `health.py`
hold what it hands over, and each folder here is one kind of place that keeps runs.
"""
