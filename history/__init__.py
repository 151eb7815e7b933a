"""Where runs stay: a folder of Parquet files for each. docs/history.md has the format.

Start at `folder.History`, which hands out a `reading.RunHistory` or a `writing.RunWriter`.
"""
