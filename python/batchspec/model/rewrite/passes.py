"""Makes a private copy of a model, and rewires it by one ordered list of passes.

A pass leaves alone any module whose `forward` an earlier one has replaced, so the order sets their rank.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import nn

from batchspec.exact.mode import Invariant, run_under
from batchspec.model.rewrite.clone import clone, free_forward
from batchspec.model.rewrite.fusions import fuse
from batchspec.model.rewrite.intercept import call_with, intercept_text_model
from batchspec.model.rewrite.layers import run_layers_whole
from batchspec.model.rewrite.linears import use_linear_op
from batchspec.model.rewrite.masks import leave_masks_unread
from batchspec.model.rewrite.merged import merge_projections
from batchspec.model.rewrite.norms import fuse_norms
from batchspec.model.rewrite.qkv import fuse_qkv
from batchspec.model.rewrite.state import Mixers
from batchspec.model.rewrite.taps import Taps
from batchspec.model.weights.layer import QuantizedLayer

_M = TypeVar("_M", bound=nn.Module)
_COMPILED_ROWS = 8  # compiled code cannot choose a product's kernel at each call, so it does for this many


@dataclass(frozen=True)
class Rewrite:
    """What a copy is for."""

    backend: str
    device: torch.device
    attention: str | None = None  # the registered function that it calls, if not the model's own
    layers: Mapping[str, QuantizedLayer] = field(default_factory=dict)  # in place of its own, by name
    left_padded: bool = False
    keeps_ops: bool = False  # autocast must see torch's own ops
    invariant: Invariant | None = None  # the mode of `exact`
    whole_layers: bool = False
    fused: bool = False
    merged: bool = False
    compiled: bool = False
    mixers: Mixers | None = None
    taps: Taps | None = None
    text_keywords: dict[str, object] | None = (
        None  # which the next call of a multimodal model's text model takes
    )


def _quantized_layers(copy: nn.Module, how: Rewrite) -> None:
    """Hooks and adapters stay around the layers that take over."""
    for name, module in copy.named_modules() if how.layers else ():
        if name in how.layers and (slot := free_forward(module)):
            vars(module)[slot] = how.layers[name].forward


def _whole_layers(copy: nn.Module, how: Rewrite) -> None:
    if how.whole_layers and not (how.left_padded or how.keeps_ops or how.invariant or how.compiled):
        run_layers_whole(copy, how.backend, how.device)


def _masks(copy: nn.Module, how: Rewrite) -> None:
    if how.left_padded:
        leave_masks_unread(copy)


def _linears(copy: nn.Module, how: Rewrite) -> None:
    if not how.keeps_ops:
        use_linear_op(copy, how.backend, how.invariant is not None, _COMPILED_ROWS if how.compiled else None)


def _exact(copy: nn.Module, how: Rewrite) -> None:
    if how.invariant:
        run_under(how.invariant, copy)


def _fusions(copy: nn.Module, how: Rewrite) -> None:
    if how.fused and not (how.keeps_ops or how.compiled):  # the compiler fuses more
        blocks = fuse(copy, how.backend, how.device)
        merge_projections(blocks if how.merged else [])
        if not how.invariant:  # the batch's size decides which kernel runs
            fuse_qkv(blocks, how.backend)


def _norms(copy: nn.Module, how: Rewrite) -> None:
    if not (how.keeps_ops or how.compiled or how.invariant):
        fuse_norms(copy)


def _state(copy: nn.Module, how: Rewrite) -> None:
    if how.mixers:
        how.mixers.serve(copy)


def _taps(copy: nn.Module, how: Rewrite) -> None:
    if how.taps:
        how.taps.attach(copy)


def _text_keywords(copy: nn.Module, how: Rewrite) -> None:
    if how.text_keywords is not None and getattr(copy.config, "image_token_id", None) is not None:
        intercept_text_model(copy, functools.partial(call_with, how.text_keywords))


PASSES = (
    _quantized_layers,
    _whole_layers,
    _masks,
    _linears,
    _exact,
    _fusions,
    _norms,
    _state,
    _taps,
    _text_keywords,
)


def rewrite(model: _M, how: Rewrite) -> _M:
    copy = clone(model, how.attention)
    for apply in PASSES:
        apply(copy, how)
    return copy
