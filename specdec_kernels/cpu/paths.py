"""The instruction sets and dtypes of the C++ linear op and attention, numbered as in their `api.h`."""

import importlib

import torch

native = importlib.import_module("specdec_kernels._cpu")

DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
PATHS = ("portable", "avx2", "avx512", "avx512_bf16")
BEST_PATH: int = native.best_path()  # this processor also has every path before it
