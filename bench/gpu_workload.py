"""Small runs of every GPU kernel, for compute-sanitizer to watch. Fails if a backend is missing or wrong."""

import argparse
import sys

import torch

from specdec_kernels import backends
from tests.kernels import realign_suite

# The self-checks take the 16-byte paths. These add the narrow ones, partial tiles and unaligned logits.
_CHECKS = (realign_suite.check_head_sizes, realign_suite.check_long_rows, realign_suite.check_accept_layouts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu: Triton's interpreter")
    device = torch.device(parser.parse_args().device)
    failed = False
    for name in ("cuda", "triton") if device.type == "cuda" else ("triton",):
        for family in backends.FAMILIES[name]:
            failure = backends.why_unusable(name) or backends.self_check(name, family, device)
            print(f"{name} {family}: {failure or 'passed'}")
            failed |= failure is not None
            for check in _CHECKS if family == "realign" and failure is None else ():
                check(name, device.type)
                print(f"{name} {check.__name__}: passed")
    sys.exit(failed)


if __name__ == "__main__":
    main()
