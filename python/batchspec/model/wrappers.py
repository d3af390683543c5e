"""The transformers model inside the caller's object, and what its wrappers and hooks need of us."""

import contextlib

import torch
from torch import nn
from transformers import PreTrainedModel

from batchspec import hf_private
from batchspec.errors import UnsupportedModelError

_PER_CALL = ("adapter_names", "alora_offsets")  # what PEFT's hooks hold for the length of one `generate`


def unwrap(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside `torch.compile` and PEFT wrappers. Adapters live in its layers."""
    if isinstance(model, PreTrainedModel):
        return model
    if "_orig_mod" in getattr(model, "_modules", ()):
        return unwrap(model.get_submodule("_orig_mod"))
    if hasattr(model, "peft_config"):
        base = getattr(model, "get_base_model", None)
        return unwrap(base() if base else model.get_submodule("base_model.model"))
    raise TypeError(f"expected a transformers model, not {type(model).__name__}")


def check_adapters(model: nn.Module) -> None:
    """Refuses the adapters that need their wrapper's forward, and those that are chosen row by row."""
    for config in (adapters := getattr(model, "peft_config", {})).values():
        per_token = not config.is_prompt_learning and not getattr(config, "alora_invocation_tokens", None)
        if not per_token or config.peft_type in ("XLORA", "POLY", "ADAPTION_PROMPT"):
            raise UnsupportedModelError(f"{type(config).__name__} adapts more than one token at a time")
    if adapters and _per_call_hooks(model):
        raise UnsupportedModelError("adapter_names is not supported, because a decoder regroups the rows")


def drop_per_call_hooks(model: nn.Module) -> None:
    """Removes the hooks of PEFT's current `generate`, which it leaves on for good if that raises."""
    for module, key in _per_call_hooks(model):
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)


def finish_loading(model: PreTrainedModel) -> None:
    """Runs the model itself once, if it has hooks that run before a forward.

    Such a hook may finish the model and then remove itself, as compressed-tensors' does. On our copy it
    would leave the model unfinished for good.
    """
    before = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
    if not all(map(hf_private.is_idle_hook, before)):
        device = model.get_input_embeddings().weight.device
        ids = torch.zeros((1, 1), dtype=torch.int64, device="cpu" if device.type == "meta" else device)
        generators = torch.random.fork_rng([device] if device.type == "cuda" else [])  # for dropout
        with contextlib.suppress(Exception), torch.no_grad(), generators:  # a probe will meet its error too
            model(input_ids=ids)


def _per_call_hooks(model: nn.Module) -> list[tuple[nn.Module, int]]:
    return [
        (module, key)
        for module in model.modules()
        for key, hook in module._forward_pre_hooks.items()
        if any(name in getattr(hook, "keywords", ()) for name in _PER_CALL)
    ]
