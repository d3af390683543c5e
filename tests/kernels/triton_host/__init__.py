"""Checks of the Triton kernels that need no GPU."""
