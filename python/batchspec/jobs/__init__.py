"""Batch jobs: from a file of prompts to a file of answers. Only loading a model imports torch."""
