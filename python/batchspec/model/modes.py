"""The modes of torch that bear on decoding."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def decoding() -> Iterator[None]:
    """Turns autograd off, and makes tensors on the host even where the caller has set another default device.

    Enter it with signals held, or Ctrl-C could leave a mode on.
    """
    on_host = torch.empty(0).is_cpu  # setting the default slows every operation down
    with torch.inference_mode(), nullcontext() if on_host else torch.device("cpu"):
        yield


class _WithoutCudnnAttention:
    """Keeps SDPA from choosing cuDNN, which takes a large part of a second to plan each new shape.

    torch's switch is the whole process's, so the last thread to leave puts it back.
    """

    def __init__(self) -> None:
        self._lock, self._inside, self._was_on = threading.Lock(), 0, False

    def __enter__(self) -> None:
        sdpa = torch.backends.cuda
        with self._lock:
            if not self._inside:
                self._was_on = sdpa.cudnn_sdp_enabled()
                if sdpa.math_sdp_enabled() or sdpa.mem_efficient_sdp_enabled():  # which take a mask too
                    sdpa.enable_cudnn_sdp(False)
            self._inside += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                torch.backends.cuda.enable_cudnn_sdp(self._was_on)


without_cudnn_attention = _WithoutCudnnAttention()


def autocast_dtypes() -> list[torch.dtype]:
    """The dtypes that autocast computes in. Empty unless it is on."""
    return [torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]


def matmul_precisions() -> frozenset[str]:
    """The precisions of fp32 products. torch's own getter raises once `Trainer` has set them."""
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return frozenset(backend.fp32_precision for backend in backends)


def noise(dtype: torch.dtype) -> float:
    """How far rounding alone can move logits, relative to their spread."""
    full = 1e-4 if matmul_precisions() <= {"none", "ieee"} else 2e-2
    # Layers with 8-bit weights round their inputs to 8 bits too.
    coarse = dict.fromkeys((torch.bfloat16, torch.int8, torch.float8_e4m3fn), 0.15)
    return (coarse | {torch.float16: 0.03}).get(dtype, full)
