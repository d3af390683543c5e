"""Run a benchmark as a processor with fewer instructions would, in our kernels and in torch's.

python -m bench.on_path avx2 bench.end_to_end --questions question.jsonl --batch 4 ragged-0 default
"""

import argparse
import importlib
import os
import runpy
import sys

# The number of our kernels' path, and oneDNN's name for it.
PATHS = {"avx2": (1, "AVX2"), "avx512": (2, "AVX512_CORE")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", choices=PATHS)
    parser.add_argument("module")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    number, isa = PATHS[args.path]
    os.environ.update(ATEN_CPU_CAPABILITY=args.path, ONEDNN_MAX_CPU_ISA=isa)
    native = importlib.import_module("specdec_kernels._cpu")
    if native.best_path() < number:
        parser.error(f"this processor lacks {args.path}")
    vars(native).update(best_path=lambda: number, best_quantized_path=lambda: number)
    sys.argv[1:] = args.arguments
    runpy.run_module(args.module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
