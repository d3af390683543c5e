"""The caller's model as a decoder holds it: checked once, then opened for each call."""

import functools
import logging
import warnings
from dataclasses import dataclass, replace
from typing import Any

from batchspec import hf_private
from batchspec.cache.base import KVCache, few_sizes, padded_size
from batchspec.cache.memory import Memory
from batchspec.cache.meter import Meter
from batchspec.cache.queue import Queue
from batchspec.errors import UnsupportedModelError
from batchspec.model.builder import Builder
from batchspec.model.facts import ModelFacts
from batchspec.model.modes import autocast_dtypes, decoding
from batchspec.model.probe.audit import audit, structure
from batchspec.model.probe.layout import LayoutCheck, refusing
from batchspec.model.probe.survey import check_adapters, survey, survey_attention
from batchspec.model.rewrite.clone import replaced_forward
from batchspec.model.rewrite.merged import weight_versions
from batchspec.runtime.graphs import Eager
from batchspec.runtime.runner import Forward, Runner
from batchspec.runtime.workspace import Watch, Workspace, fingerprint, hooks
from batchspec.stats import Stats
from specdec_kernels.backends import is_before_ampere, load, select

_log = logging.getLogger("batchspec")


@dataclass(eq=False)
class Model(Builder):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._checked: tuple[object, ModelFacts | None] = (None, None)
        facts = self.facts()
        self.why_not_ragged(facts)
        self.why_not_graphs(facts)

    def facts(self) -> ModelFacts:
        """Checks the model again if its owner has since moved it, cast it or changed its attention."""
        check_adapters(self.source)
        module = self.module
        embeddings = module.get_input_embeddings().weight
        weights = (embeddings.device, embeddings.dtype, embeddings.shape, autocast_dtypes())
        kernels = hf_private.attention_name(module.config), hf_private.experts_name(module.config)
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

    def open(self, facts: ModelFacts, workspace: Workspace, meter: Meter) -> tuple[KVCache, Runner]:
        """The copy of the modules is made anew after any change, such as a switch of adapter."""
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
            workspace.watched.append(Watch(self.module))
        else:
            forward, memory = make(), Memory()
        pad = None
        if replays or compiles:
            pad = few_sizes if replays and ragged else padded_size if replays else _many_sizes
        graphs = workspace.graphs(facts.device) if replays else workspace.eager(facts.device)
        return self._cache(facts, ragged, memory, meter, pad, replays), Runner(self.name, forward, graphs)

    @property
    def _needs_ragged(self) -> bool:
        return self.layout == "ragged" or self.exact

    @decoding()
    def _check(self) -> ModelFacts:
        with refusing():
            facts = survey(self.module)
        select(self.backend, "realign", facts.device)
        check, self._compiled = LayoutCheck(facts, self.module), None
        try:
            facts = self._check_ragged(facts, check)
        except UnsupportedModelError as error:
            facts = replace(facts, why_not_ragged=str(error))
            self._try(check, facts, self._forward(facts, ragged=False))
            if self.layout == "auto":
                _log.warning("%s gets the aligned layout: %s", type(self.module).__name__, error)
        if reason := self._needs_python(facts):
            return replace(facts, why_not_graphs=reason)
        try:
            self._try(check, facts, self._forward(facts, not facts.why_not_ragged), few_sizes, True)
        except UnsupportedModelError as error:
            _log.warning("%s runs without CUDA graphs: %s", type(self.module).__name__, error)
            return replace(facts, why_not_graphs=str(error))
        return facts

    def _check_ragged(self, facts: ModelFacts, check: LayoutCheck) -> ModelFacts:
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
        self._try(check, facts, self._forward(facts, ragged=True))
        self._try_compiling(check, facts)
        return facts

    def _try_compiling(self, check: LayoutCheck, facts: ModelFacts) -> None:
        if self.compile and not hooks(self.module) and not facts.states:
            forward = self._forward(facts, ragged=True, compiles=True)
            self._try(check, facts, forward, _many_sizes)
            self._compiled = fingerprint(self.module), forward

    def _try(
        self, check: LayoutCheck, facts: ModelFacts, forward: Forward, pad: Any = None, graphs: bool = False
    ) -> None:
        meter = Meter(facts.device, Queue(), Stats())
        cache = self._cache(facts, not facts.why_not_ragged, Memory(), meter, pad)
        check.run(cache, Runner(self.name, forward, Eager(facts.device, queue=meter.queue)), graphs)


def _many_sizes(tokens: int) -> int:
    """For compiled forwards without graphs, as on a CPU, where padding costs its arithmetic."""
    return max(2, padded_size(tokens, per_octave=4))
