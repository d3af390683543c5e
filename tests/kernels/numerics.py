"""What the suites of the linear op and attention share."""

import torch

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
HALVES = DTYPES[1:]


def normal(seed):
    """A function that draws CPU tensors of a dtype and shape."""
    generator = torch.Generator().manual_seed(seed)
    return lambda dtype, *shape: torch.randn(shape, generator=generator).to(dtype)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    bits = torch.int32 if actual.dtype == torch.float32 else torch.int16
    differ = actual.cpu().view(bits) != expected.cpu().view(bits)
    assert not differ.any(), f"{int(differ.sum())} elements differ, first at {differ.nonzero()[0].tolist()}"


def assert_within(actual, exact, slack):
    """`actual` is one rounding to its dtype away from a value that is within `slack` of `exact`."""
    assert actual.shape == exact.shape
    info = torch.finfo(actual.dtype)
    bound = slack + (exact.abs() + slack).clamp(min=info.smallest_normal) * info.eps / 2
    ratio = (actual.cpu().double() - exact).abs() / bound
    assert (ratio <= 1).all(), f"{actual.dtype} {list(actual.shape)}: {ratio.max():.3g} times the bound"


def rms_error(actual, exact):
    return (actual.cpu().double() - exact).square().mean().sqrt().item()
