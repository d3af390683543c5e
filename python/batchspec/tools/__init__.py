"""What `batchspec check` and `batchspec compare` report."""
