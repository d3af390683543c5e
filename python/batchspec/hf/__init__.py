"""Where batchspec stands in for transformers, or reaches past its public names."""
