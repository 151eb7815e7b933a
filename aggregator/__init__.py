"""Private. The daemon that merges snapshots into results."""
