"""A run between Redis and its history: saving it, letting it leave, and bringing it back.

Start at `keeper.py`. Only `saver.py` and `attempts.py` import pyarrow, and only when first needed.
"""
