"""What rules graphs or a quantised copy out for a model, as far as no forward is needed to tell."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from batchspec import hf_private
from batchspec.model.model import Model, ModelOptions
from batchspec.model.modes import autocast_dtypes
from batchspec.model.probe.screen import why_not_grouped
from batchspec.runtime.capture import CAPTURES
from specdec_kernels.backends import load, select, why_unusable


def is_tensor_parallel(module: PreTrainedModel) -> bool:
    return (getattr(module, "tp_size", None) or 1) > 1


def why_not_graphs(model: Model) -> str | None:
    module, facts = model.module, model.facts
    if model.options.cuda_graphs is False:
        return "they are turned off"
    if facts.device.type not in CAPTURES:
        return f"it is on the {facts.device.type}"
    if model.layers:
        return "it runs from a quantised copy"
    if {weight.device for weight in module.parameters()} != {facts.device}:
        return "it is spread over several devices"
    if is_tensor_parallel(module):
        return "it is tensor-parallel"
    if autocast_dtypes():
        return "autocast is on"
    for family in ["attention"] * (not facts.why_not_ragged) + ["state"] * bool(facts.states):
        if select(model.options.compute_backend, family, facts.device) is load("reference", family):
            return f"the PyTorch reference for {family} reads lengths on the host"
    # A probe's few tokens get "batched_mm". Where grouping reads on the host, so would any capture.
    for part in hf_private.experts(module, "auto"):
        weight = max(part.parameters(), key=Tensor.numel)
        if weight.itemsize > 1 and (reason := why_not_grouped(weight)):  # FP8 has a kernel of its own
            return reason
    # Such a table takes the last column for the newest token. No probe is long enough to see its window.
    if facts.why_not_ragged and any(t.dim() == 4 and t.shape[2] == t.shape[3] for t in module.buffers()):
        return "it keeps a mask of its own, which a padded cache would mislead"
    for name, part in module.named_modules():
        if name and "forward" in vars(part) and not hf_private.has_hub_kernel(part):
            return f"the forward of {name} has been replaced"
    return None


def why_not_quantized(options: ModelOptions, device: torch.device) -> str | None:
    """Why a draft on this device runs from its own weights. Raises instead, if a format was asked for."""
    if options.quantization is None:
        return "it is turned off"
    if options.quantization != "auto":
        if device.type != "cpu":
            asked = f'draft_quantization="{options.quantization}"'
            raise ValueError(f"{asked} needs a draft on the CPU, not on {device}")
        return None
    if device.type != "cpu":
        return f"it is on {device}"
    if options.compute_backend not in ("auto", "cpu") or why_unusable("cpu"):
        return "only the cpu backend makes that faster"
    return "graphs replay it" if options.cuda_graphs and device.type in CAPTURES else None
