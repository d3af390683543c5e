"""Loads quantised checkpoints, and rounds float ones, into packed weights, a tensor at a time."""
