"""A private copy of a model's module tree. It shares every weight and hook, and can be rewired freely."""

import copy
import functools
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar, cast

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from batchspec import hf_private

_M = TypeVar("_M", bound=nn.Module)


def clone(model: _M, attention: str | None = None) -> _M:
    """Copies the modules, in evaluation mode. The copy calls any attention function that is named."""
    modules: dict[int, nn.Module] = {}
    configs: dict[int, PreTrainedConfig] = {}

    def copy_config(config: PreTrainedConfig) -> PreTrainedConfig:
        if id(config) not in configs:
            copied = configs[id(config)] = copy.copy(config)
            hf_private.set_attention(copied, attention)
            if vars(copied).get("use_bidirectional_attention") == "vision":
                copied.use_bidirectional_attention = None  # Gemma's masks then hold no table of image tokens
            for name in config.sub_configs:
                if isinstance(part := getattr(config, name, None), PreTrainedConfig):
                    setattr(copied, name, copy_config(part))
        return configs[id(config)]

    def copy_module(module: nn.Module) -> nn.Module:
        if id(module) not in modules:
            copied = modules[id(module)] = object.__new__(type(module))
            state = copied.__dict__
            state.update(module.__dict__, training=False)
            state.pop("_compiled_call_impl", None)
            # A forward may replace a tensor, as rescaling RoPE and offloading do.
            state.update(_parameters=copy.copy(module._parameters), _buffers=copy.copy(module._buffers))
            if isinstance(module, PreTrainedModel):  # this check would wait for the device
                state["warn_if_padding_and_no_attention_mask"] = _no_padding
            state["_modules"] = {
                name: None if child is None else copy_module(child) for name, child in module._modules.items()
            }
            for name in ("forward", "_old_forward"):  # accelerate's hooks set these
                if name in state:
                    state[name] = _rebind(state[name], module, copied) or state[name]
            if attention and isinstance(state.get("config"), PreTrainedConfig):
                state["config"] = copy_config(state["config"])
        return modules[id(module)]

    return cast(_M, copy_module(model))


def replaced_forward(model: nn.Module) -> str | None:
    """A module whose `forward` is tied to the original, so that it would skip a copy's rewiring."""
    for name, module in model.named_modules():
        for key in ("forward", "_old_forward"):
            if (
                key in module.__dict__
                and module._modules
                and not _rebind(module.__dict__[key], module, module)
            ):
                return name or type(module).__name__
    return None


def free_forward(module: nn.Module) -> str | None:
    """The attribute that holds the layer's own forward; None if that has already been replaced."""
    if "_hf_hook" in vars(module):  # accelerate's hooks have moved it
        return "_old_forward" if getattr(module._old_forward, "__self__", None) is module else None
    return None if "forward" in vars(module) else "forward"


def with_globals(function: Any, names: Mapping[str, object]) -> Any:
    """A copy in which these global names mean something else, inside copies of its decorators."""
    scope, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        changed = CellType(with_globals(inner, names))
        cells = cells and tuple(changed if cell.cell_contents is inner else cell for cell in cells)
    else:
        scope = scope | names
    copied = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied


def _no_padding(input_ids: object, attention_mask: object) -> None:
    """Warns of nothing: input without a mask is packed, and a pad id in it is a token like any other."""


def _rebind(function: object, old: nn.Module, new: nn.Module) -> Callable[..., object] | None:
    """The function as one of the new module; None if it would still reach the old."""
    if isinstance(function, MethodType) and function.__self__ is old:
        # A closure that holds a bound method of the original would still call into it.
        cells = [cell.cell_contents for cell in getattr(function.__func__, "__closure__", None) or ()]
        tied = any(cell is old or getattr(cell, "__self__", None) is old for cell in cells)
        return None if tied else MethodType(function.__func__, new)
    if isinstance(function, functools.partial) and function.args and function.args[0] is old:
        return functools.partial(function.func, new, *function.args[1:], **function.keywords)
    return None
