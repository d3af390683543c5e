"""The shipped CUDA sources, built by g++ against a stand-in for the CUDA runtime and run under sanitizers."""
