"""Where batchspec stands in for a part of transformers."""
