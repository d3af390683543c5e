"""Weights in other forms than the floats that transformers loads."""
