"""Makes caches for a model, and forwards on private copies of its modules."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from batchspec import hf_private
from batchspec.cache.aligned import AlignedCache
from batchspec.cache.base import KVCache
from batchspec.cache.memory import Memory
from batchspec.cache.meter import Meter
from batchspec.cache.ragged import RaggedCache
from batchspec.cache.recurrent import RecurrentAlignedCache, RecurrentRaggedCache
from batchspec.exact.mode import Invariant, run_under
from batchspec.model.facts import ModelFacts
from batchspec.model.forward.left_padded import LeftPaddedForward
from batchspec.model.forward.packed import RAGGED, PackedForward
from batchspec.model.modes import autocast_dtypes
from batchspec.model.probe.attention import FOLDED
from batchspec.model.probe.survey import unwrap
from batchspec.model.rewrite.clone import clone
from batchspec.model.rewrite.fusions import fuse, has_fused_kernels
from batchspec.model.rewrite.linears import use_linear_op
from batchspec.model.rewrite.masks import leave_masks_unread
from batchspec.model.rewrite.merged import merge_projections
from batchspec.model.rewrite.norms import fuse_norms
from batchspec.model.rewrite.state import with_state
from batchspec.model.rewrite.taps import tapped
from batchspec.runtime.capture import CAPTURES, why_not_grouped
from batchspec.runtime.compiled import compile_layers
from batchspec.runtime.runner import Forward
from batchspec.runtime.workspace import fingerprint, hooks
from specdec_kernels.backends import FAMILIES, load, select


@dataclass(eq=False)
class Builder:
    name: str  # "target" or "draft"
    source: Any  # which is never changed
    layout: str
    backend: str
    exact: bool = False
    compile: bool = False
    cuda_graphs: bool | str = False
    prefix_sharing: bool = False
    taps: tuple[int, ...] = ()  # the hidden states that a head reads

    def __post_init__(self) -> None:
        self.module = unwrap(self.source)
        # The CUDA backend has only the realign kernels.
        self.compute_backend = self.backend if "attention" in FAMILIES.get(self.backend, ()) else "auto"
        self._compiled: tuple[object, Forward] | None = None  # by the layout check, for the first call

    @property
    def is_tensor_parallel(self) -> bool:
        return (getattr(self.module, "tp_size", None) or 1) > 1

    def _has_live_hooks(self) -> bool:
        return not all(map(hf_private.is_idle_hook, hooks(self.module)))

    def _needs_python(self, facts: ModelFacts) -> str | None:
        """What rules graphs out without a forward."""
        if self.cuda_graphs is False:
            return "they are turned off"
        if facts.device.type not in CAPTURES:
            return f"it is on the {facts.device.type}"
        if {weight.device for weight in self.module.parameters()} != {facts.device}:
            return "it is spread over several devices"
        if self.is_tensor_parallel:
            return "it is tensor-parallel"
        if autocast_dtypes():
            return "autocast is on"
        for family in ["attention"] * (not facts.why_not_ragged) + ["state"] * bool(facts.states):
            if select(self.compute_backend, family, facts.device) is load("reference", family):
                return f"the PyTorch reference for {family} reads lengths on the host"
        # A check's few tokens get "batched_mm". Where grouping reads on the host, so would any capture.
        for part in hf_private.experts(self.module, "auto"):
            weight = max(part.parameters(), key=Tensor.numel)
            if weight.itemsize > 1 and (reason := why_not_grouped(weight)):  # FP8 has a kernel of its own
                return reason
        # Such a table takes the last column for the newest token. No check is long enough to see its window.
        if facts.why_not_ragged and any(
            t.dim() == 4 and t.shape[2] == t.shape[3] for t in self.module.buffers()
        ):
            return "it keeps a mask of its own, which a padded cache would mislead"
        for name, part in self.module.named_modules():
            if name and "forward" in vars(part) and not hf_private.has_hub_kernel(part):
                return f"the forward of {name} has been replaced"
        return None

    def _cache(
        self, facts: ModelFacts, ragged: bool, memory: Memory, meter: Meter, pad: Any, replays: bool = False
    ) -> KVCache:
        common = facts, memory, meter, self.prefix_sharing, pad
        # A prompt changes recurrent state as it goes, so it could not run twice, as a capture needs.
        # "batched_mm" copies experts for each token: gigabytes, which the graphs' pool would never give back.
        pads_prompts = replays and not facts.states and not hf_private.experts(self.module, "batched_mm")
        layout: dict[str, Any] = {"heads": facts.ragged_heads, "pads_prompts": pads_prompts}
        if not ragged:
            layout = {"heads": facts.aligned_heads, "backend": self.backend}
        if not facts.states:
            return (RaggedCache if ragged else AlignedCache)(*common, **layout)
        kind = RecurrentRaggedCache if ragged else RecurrentAlignedCache
        return kind(*common, **layout, states=facts.states, state_backend=self.compute_backend)

    def _forward(self, facts: ModelFacts, ragged: bool, compiles: bool = False) -> Forward:
        forward = self._layout_forward(facts, ragged, compiles)
        return with_state(forward, forward.module, self.compute_backend) if facts.states else forward

    def _layout_forward(self, facts: ModelFacts, ragged: bool, compiles: bool) -> Any:
        if not ragged:
            folds = facts.drops_softcap and hf_private.takes_attention_functions(self.module)
            module = clone(self.module, FOLDED if folds else None)
            leave_masks_unread(module)
            if not autocast_dtypes():
                use_linear_op(module, self.compute_backend, always=False)
                self._fuse(module, facts)
            return tapped(LeftPaddedForward(facts, module), self.taps)
        if not compiles:
            return tapped(PackedForward(facts, self._packed_copy(facts), self.compute_backend), self.taps)
        compiled, self._compiled = self._compiled, None
        if compiled and compiled[0] == fingerprint(self.module):
            return compiled[1]
        steady = self._packed_copy(facts, rows=8)
        if not self.exact:  # fusing would round differently from the eager forwards of prefill
            compile_layers(steady, len(facts.attention))
        return tapped(PackedForward(facts, self._packed_copy(facts), self.compute_backend, steady), self.taps)

    def _packed_copy(self, facts: ModelFacts, rows: int | None = None) -> nn.Module:
        module = clone(self.module, RAGGED)
        use_linear_op(module, self.compute_backend, self.exact, rows)
        if self.exact:
            run_under(Invariant(self.compute_backend), module)
        if self.exact or rows is None:  # the compiler fuses more
            self._fuse(module, facts)
        return module

    def _fuse(self, module: nn.Module, facts: ModelFacts) -> None:
        if self._has_fused_kernels(facts):
            blocks = fuse(module, self.compute_backend, facts.device)
            merge_projections(blocks if self._merges(facts) else [])
        if not self.exact:
            fuse_norms(module)

    def _has_fused_kernels(self, facts: ModelFacts) -> bool:
        """A launch from Python costs more than the ops that it saves, except for the many of `exact`."""
        replays = not (facts.why_not_graphs or self._needs_python(facts) or self._has_live_hooks())
        return (self.exact or replays) and has_fused_kernels(self.compute_backend, facts.device)

    def _merges(self, facts: ModelFacts) -> bool:
        return self.name == "draft" and not self.compile and self._has_fused_kernels(facts)
