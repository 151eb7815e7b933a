"""One `Sink` for each thing that `runfold export --to` can write."""
