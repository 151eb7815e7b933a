"""TensorBoard's event files turned into runs.

It stores what an aggregator would have, had one worker sent the same values. It sends no snapshots,
because publishing them one iteration at a time would take minutes for a long log.
"""
