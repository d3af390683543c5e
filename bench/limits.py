"""Times forwards in turns with what binds them on a CPU: reading memory, and a path's multiplications.

The limits need an x86 processor with AVX2, and a C++ compiler with OpenMP.
"""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench import report
from specdec_kernels.arena import Arena

READ_BYTES, PEAK_STEPS = 1 << 29, 2_000_000
# Each path's loop in limits.cpp.
FLOAT_LOOPS = {"avx2": 0, "avx512": 1, "avx512_bf16": 2}
INTEGER_LOOPS = {"avx2": 3, "avx512": 4, "avx512_vnni": 5}


class Work(NamedTuple):
    """A forward, with the bytes of weights that it reads and the operations of its products."""

    call: report.Call
    nbytes: int
    operations: int


class Limits:
    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, built = Path(__file__).with_suffix(".cpp"), f"{folder}/limits.so"
            command = ["c++", "-O3", "-mavx2", "-fopenmp", "-shared", "-fPIC", source, "-o", built]
            subprocess.run(command, check=True)
            self._library = library = ctypes.CDLL(built)
        library.read_bytes.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int
        library.multiply.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int
        library.multiply.restype = ctypes.c_int64
        self._pool = Arena().empty((READ_BYTES,), torch.uint8).fill_(1)

    def measure(self, forwards: Mapping[int, Work], loop: int, repeats: int) -> list[dict[str, Any]]:
        """For each number of tokens, the forward's time and its share of either limit."""
        threads = torch.get_num_threads()
        multiply = functools.partial(self._library.multiply, loop, PEAK_STEPS, threads)
        read = functools.partial(self._library.read_bytes, self._pool.data_ptr(), READ_BYTES, threads)
        calls: dict[object, report.Call] = {tokens: work.call for tokens, work in forwards.items()}
        seconds = report.interleave(calls | {"read": read, "multiply": multiply}, repeats)
        # Some pages are slower than others, so a forward may outrun the loop.
        sizes = {"read": READ_BYTES} | {tokens: work.nbytes for tokens, work in forwards.items()}
        bandwidth = max(size / seconds[name]["median"] for name, size in sizes.items())
        peak = 2 * multiply() / seconds["multiply"]["median"]
        results = []
        for tokens, work in forwards.items():
            median = seconds[tokens]["median"]
            reading, computing = work.nbytes / median / bandwidth, work.operations / median / peak
            print(
                f"  {tokens:3} tokens: {1e3 * median:7.1f} ms, {reading:4.0%} of {bandwidth / 1e9:.1f} GB/s,",
                f"{computing:4.0%} of {peak / 1e9:.0f} GOP/s",
            )
            results.append(
                {
                    "tokens": tokens,
                    "seconds": seconds[tokens],
                    "limits": {"gb_per_s": bandwidth / 1e9, "gop_per_s": peak / 1e9},
                    "share_of_bandwidth": reading,
                    "share_of_peak": computing,
                }
            )
        return results
