"""Turns what goes wrong in a probe into the reason for a refusal."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from batchspec import signals
from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import ModelFacts
from batchspec.model.modes import noise
from batchspec.model.weights.packed import packed_tensors


@contextmanager
def refusing(only_its_own: bool = False) -> Iterator[None]:
    """Raises `UnsupportedModelError` for any error inside, since each model fails in ways of its own.

    A fault of the machine is no refusal. With `only_its_own`, neither is a fault in our code, unless it is a
    kernel's refusal of its arguments.
    """
    signals.deliver()
    try:
        yield
    except (UnsupportedModelError, torch.OutOfMemoryError, torch.AcceleratorError, MemoryError):
        raise
    except Exception as error:
        homes = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        in_kernel = any(home.startswith("specdec_kernels.") for home in homes)
        refused = homes[-1].startswith("specdec_kernels.ops.") and isinstance(error, TypeError | ValueError)
        if only_its_own and not refused and (in_kernel or homes[-1].startswith("batchspec.cache.")):
            raise
        raise UnsupportedModelError(f"it raises {error!r}") from error


def check_logits(
    case: str, found: Tensor, expected: Tensor, facts: ModelFacts, module: nn.Module, tolerance: float = 0
) -> None:
    """Refuses the model if two sets of `[N, V]` logits differ by more than rounding explains."""
    found, expected = (x.float() - x.float().mean(-1, keepdim=True) for x in (found, expected))
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    # The median, because rounding can send a single token to another expert.
    error = errors.nan_to_num(0.0 if torch.equal(found, expected) else 1.0).median()
    dtypes = {weight.dtype for weight in module.parameters()} | {heads.dtype for heads in facts.aligned_heads}
    dtypes |= {torch.int8} if packed_tensors(module) else set()
    if error > max(tolerance, *map(noise, dtypes)):
        raise UnsupportedModelError(f"{case} its logits differ from a plain forward's by {error:.2%}")
