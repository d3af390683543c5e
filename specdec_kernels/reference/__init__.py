"""The specification: every kernel in plain PyTorch."""
