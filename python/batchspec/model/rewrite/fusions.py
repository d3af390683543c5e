"""Gives the norms, rotary embeddings and gated activations of a module copy one launch each.

A part is replaced only if it has the code, or gives the bits, of what the kernel computes. A call with
tensors that the kernel does not take goes to the part's own code.
"""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from batchspec.model.changes import hooks
from batchspec.model.rewrite.clone import with_globals
from batchspec.model.rewrite.norms import code_of
from specdec_kernels.backends import is_before_ampere, load, select
from specdec_kernels.ops import fusions
from specdec_kernels.ops.linear import DTYPES

_ROTARY = "apply_rotary_pos_emb"


def has_fused_kernels(backend: str, device: torch.device) -> bool:
    if backend != "auto":
        return backend in ("reference", "triton")
    recent = device.type == "cuda" and not is_before_ampere(device)
    return recent and select(backend, "fusions", device) is not load("reference", "fusions")


def fuse(copy: nn.Module, backend: str, device: torch.device) -> list[nn.Module]:
    """Returns the attention layers and feed-forward blocks that it knew."""
    kernels, blocks = _Kernels(backend, device.type), []
    rotating = functools.cache(kernels.with_rotary)
    for module in copy.modules():
        if "forward" in vars(module):
            continue
        if norm := _as_norm(module):
            module.forward = functools.partial(kernels.norm, module, *norm)
        elif activation := _gate_of(module):
            module.forward = functools.partial(kernels.feed_forward, module, activation)
            blocks.append(module)
        elif forward := rotating(type(module).forward):
            module.forward = MethodType(forward, module)
            blocks.append(module)
    return blocks


class _Kernels:
    def __init__(self, backend: str, device_type: str) -> None:
        self._backend, self._device_type = backend, device_type

    def _take(self, *tensors: Any) -> bool:
        if not all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors):
            return False
        (dtype, device), *others = {(tensor.dtype, tensor.device) for tensor in tensors}
        return not others and dtype in DTYPES and device.type == self._device_type

    def norm(self, module: nn.Module, epsilon: float, weighting: str, *args: Any, **kwargs: Any) -> Any:
        weight: Any = module._parameters["weight"]
        if len(args) == 1 and self._take(args[0], weight) and args[0].shape[-1:] == weight.shape:
            return fusions.rms_norm(args[0], weight, epsilon, weighting, self._backend)
        return type(module).forward(module, *args, **kwargs)

    def feed_forward(self, module: Any, activation: str, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1:
            return type(module).forward(module, *args, **kwargs)
        gate, up = module.gate_proj(*args), module.up_proj(*args)
        if self._take(gate, up) and gate.shape == up.shape:
            return module.down_proj(fusions.gated(gate, up, activation, self._backend))
        return module.down_proj(module.act_fn(gate) * up)

    def with_rotary(self, forward: Any) -> FunctionType | None:
        """A copy of a function in which the global name of the rotary embedding means the kernel."""
        body = forward
        while isinstance(body, FunctionType) and (inner := getattr(body, "__wrapped__", None)):
            if not any(cell.cell_contents is inner for cell in body.__closure__ or ()):
                return None  # its decorator holds it where a copy cannot take its place
            body = inner
        if not isinstance(body, FunctionType) or _ROTARY not in body.__code__.co_names:
            return None
        if not _rotates(own := body.__globals__.get(_ROTARY), 16):
            return None
        return with_globals(forward, {_ROTARY: functools.partial(self._rotary, own, _rotates(own, 8))})

    def _rotary(self, own: Any, partly: bool, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 4 and not kwargs and self._take(*args) and fusions.rotary_fits(*args):
            query, key, cos, sin = args
            if partly or cos.shape[2] == query.shape[3]:
                return fusions.rotary(query, key, cos, sin, self._backend)
        return own(*args, **kwargs)


@functools.cache
def _known() -> tuple[list[tuple[type, str, str]], type]:
    """Each kind of norm with the name of its epsilon and its weighting, and the gated feed-forward block."""
    from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
    from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

    norms = [
        (LlamaRMSNorm, "variance_epsilon", "rounded"),
        (Olmo2RMSNorm, "variance_epsilon", "wide"),
        (Gemma2RMSNorm, "eps", "offset"),
    ]
    return norms, LlamaMLP


def _has_code_of(module: nn.Module, kind: type) -> bool:
    names = [name for name in ("forward", "_norm") if hasattr(kind, name)]
    return all((code := code_of(kind, name)) and code == code_of(type(module), name) for name in names)


def _as_norm(module: nn.Module) -> tuple[float, str] | None:
    if module._parameters.get("weight") is not None:
        for kind, epsilon, weighting in _known()[0]:
            if _has_code_of(module, kind):
                return getattr(module, epsilon), weighting
    return None


def _gate_of(module: nn.Module) -> str | None:
    """The kernel's name for the activation of a gated feed-forward block."""
    if not _has_code_of(module, _known()[1]):
        return None
    function = module.act_fn
    if not isinstance(function, nn.Module) or hooks(function) or function.state_dict():
        return None
    # Far enough out to show a clamp.
    x = torch.linspace(-11, 11, 64, dtype=torch.float32, device="cpu").sinh()[None]
    for name in fusions.ACTIVATIONS:
        if _gives([fusions.gated(x, torch.ones_like(x), name, "reference")], lambda: [function(x.clone())]):
            return name
    return None


def _rotates(function: Any, width: int) -> bool:
    """Whether a function gives the kernel's bits, for heads of 16 and angles of this width."""
    generator = torch.Generator().manual_seed(0)
    query, key, cos, sin = (
        torch.randn(shape, generator=generator, dtype=torch.bfloat16, device="cpu")
        for shape in ((2, 4, 3, 16), (2, 2, 3, 16), (2, 3, width), (2, 3, width))
    )
    return _gives(fusions.rotary(query, key, cos, sin, "reference"), lambda: function(query, key, cos, sin))


def _gives(expected: Any, call: Callable[[], Any]) -> bool:
    try:
        return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(call(), expected, strict=True))
    except Exception:  # a function that was written for other arguments fails in ways of its own
        return False
