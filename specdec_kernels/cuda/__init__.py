"""Launch code for the CUDA C++ kernels."""
