"""Gives the norms, rotary embeddings and gated activations of a module copy one launch each.

A part is replaced only if it has the code, or gives the bits, of what the kernel computes. A call with
tensors that the kernel does not take goes to the part's own code. `residuals` and `qk_norms` then join norms
to their neighbours.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType

import torch
from torch import Tensor, nn
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

from batchspec import hf_private
from batchspec.model.changes import hooks
from batchspec.model.rewrite.clone import with_globals
from batchspec.model.rewrite.code import has_code_of
from batchspec.model.rewrite.fused_norm import FusedNorm, Kernels
from batchspec.model.rewrite.qk_norms import Deferred, defer_qk_norms
from batchspec.model.rewrite.residuals import fuse_residuals
from specdec_kernels.backends import is_before_ampere, load, select
from specdec_kernels.ops import fusions

ROTARY = "apply_rotary_pos_emb"
# Each kind of norm, with the name of its epsilon and its weighting.
_NORMS = (
    (LlamaRMSNorm, "variance_epsilon", "rounded"),
    (Olmo2RMSNorm, "variance_epsilon", "wide"),
    (Gemma2RMSNorm, "eps", "offset"),
)

Rotary = Callable[..., tuple[Tensor, Tensor]]


def has_fused_kernels(backend: str, device: torch.device) -> bool:
    """Whether `fuse` has kernels for the device. "auto" does not settle for their references."""
    if backend != "auto":
        return backend in ("reference", "triton")
    recent = device.type == "cuda" and not is_before_ampere(device)
    return recent and select(backend, "fusions", device) is not load("reference", "fusions")


def fuse(copy: nn.Module, backend: str, device: torch.device) -> list[nn.Module]:
    """Puts the kernels into the copy, and returns the attention layers and feed-forward blocks that it knew.

    A hook that is added to the copy afterwards may read any layer's input or output.
    """
    kernels = Kernels(backend, device.type)
    attentions: list[nn.Module] = []
    feed_forwards: list[nn.Module] = []
    rotating = functools.cache(functools.partial(_with_rotary, kernels))
    for module in copy.modules():
        if "forward" in vars(module):
            continue
        if norm := _as_norm(module):
            module.forward = FusedNorm(module, *norm, kernels)
        elif activation := _gate_of(module):
            module.forward = functools.partial(_feed_forward, kernels, module, activation)
            feed_forwards.append(module)
        elif forward := rotating(type(module).forward):
            module.forward = MethodType(forward, module)
            attentions.append(module)
    # The caller's hooks could write to a tensor between two fused steps, even in ways that leave no trace.
    if all(map(hf_private.is_idle_hook, hooks(copy))):
        fuse_residuals(copy)
        for attention in attentions:
            defer_qk_norms(attention)
    return attentions + feed_forwards


def _feed_forward(
    kernels: Kernels, module: LlamaMLP, activation: str, *args: Tensor, **kwargs: object
) -> Tensor:
    if len(args) != 1:
        return type(module).forward(module, *args, **kwargs)
    gate, up = module.gate_proj(*args), module.up_proj(*args)
    if kernels.take(gate, up) and gate.shape == up.shape:
        return module.down_proj(fusions.gated(gate, up, activation, kernels.backend))
    return module.down_proj(module.act_fn(gate) * up)


def _with_rotary(kernels: Kernels, forward: Callable[..., object]) -> FunctionType | None:
    """A copy of a function in which the global name of the rotary embedding means the kernel."""
    body = forward
    while isinstance(body, FunctionType) and (inner := getattr(body, "__wrapped__", None)):
        if not any(cell.cell_contents is inner for cell in body.__closure__ or ()):
            return None  # its decorator holds it where a copy cannot take its place
        body = inner
    if not isinstance(body, FunctionType) or ROTARY not in body.__code__.co_names:
        return None
    own = body.__globals__.get(ROTARY)
    if own is None or not rotates(own, 16):
        return None
    return with_globals(forward, {ROTARY: _FusedRotary(kernels, own, rotates(own, 8))})


@dataclass(frozen=True)
class _FusedRotary:
    """Stands in for a model's own rotary function."""

    kernels: Kernels
    own: Rotary
    partly: bool  # whether that also rotates just the start of each head

    def __call__(self, *args: Tensor, **kwargs: object) -> tuple[Tensor, Tensor]:
        if len(args) != 4 or kwargs:
            return self.own(*args, **kwargs)
        query, key, cos, sin = args
        if isinstance(query, Deferred) and isinstance(key, Deferred) and query.is_pending and key.is_pending:
            inputs, norm = (query.norm_input(), key.norm_input(), cos, sin), query.call.norm
            if self._takes(*inputs):
                norms = norm.weight, key.call.norm.weight, norm.epsilon, norm.weighting
                return fusions.norm_rotary(*inputs, *norms, self.kernels.backend)
        query, key = (x.computed() if isinstance(x, Deferred) else x for x in (query, key))
        if self._takes(query, key, cos, sin):
            return fusions.rotary(query, key, cos, sin, self.kernels.backend)
        return self.own(query, key, cos, sin)

    def _takes(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
        fits = self.kernels.take(query, key, cos, sin) and fusions.rotary_fits(query, key, cos, sin)
        return fits and (self.partly or cos.shape[2] == query.shape[3])


def _as_norm(module: nn.Module) -> tuple[float, str] | None:
    """The epsilon and the weighting of a module that has the code of a known norm."""
    if module._parameters.get("weight") is not None:
        for kind, epsilon, weighting in _NORMS:
            if has_code_of(module, kind):
                return getattr(module, epsilon), weighting
    return None


def _gate_of(module: nn.Module) -> str | None:
    """The kernel's name for the activation of a gated feed-forward block."""
    if not has_code_of(module, LlamaMLP):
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


def rotates(function: Rotary, width: int) -> bool:
    """Whether a function gives the kernel's bits, for heads of 16 and angles of this width."""
    generator = torch.Generator().manual_seed(0)
    query, key, cos, sin = (
        torch.randn(shape, generator=generator, dtype=torch.bfloat16, device="cpu")
        for shape in ((2, 4, 3, 16), (2, 2, 3, 16), (2, 3, width), (2, 3, width))
    )
    return _gives(fusions.rotary(query, key, cos, sin, "reference"), lambda: function(query, key, cos, sin))


def _gives(expected: Sequence[Tensor], call: Callable[[], Sequence[Tensor]]) -> bool:
    try:
        return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(call(), expected, strict=True))
    except Exception:  # a function that was written for other arguments fails in ways of its own
        return False
