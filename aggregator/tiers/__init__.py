"""A run between Redis and its history: saving it, letting it leave, and bringing it back.

Start at `keeper.py`.
"""
