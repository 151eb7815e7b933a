"""What a worker notices about itself, for `runfold why`. Training does none of the work."""
