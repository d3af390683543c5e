"""Decides whether `exact=True` can hold for a model, from what it does in a few tiny forwards."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from batchspec.cache.batch import Inputs, Packed, States
from batchspec.errors import UnsupportedModelError
from batchspec.exact.mode import Function, Invariant
from batchspec.model.facts import ModelFacts
from batchspec.model.forward.packed import PackedForward
from batchspec.model.rewrite.passes import Rewrite
from specdec_kernels import RaggedBatch
from specdec_kernels.backends import load, select
from specdec_kernels.ops.state import StateBatch, StateRow

# Ops that move or compare values, or round each once.
_INVARIANT = {
    *("_to_copy", "copy", "clone", "_unsafe_view"),
    *("cat", "stack", "repeat", "flip", "roll", "constant_pad_nd"),
    *("embedding", "index", "index_select", "gather", "scatter", "index_put", "index_add", "masked_fill"),
    *("squeeze", "unsqueeze", "transpose", "t", "detach", "unsafe_split", "where", "_local_scalar_dense"),
    *("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "full_like", "new_full"),
    *("fill", "zero", "scalar_tensor", "arange", "eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "any"),
    *("max", "min", "amax", "amin", "argmax", "argmin", "maximum", "minimum", "all", "nonzero", "nan_to_num"),
    *("add", "sub", "rsub", "mul", "div", "reciprocal", "neg", "abs", "sign", "floor", "ceil", "round"),
    *("relu", "leaky_relu", "hardtanh", "clamp", "clamp_min", "clamp_max"),
}
_BLANK = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _require_native_kernels(facts: ModelFacts, backend: str) -> None:
    for device in {facts.device, *(layer.keys.device for layer in facts.attention)}:
        for family in ("attention", "linear", *["state"] * bool(facts.states)):
            if select(backend, family, device) is load("reference", family):
                raise UnsupportedModelError(
                    f"no native {family} kernel works on {device} (`python -m specdec_kernels` says why)"
                )


def audit(facts: ModelFacts, model: nn.Module, backend: str) -> None:
    """Raises `UnsupportedModelError` unless the model is batch-invariant under `Invariant`."""
    _require_native_kernels(facts, backend)
    watch = _Watch()
    how = Rewrite(backend, facts.device, keeps_ops=True, invariant=_Trusted(backend, watch))
    packed = PackedForward(facts, model, how)
    for name, module in packed.module.named_modules():
        watch.follow(f"{name} ({type(module).__name__})" if name else "its forward", module)
    pages = [heads.block(2, RaggedBatch.PAGE_SIZE).empty() for heads in facts.ragged_heads]
    layers: list[tuple[Tensor, Tensor]] = []

    def forward(*feeds: range) -> Tensor:
        """The logits of rows, of which row r has page r, and a token that depends on its position."""
        places = [place for feed in feeds for place in feed]
        ids = [
            (facts.vocab_size // (r + 2) + 7 * i) % facts.vocab_size for r, f in enumerate(feeds) for i in f
        ]
        batch = RaggedBatch.plan([f.start for f in feeds], [len(f) for f in feeds], [[0], [1]][: len(feeds)])
        inputs = torch.tensor([ids, places, list(range(len(ids)))], device=facts.device)
        table = [StateRow(r * len(feed), len(feed), r, len(feed), 0) for r, feed in enumerate(feeds)]
        if not feeds[0].start:
            layers[:] = [state.zeros(2) for state in facts.states]
        states = States(layers, StateBatch.plan(table), inputs.new_zeros(len(feeds)))
        return packed(Inputs(inputs[:1], inputs[1:2], Packed(pages, batch, inputs[2]), states=states)).logits

    length = min(4, facts.max_length - 1)
    together = forward(range(length), range(length))[:length]
    apart = torch.cat([forward(range(length - 1)), forward(range(length - 1, length))])
    if watch.finding:
        hint = '; try experts_implementation="eager"' if "Experts)" in watch.finding else ""
        raise UnsupportedModelError(watch.finding + hint)
    if watch.unfilled:
        _, place = next(iter(watch.unfilled.values()))
        raise UnsupportedModelError(
            f"{place} runs a kernel of its own, which is not known to be batch-invariant"
        )
    # Invariant ops can still be combined across tokens, as in a scale taken from a whole activation.
    if not torch.equal(together.nan_to_num(), apart.nan_to_num()):
        raise UnsupportedModelError("a token's logits depend on the other tokens of a forward")


class _Watch(TorchDispatchMode):
    """Notes the first op that is not known to be invariant. To raise there could be caught by the model."""

    def __init__(self) -> None:
        super().__init__()
        self.finding: str | None = None
        self.paused = False
        self._places: list[str] = []
        # Memory that no op fills is the only trace of a kernel that is launched without torch's dispatcher.
        self.unfilled: dict[int, tuple[Tensor, str]] = {}

    def follow(self, place: str, module: nn.Module) -> None:
        call: Callable[..., Any] = module._call_impl

        def followed(*args: Any, **kwargs: Any) -> Any:
            self._places.append(place)
            try:
                if len(self._places) > 1:
                    return call(*args, **kwargs)
                with self:
                    return call(*args, **kwargs)
            finally:
                self._places.pop()

        module.__dict__["_call_impl"] = followed

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused or self.finding or func.namespace == "specdec_kernels":
            return func(*args, **kwargs)
        if func.namespace == "aten" and func.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        result = func(*args, **kwargs)
        if func._schema.is_mutable and isinstance(args[0], Tensor):
            self.unfilled.pop(args[0].untyped_storage().data_ptr(), None)
        if func.overloadpacket.__name__ in _BLANK:
            if result.nbytes:  # holding the tensor keeps its address from being reused
                self.unfilled[result.data_ptr()] = result, self._places[-1]
        elif not _is_invariant(func, args, kwargs, result):
            self.finding = f"{self._places[-1]} calls {func.name()}, which is not known to be batch-invariant"
        return result


class _Trusted(Invariant):
    """Hides the stand-ins from the watch."""

    def __init__(self, backend: str, watch: _Watch) -> None:
        super().__init__(backend)
        self._watch = watch

    def _replace(self, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        paused, self._watch.paused = self._watch.paused, True
        try:
            return super()._replace(func, args, kwargs)
        finally:
            self._watch.paused = paused


def _is_invariant(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    if func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags:
        return False
    tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
    if func.is_view or not any(t.is_floating_point() or t.is_complex() or t.is_quantized for t in tensors):
        return True
    name = func.overloadpacket.__name__.removesuffix("_")
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    if given.get("alpha", 1) != 1 or any(map(given.get, ("accumulate", "reduce", "rounding_mode"))):
        return False
    if name == "index_add":  # a GPU adds to one place in any order
        return bool(given["index"].unique().numel() == given["index"].numel())
    if name == "pow":
        return isinstance(given["exponent"], int | float) and given["exponent"] == 2
    return name in _INVARIANT and not (name in ("mul", "div") and result.is_complex())
