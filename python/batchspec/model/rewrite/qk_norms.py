"""Fuses the norms of an attention layer's queries and keys with their rotation.

The layer keeps its own code. Its two norms return stand-ins, which the rotation takes as they are, and which
any other use turns into the norm's result. So no layer can tell the difference.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from batchspec.model.rewrite.fused_norm import FusedNorm, fused_norm

_QUERY_NORMS, _KEY_NORMS = ("q_norm", "q_layernorm"), ("k_norm", "k_layernorm")


@dataclass(eq=False)
class _Call:
    norm: FusedNorm
    x: Tensor
    result: Tensor | None = None


class Deferred(Tensor):
    """A norm's result that has not been computed. It has no elements, so nothing can read wrong ones."""

    call: _Call
    transposed: bool  # in dimensions 1 and 2

    @classmethod
    def of(cls, call: _Call, transposed: bool) -> "Deferred":
        deferred = call.x.new_empty(0)
        deferred.__class__ = cls
        assert isinstance(deferred, cls)
        deferred.call, deferred.transposed = call, transposed
        return deferred

    @property
    def is_pending(self) -> bool:
        """False once the result exists, since it may then have been written to."""
        return self.call.result is None

    def norm_input(self) -> Tensor:
        return self._oriented(self.call.x)

    def computed(self) -> Tensor:
        if self.call.result is None:
            self.call.result = self.call.norm(self.call.x)
        return self._oriented(self.call.result)

    def _oriented(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2) if self.transposed else x

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is Tensor.transpose and args[1:] == (1, 2) and isinstance(x := args[0], Deferred):
            return cls.of(x.call, not x.transposed)
        args, kwargs = tree_map_only(Deferred, Deferred.computed, (args, kwargs))
        return func(*args, **kwargs or {})


def defer_qk_norms(attention: nn.Module) -> None:
    """For a layer that rotates through the kernel, and whose two norms are fused and alike."""
    query, key = fused_norm(attention, *_QUERY_NORMS), fused_norm(attention, *_KEY_NORMS)
    if query and key and (query.epsilon, query.weighting) == (key.epsilon, key.weighting):
        for norm in (query, key):
            norm.module.forward = functools.partial(_defer, norm)


def _defer(norm: FusedNorm, *args: Tensor, **kwargs: object) -> Tensor:
    if len(args) == 1 and norm.takes(args[0]) and args[0].dim() == 4:
        return Deferred.of(_Call(norm, args[0]), transposed=False)
    return norm(*args, **kwargs)
