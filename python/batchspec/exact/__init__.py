"""Batch-invariant execution, and its audit."""
