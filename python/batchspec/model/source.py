"""The caller's model as a decoder holds it: checked once, then opened for each call."""

import functools
import logging
import warnings
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from batchspec.cache.aligned import AlignedCache
from batchspec.cache.base import KVCache
from batchspec.cache.memory import Memory
from batchspec.cache.ragged import RaggedCache
from batchspec.cache.recurrent import RecurrentAlignedCache, RecurrentRaggedCache
from batchspec.errors import UnsupportedModelError
from batchspec.exact.audit import audit, structure
from batchspec.exact.mode import Invariant, run_under
from batchspec.hf import private
from batchspec.model.attention import FOLDED
from batchspec.model.capture import CAPTURES
from batchspec.model.clone import clone, replaced_forward
from batchspec.model.compiled import compile_layers
from batchspec.model.facts import ModelFacts
from batchspec.model.fusions import fuse, has_fused_kernels
from batchspec.model.graphs import Eager, padded_size
from batchspec.model.left_padded import LeftPaddedForward
from batchspec.model.linears import use_linear_op
from batchspec.model.merged import merge_projections, weight_versions
from batchspec.model.mixers import with_state
from batchspec.model.modes import autocast_dtypes, decoding
from batchspec.model.norms import fuse_norms
from batchspec.model.packed import RAGGED, PackedForward
from batchspec.model.runner import Forward, Runner
from batchspec.model.survey import check_adapters, survey, survey_attention, unwrap
from batchspec.model.taps import tapped
from batchspec.model.trial import LayoutTrial, refusing
from batchspec.model.workspace import Workspace, fingerprint, hooks
from batchspec.stats import Meter
from specdec_kernels.backends import FAMILIES, is_before_ampere, load, select

_log = logging.getLogger("batchspec")


@dataclass(eq=False)
class Model:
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
        self._checked: tuple[object, ModelFacts | None] = (None, None)
        self._compiled: tuple[object, Forward] | None = None  # by the trial, for the first call
        facts = self.facts()
        self.why_not_ragged(facts)
        self.why_not_graphs(facts)

    def facts(self) -> ModelFacts:
        """Checks the model again if its owner has since moved it, cast it or changed its attention."""
        check_adapters(self.source)
        module = self.module
        embeddings = module.get_input_embeddings().weight
        weights = (embeddings.device, embeddings.dtype, embeddings.shape, autocast_dtypes())
        kernels = private.attention_name(module.config), private.experts_name(module.config)
        state = (weights, kernels, self.exact and structure(module))
        checked, facts = self._checked
        if facts is None or state != checked:
            try:
                facts = self._check()
            except UnsupportedModelError as error:
                raise UnsupportedModelError(f"{type(module).__name__} is not supported: {error}") from error
            self._checked = state, facts
        return facts

    def why_not_ragged(self, facts: ModelFacts) -> str | None:
        """Raises instead, if an option needs the ragged layout."""
        reason = facts.why_not_ragged
        if not reason and (name := replaced_forward(self.module)):
            reason = f"the forward of {name} has been replaced"
        if reason and self._needs_ragged:
            asked = "exact=True" if self.exact else "compile=True" if self.compile else 'layout="ragged"'
            raise UnsupportedModelError(f"{type(self.module).__name__} does not support {asked}: {reason}")
        return reason

    def why_not_graphs(self, facts: ModelFacts) -> str | None:
        """Raises instead, if graphs were asked for."""
        reason = facts.why_not_graphs or self._needs_python(facts)
        if not reason and self._has_live_hooks():
            reason = "it has hooks, and a graph runs no Python"
        if reason and self.cuda_graphs is True:
            raise UnsupportedModelError(f"cuda_graphs=True cannot serve the {self.name}: {reason}")
        return reason

    def open(self, workspace: Workspace, meter: Meter) -> tuple[KVCache, Runner]:
        """The copy of the modules is made anew after any change, such as a switch of adapter."""
        facts = self.facts()
        ragged = not self.why_not_ragged(facts)
        replays = not self.why_not_graphs(facts) and self.name not in workspace.failures
        compiles = self.compile and ragged and not facts.states and not hooks(self.module)
        if self.compile and ragged and hooks(self.module):
            warnings.warn(f"{type(self.module).__name__} runs uncompiled while it has hooks", stacklevel=5)
        make = functools.partial(self._forward, facts, ragged, compiles)
        if replays or compiles:
            version: tuple[object, ...] = fingerprint(self.module), facts.attention, ragged, replays
            if self._merges(facts):
                version += (weight_versions(self.module),)
            forward, memory = workspace.keep(self.name, version, make)
        else:
            forward, memory = make(), Memory()
        pad = None
        if replays or compiles:  # padding is nearly free on a GPU, so a CPU gets more sizes
            pad = _few_sizes if replays and ragged else padded_size if replays else _many_sizes
        graphs = workspace.graphs(facts.device) if replays else Eager(facts.device)
        return self._cache(facts, ragged, memory, meter, pad), Runner(self.name, forward, graphs)

    @property
    def _needs_ragged(self) -> bool:
        return self.layout == "ragged" or self.exact

    def _has_live_hooks(self) -> bool:
        return not all(map(private.is_idle_hook, hooks(self.module)))

    def _needs_python(self, facts: ModelFacts) -> str | None:
        """What rules graphs out without a forward."""
        if self.cuda_graphs is False:
            return "they are turned off"
        if facts.device.type not in CAPTURES:
            return f"it is on the {facts.device.type}"
        if {weight.device for weight in self.module.parameters()} != {facts.device}:
            return "it is spread over several devices"
        if (getattr(self.module, "tp_size", None) or 1) > 1:
            return "it is tensor-parallel"
        if autocast_dtypes():
            return "autocast is on"
        for family in ["attention"] * (not facts.why_not_ragged) + ["state"] * bool(facts.states):
            if select(self.compute_backend, family, facts.device) is load("reference", family):
                return f"the PyTorch reference for {family} reads lengths on the host"
        # Such a table takes the last column for the newest token. The trial is too short to see its window.
        if facts.why_not_ragged and any(
            t.dim() == 4 and t.shape[2] == t.shape[3] for t in self.module.buffers()
        ):
            return "it keeps a mask of its own, which a padded cache would mislead"
        for name, part in self.module.named_modules():
            if name and "forward" in vars(part) and not private.has_hub_kernel(part):
                return f"the forward of {name} has been replaced"
        return None

    def _cache(self, facts: ModelFacts, ragged: bool, memory: Memory, meter: Meter, pad: Any) -> KVCache:
        common = facts, memory, meter, self.prefix_sharing, pad
        layout: dict[str, Any] = {"heads": facts.ragged_heads}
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
            folds = facts.drops_softcap and private.takes_attention_functions(self.module)
            module = clone(self.module, FOLDED if folds else None)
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

    @decoding()
    def _check(self) -> ModelFacts:
        with refusing():
            facts = survey(self.module)
        select(self.backend, "realign", facts.device)
        trial, self._compiled = LayoutTrial(facts, self.module), None
        try:
            facts = self._check_ragged(facts, trial)
        except UnsupportedModelError as error:
            facts = replace(facts, why_not_ragged=str(error))
            self._try(trial, facts, self._forward(facts, ragged=False))
            if self.layout == "auto":
                _log.warning("%s gets the aligned layout: %s", type(self.module).__name__, error)
        if reason := self._needs_python(facts):
            return replace(facts, why_not_graphs=reason)
        try:
            self._try(trial, facts, self._forward(facts, not facts.why_not_ragged), _few_sizes, True)
        except UnsupportedModelError as error:
            _log.warning("%s runs without CUDA graphs: %s", type(self.module).__name__, error)
            return replace(facts, why_not_graphs=str(error))
        return facts

    def _check_ragged(self, facts: ModelFacts, trial: LayoutTrial) -> ModelFacts:
        if self.layout == "aligned":
            raise UnsupportedModelError("the aligned layout was asked for")
        if self.compile and self._needs_ragged and facts.states:
            raise UnsupportedModelError("layers with recurrent state are not compiled")
        if autocast_dtypes():
            raise UnsupportedModelError("under autocast its keys and values have different dtypes")
        if is_before_ampere(facts.device) and not self._needs_ragged:
            raise UnsupportedModelError("below sm_80 the ragged attention kernel spills its registers")
        slow = select(self.compute_backend, "attention", facts.device) is load("reference", "attention")
        if slow and self.backend == "auto" and not self._needs_ragged:
            raise UnsupportedModelError("its own attention is faster than the PyTorch reference")
        with refusing():
            facts = survey_attention(facts, self.module)
        if self.exact:
            with refusing(only_its_own=True):
                audit(facts, self.module, self.compute_backend)
        self._try(trial, facts, self._forward(facts, ragged=True))
        self._try_compiling(trial, facts)
        return facts

    def _try_compiling(self, trial: LayoutTrial, facts: ModelFacts) -> None:
        if self.compile and not hooks(self.module) and not facts.states:
            forward = self._forward(facts, ragged=True, compiles=True)
            self._try(trial, facts, forward, _many_sizes)
            self._compiled = fingerprint(self.module), forward

    def _try(
        self, trial: LayoutTrial, facts: ModelFacts, forward: Forward, pad: Any = None, graphs: bool = False
    ) -> None:
        cache = self._cache(facts, not facts.why_not_ragged, Memory(), Meter(facts.device), pad)
        trial.run(cache, Runner(self.name, forward, Eager(facts.device)), graphs)


def _few_sizes(tokens: int) -> int:
    return max(8, padded_size(tokens))


def _many_sizes(tokens: int) -> int:
    return max(2, padded_size(tokens, per_octave=4))
