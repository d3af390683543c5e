"""Tiny forwards that find out what a model does."""
