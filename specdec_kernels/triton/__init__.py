"""The Triton kernels and their launch code."""
