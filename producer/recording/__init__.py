"""What runs on the caller's thread: values in, batches out."""
