"""What a worker notices about itself, for `runfold why`. Training's thread does none of the work."""
