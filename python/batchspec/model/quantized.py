"""A draft model that, on a CPU, runs from a private int8 copy of its weights."""

import logging
import threading
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Parameter

from batchspec.cache.base import KVCache
from batchspec.cache.memory import Memory
from batchspec.cache.meter import Meter
from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import ModelFacts
from batchspec.model.forward.native import StackedForward
from batchspec.model.modes import decoding
from batchspec.model.probe.layout import LayoutCheck
from batchspec.model.source import Model
from batchspec.model.weights.int8 import Int8Copy
from batchspec.runtime.capture import CAPTURES
from batchspec.runtime.runner import Runner
from batchspec.runtime.workspace import Workspace, fingerprint, hooks
from specdec_kernels.backends import why_unusable

_log = logging.getLogger("batchspec")


def why_not_int8(model: Model, device: torch.device, required: bool) -> str | None:
    """For a draft on that device, with this model's settings. Raises instead, if int8 is required."""
    if device.type != "cpu":
        if required:
            raise ValueError(f'draft_quantization="int8" needs a draft on the CPU, not on {device}')
        return f"it is on {device}"
    if required:
        return None
    if model.compute_backend not in ("auto", "cpu") or why_unusable("cpu"):
        return "only the cpu backend makes that faster"
    return "graphs replay it" if model.cuda_graphs and device.type in CAPTURES else None


class _Variant(Model):
    """A plain `Model` that takes over another's settings, and is not checked again."""

    known: ModelFacts

    def __init__(self, model: Model, **changes: Any) -> None:
        vars(self).update(vars(model), _stacked=None, _rounded=None, **changes)

    def facts(self) -> ModelFacts:
        return self.known


@dataclass(eq=False)
class QuantizedModel(Model):
    """Its forward is one native call where a check allows, and otherwise its own, on int8 linear layers."""

    required: bool = field(kw_only=True)  # if not, it runs as it is wherever int8 would not be faster

    def __post_init__(self) -> None:
        self.why_not_stacked: str | None = None
        self._copy: Int8Copy | None = None
        self._lock = threading.Lock()
        # What serves calls, beside the version of the model that it was made from.
        self._stacked: tuple[object, StackedForward | None] = None, None
        self._rounded: tuple[object, Model] | None = None
        super().__post_init__()
        if not self.why_not_int8():
            self._prepare(self.facts())

    def open(self, facts: ModelFacts, workspace: Workspace, meter: Meter) -> tuple[KVCache, Runner]:
        if self.why_not_int8():
            self._copy, self._stacked, self._rounded = None, (None, None), None
            return super().open(facts, workspace, meter)
        if isinstance(way := self._prepare(facts), Model):
            return way.open(facts, workspace, meter)
        runner = Runner(self.name, way, workspace.eager(facts.device))
        return self._cache(facts, True, Memory(), meter, None), runner

    def why_not_int8(self) -> str | None:
        device = self.module.get_input_embeddings().weight.device
        return why_not_int8(self, device, self.required)

    def _check(self) -> ModelFacts:
        """The model's own weights never run, so compiling for them would be a waste."""
        return super()._check() if self.why_not_int8() else _Variant(self, compile=False)._check()

    @decoding()
    def _prepare(self, facts: ModelFacts) -> StackedForward | Model:
        with self._lock:
            copy = self._copy = self._copy or Int8Copy(self.compute_backend)
            copy.follow(self.module)
            if self.required and not copy.layers:
                raise ValueError('draft_quantization="int8" needs linear layers in fp32, fp16 or bf16')
            version = facts, fingerprint(self.module), hooks(self.module), list(copy.layers.values())
            norms = (
                p for p in self.module.parameters() if p.dim() == 1 and p.is_cpu and type(p) is Parameter
            )
            contents = copy.contents(norms), [layer.made_from for layer in copy.layers.values()]
            if self._stacked[0] != (version, contents):
                self._stacked = (version, contents), self._stack(facts, copy)
            if stacked := self._stacked[1]:
                return stacked
            if not self._rounded or self._rounded[0] != version:
                self._rounded = version, self._on_int8_layers(facts, copy)
            return self._rounded[1]

    def _stack(self, facts: ModelFacts, copy: Int8Copy) -> StackedForward | None:
        try:
            if self.why_not_ragged(facts):
                raise UnsupportedModelError("its layout is aligned")
            if self._has_live_hooks() or any("forward" in vars(part) for part in self.module.modules()):
                raise UnsupportedModelError("it has hooks")
            stacked, rounded = (
                StackedForward.of(facts, self.module, copy),
                _Variant(self, module=copy.clone(self.module), known=facts),
            )
            stacked.check(facts, self._forward(facts, ragged=True), rounded._forward(facts, ragged=True))
        except UnsupportedModelError as error:
            self.why_not_stacked = str(error)
            return None
        self.why_not_stacked = None
        return stacked

    def _on_int8_layers(self, facts: ModelFacts, copy: Int8Copy) -> Model:
        model = _Variant(self, module=copy.clone(self.module), known=facts)
        if self.compile and not self.why_not_ragged(facts):
            try:
                # A last bit that differs can tip an input over to the next code.
                model._try_compiling(LayoutCheck(facts, model.module, tolerance=0.15), facts)
            except UnsupportedModelError as error:
                _log.warning("%s runs uncompiled: %s", type(self.module).__name__, error)
                model.compile = False
        return model
