"""The table of backends, and the choice among them.

Kernels come in families. A backend's module for a family has the functions of the reference's module for it.
"""

import functools
import importlib
import os
import warnings
from types import ModuleType

import torch

FAMILIES = {
    "reference": ("realign", "attention", "linear", "sampling", "fusions", "state", "quantized"),
    "cpu": ("realign", "attention", "linear", "sampling", "state", "quantized"),
    "triton": ("realign", "attention", "linear", "sampling", "fusions", "state"),
    "cuda": ("realign",),
}
_PREFERRED = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}  # Triton's moves are the faster
_TRUE = ("1", "true", "on", "yes", "y")  # as Triton reads its switches


def available_backends() -> list[str]:
    """The backends that can run on this machine, of "reference", "cpu", "triton" and "cuda"."""
    return [name for name in FAMILIES if why_unusable(name) is None]


def device_type(name: str) -> str | None:
    """The kind of device whose tensors a backend takes; None for any."""
    if name == "triton" and os.environ.get("TRITON_INTERPRET", "").lower() in _TRUE:
        return "cpu"
    return {"reference": None, "cpu": "cpu"}.get(name, "cuda")


@functools.cache
def why_unusable(name: str) -> str | None:
    if name == "cuda" and torch.version.hip:
        return "torch is built for ROCm"
    needs = {"cpu": "specdec_kernels._cpu", "cuda": "specdec_kernels._cuda", "triton": "triton"}.get(name)
    try:
        if needs:
            importlib.import_module(needs)
    except ModuleNotFoundError:
        return "Triton is not installed" if name == "triton" else "its module was not built at installation"
    except ImportError as error:
        return f"it does not load: {error}"
    if device_type(name) == "cuda" and not torch.cuda.is_available():
        return "torch sees no GPU"
    return None


def is_before_ampere(device: torch.device) -> bool:
    """Whether it is an NVIDIA GPU below sm_80, which has no bf16 arithmetic, and where attention spills."""
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0)
    )


def load(name: str, family: str) -> ModuleType:
    return importlib.import_module(f"specdec_kernels.{name}.{family}")


def select(name: str, family: str, device: torch.device, first: str | None = None) -> ModuleType:
    """The kernels of a family for tensors on a device. Only "auto" ever falls back.

    `first` is a backend that "auto" tries out of turn, if it serves the device.
    """
    if name != "auto":
        return _named(name, family, device.type)
    # The self-check waits for the device, which a graph capture forbids.
    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return _best(family, device, first, check=not capturing)


def self_check(name: str, family: str, device: torch.device) -> str | None:
    """Why a backend's kernels disagree with the reference on a small input; None if they agree."""
    try:
        check = importlib.import_module(f"specdec_kernels.selfcheck.{family}").check
        with torch.inference_mode():
            check(name, device)
    except Exception as error:  # compilers and drivers fail in many ways, and each means "take the next"
        return f"{type(error).__name__}: {error}"
    return None


@functools.cache
def _named(name: str, family: str, kind: str) -> ModuleType:
    if name not in FAMILIES:
        raise ValueError(f"backend must be 'auto' or one of {list(FAMILIES)}, not {name!r}")
    if family not in FAMILIES[name]:
        raise ValueError(f"backend {name!r} has no {family} kernel")
    if reason := why_unusable(name):
        raise ValueError(f"backend {name!r} is not available: {reason}")
    if device_type(name) not in (None, kind):
        raise ValueError(f"backend {name!r} takes {device_type(name)} tensors, not {kind} tensors")
    return load(name, family)


_passed_over: set[tuple[str, str, torch.device]] = set()  # so that a capture avoids what failed its check


@functools.cache
def _best(family: str, device: torch.device, first: str | None, check: bool) -> ModuleType:
    reasons = []
    for name in sorted(_PREFERRED.get(device.type, ()), key=lambda name: name != first):
        if family not in FAMILIES[name] or (name, family, device) in _passed_over:
            continue
        if reason := why_unusable(name):
            reasons.append(f"backend {name!r} is not available: {reason}")
        elif device_type(name) != device.type:
            reasons.append(f"backend {name!r} is set to its interpreter")
        elif check and device.type != "cpu" and (failure := self_check(name, family, device)):
            _passed_over.add((name, family, device))
            _best.cache_clear()  # an earlier capture may have chosen it unchecked
            _warn_once(f"backend {name!r} failed its {family} self-check on {device}: {failure}")
        else:
            return load(name, family)
    cause = reasons[0] if reasons else "no native backend works there"
    _warn_once(f"{device.type} tensors take the slow PyTorch path, because {cause}")
    return load("reference", family)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"specdec_kernels: {message}", RuntimeWarning, stacklevel=2)
