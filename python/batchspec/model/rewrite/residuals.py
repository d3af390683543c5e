"""Fuses each residual add with the norm that follows it, within a layer, between layers and after the last.

The layers keep their own code. The output of each branch is marked with the norm that should come next, and
adding it to the residual computes the sum and that norm in one launch. The sum is a real tensor, for hooks
and all else to read. Names only predict the norm: if another comes, or the sum changes first, it is run anew.
"""

import functools
from collections.abc import Callable

from torch import Tensor, nn

from batchspec.model.rewrite.fused_norm import FusedNorm, Marked, first_child, fused_norm

# By preference. Gemma and GLM end a branch with a norm of its own.
_ATTENTION_ENDS = ("post_self_attn_layernorm", "self_attn", "linear_attn")
_FEED_FORWARD_ENDS = ("post_feedforward_layernorm", "post_mlp_layernorm", "mlp")

Output = Tensor | tuple[Tensor, ...]


class _Branch(Marked):
    """What a layer is about to add to its residual. Python asks a subclass first, even on the right."""

    next_norm: FusedNorm

    def __radd__(self, residual: Tensor) -> Tensor:  # type: ignore[override]
        if self.next_norm.takes(self, residual) and residual.shape == self.shape:
            return self.next_norm.add(self, residual)
        return super().__radd__(residual)


def fuse_residuals(copy: nn.Module) -> None:
    """Marks the branches of each stack of layers whose norms are already fused."""
    for stack in copy.modules():
        layers = stack._modules.get("layers")
        if not isinstance(layers, nn.ModuleList):
            continue
        following = [fused_norm(layer, "input_layernorm") for layer in layers[1:]]
        for layer, next_norm in zip(layers, [*following, fused_norm(stack, "norm")], strict=False):
            if fused_norm(layer, "input_layernorm") is None:
                continue
            if middle := fused_norm(layer, "pre_feedforward_layernorm"):
                _mark(first_child(layer, "post_attention_layernorm"), middle)
            else:
                _mark(first_child(layer, *_ATTENTION_ENDS), fused_norm(layer, "post_attention_layernorm"))
            _mark(first_child(layer, *_FEED_FORWARD_ENDS), next_norm)


def _mark(end: nn.Module | None, next_norm: FusedNorm | None) -> None:
    if end is not None and next_norm is not None:
        # Around the call and not `forward`, which other rewrites still look at and replace.
        vars(end)["_call_impl"] = functools.partial(_marked, end._call_impl, next_norm)


def _marked(call: Callable[..., Output], next_norm: FusedNorm, /, *args: object, **kwargs: object) -> Output:
    output = call(*args, **kwargs)
    branch = output[0] if type(output) is tuple else output
    if type(branch) is Tensor:
        branch.__class__ = _Branch
        vars(branch)["next_norm"] = next_norm
    return output
