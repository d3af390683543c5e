"""Small runs of every GPU kernel, for compute-sanitizer to watch. Fails if a backend is missing or wrong."""

import argparse
import sys

import torch

from specdec_kernels import backends
from tests.kernels import attention_suite, fusions_suite, realign_suite, sampling_suite

# The self-checks take the 16-byte paths. These add the narrow ones, partial tiles and unaligned logits.
_CHECKS = {
    "realign": (
        realign_suite.check_head_sizes,
        realign_suite.check_long_rows,
        realign_suite.check_accept_layouts,
    ),
    "attention": (attention_suite.check_rows_that_share_a_prefix, attention_suite.check_no_new_tokens),
    "sampling": (
        sampling_suite.check_shapes_and_strides,
        sampling_suite.check_top_k_keeps_what_reaches_the_kth_best,
        sampling_suite.check_top_p_cuts_a_tie_at_its_low_ids,
        sampling_suite.check_rows_that_are_not_truncated,
    ),
    "fusions": (
        fusions_suite.check_rotary_has_the_bits_of_separate_ops,
        fusions_suite.check_a_sum_is_rounded_before_its_norm,
        fusions_suite.check_heads_are_normed_and_rounded_before_they_turn,
        fusions_suite.check_three_products,
    ),
}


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
            for check in _CHECKS.get(family, ()) if failure is None else ():
                check(name, device.type)
                print(f"{name} {check.__name__}: passed")
    sys.exit(failed)


if __name__ == "__main__":
    main()
