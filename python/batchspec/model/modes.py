"""The thread-local modes of torch that bear on decoding."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def decoding() -> Iterator[None]:
    """No autograd, and plans are made on the host even where the caller has set another default device."""
    on_host = torch.get_default_device().type == "cpu"  # setting it slows every operation down
    with torch.inference_mode(), nullcontext() if on_host else torch.device("cpu"):
        yield


def autocast_dtypes() -> list[torch.dtype]:
    """Empty unless autocast is on."""
    return [torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
