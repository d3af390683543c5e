"""Everything that knows how a transformers model is built and called."""
