"""Compiles the layers of a module copy, for steady forwards.

A model's layers are alike, so one compilation with a symbolic token count serves all layers and all shapes.
"""

import functools
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

from batchspec.errors import UnsupportedModelError
from batchspec.model.forward.packed import Attending


def _call_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def compile_layers(module: nn.Module, count: int) -> None:
    layers = [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    if len(layers) != count or any("forward" in vars(layer) for layer in layers):
        raise UnsupportedModelError("it is not a plain stack of layers that each attend once")
    # Dynamo limits recompilations per code object. With one of its own, no model uses up another's.
    own_copy = FunctionType(_call_layer.__code__.replace(), globals())
    compiled = torch.compile(own_copy, fullgraph=True)
    for layer in layers:
        layer.forward = functools.partial(_run_layer, compiled, layer)


def _run_layer(
    compiled: Callable[..., Any], layer: nn.Module, *args: Any, batchspec_step: Attending, **kwargs: Any
) -> Any:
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


def _mark_sizes(step: Attending, inputs: list[Any]) -> None:
    mark = torch._dynamo.maybe_mark_dynamic
    for pages in step.layers[0][:2]:
        mark(pages, 0)
    for batch in step.batches.values():
        mark(batch.table, [0, 1])
        for tensor in inputs:
            if isinstance(tensor, Tensor) and tensor.shape[:2] == (1, len(batch.table)):
                mark(tensor, 1)
