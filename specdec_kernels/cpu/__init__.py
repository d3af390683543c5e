"""Launch code for the threaded C++ kernels."""
