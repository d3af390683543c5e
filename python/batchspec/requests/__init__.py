"""Prompts and settings in, text out."""
