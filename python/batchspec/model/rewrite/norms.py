"""Gives the RMS norms of a module copy two calls in place of eight. They are most of a layer's launches."""

import functools

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from batchspec.model.rewrite.code import has_code_of
from specdec_kernels.ops.linear import DTYPES


def fuse_norms(copy: nn.Module) -> None:
    """Replaces each norm whose code is Llama's to the letter, as it is in most families."""
    for module in copy.modules():
        weight = module._parameters.get("weight")
        if weight is None or weight.dtype not in DTYPES or "forward" in module.__dict__:
            continue
        if has_code_of(module, LlamaRMSNorm):
            module.forward = functools.partial(_norm, weight, module.__dict__["variance_epsilon"])


def _norm(weight: Tensor, epsilon: float, hidden_states: Tensor) -> Tensor:
    # The weight stays outside, so that values are rounded at the same places as in the original.
    return weight * torch.rms_norm(hidden_states, hidden_states.shape[-1:], None, epsilon)
