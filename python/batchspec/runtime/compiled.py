"""Compiles the layers of a module copy, for decode batches.

A model's layers are alike, so one compilation with a symbolic token count serves all layers and all shapes.
"""

import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

from batchspec.cache.batch import Inputs
from batchspec.errors import UnsupportedModelError
from batchspec.model.forward.packed import Attending, PackedForward
from batchspec.model.forward.protocol import Output
from batchspec.model.model import Model


class CompiledForward:
    """Runs decode batches on a compiled copy, and the others on a plain one."""

    def __init__(self, model: Model) -> None:
        self._plain = model.forward()
        self._compiled = PackedForward(model.facts, model.module, replace(model.rewrite(), compiled=True))
        _compile_layers(self._compiled.module, len(model.facts.attention))

    def __call__(self, inputs: Inputs) -> Output:
        return (self._compiled if inputs.is_decode else self._plain)(inputs)

    def embed(self, ids: Tensor) -> Tensor:
        return self._plain.embed(ids)


def _call_layer(layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return type(layer).forward(layer, *args, **kwargs)


def _compile_layers(module: nn.Module, count: int) -> None:
    layers = [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    if len(layers) != count or any("forward" in vars(layer) for layer in layers):
        raise UnsupportedModelError("it is not a plain stack of layers that each attend once")
    # Dynamo limits recompilations per code object. With one of its own, no model uses up another's.
    own_copy = FunctionType(_call_layer.__code__.replace(), globals())
    compiled = torch.compile(own_copy, fullgraph=True)
    for layer in layers:
        layer.forward = functools.partial(_run_layer, compiled, layer)


def _run_layer(
    compiled: Callable[..., object],
    layer: nn.Module,
    *args: object,
    batchspec_step: Attending,
    **kwargs: object,
) -> object:
    """Gives the layer a step of its own, so that the compiled code cannot tell one layer from another."""
    whole = batchspec_step
    step = Attending([whole.layers[whole.calls]], whole.batches, whole.backend, whole.drops_softcap)
    if not whole.calls or step.layers[0][2] != whole.layers[whole.calls - 1][2]:  # it may be compiled now
        _mark_sizes(step, tree_leaves((args, kwargs)))
    whole.calls += 1
    kwargs["batchspec_step"] = step
    try:
        result = compiled(layer, args, kwargs)
    except torch._dynamo.exc.FailOnRecompileLimitHit:
        warnings.warn("some layers run uncompiled: there are more kinds than Dynamo compiles", stacklevel=1)
        layer.forward = functools.partial(_run_layer, _call_layer, layer)
        result = _call_layer(layer, args, kwargs)
    step.check_done()
    return result


def _mark_sizes(step: Attending, inputs: list[object]) -> None:
    mark = torch._dynamo.maybe_mark_dynamic
    for pages in step.layers[0][:2]:
        mark(pages, 0)
    for batch in step.batches.values():
        mark(batch.table, [0, 1])
        for tensor in inputs:
            if isinstance(tensor, Tensor) and tensor.shape[:2] == (1, len(batch.table)):
                mark(tensor, 1)
