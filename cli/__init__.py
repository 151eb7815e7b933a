"""Private. The `runfold` command."""
