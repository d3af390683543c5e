"""A model as a decoder holds it: checked once, then given a fresh cache for each call."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from batchspec.cache.aligned import AlignedCache
from batchspec.cache.base import KVCache
from batchspec.cache.ragged import RaggedCache
from batchspec.errors import UnsupportedModelError
from batchspec.exact.audit import audit, structure
from batchspec.exact.mode import Invariant, run_under
from batchspec.model.attention import FOLDED
from batchspec.model.clone import clone, replaced_forward
from batchspec.model.compiled import CompiledModel, fingerprint, has_hooks
from batchspec.model.facts import ModelFacts
from batchspec.model.linears import use_linear_op
from batchspec.model.modes import autocast_dtypes, decoding
from batchspec.model.norms import fuse_norms
from batchspec.model.packed import RAGGED, PackedModel
from batchspec.model.survey import check_adapters, survey, survey_attention, unwrap
from batchspec.model.trial import Trial
from batchspec.stats import Meter
from specdec_kernels.backends import FAMILIES, load, select


@dataclass
class Runner:
    source: Any  # the caller's model, which is never changed
    layout: str
    backend: str
    exact: bool = False
    compile: bool = False

    def __post_init__(self) -> None:
        self.module = unwrap(self.source)
        # The CUDA backend has only the realign kernels.
        self._compute = self.backend if "attention" in FAMILIES.get(self.backend, ()) else "auto"
        self._checked: tuple[object, ModelFacts | None] = (None, None)
        self._spares: list[CompiledModel] = []
        self._lock = threading.Lock()
        self.is_ragged(self.facts())

    def facts(self) -> ModelFacts:
        """Checks the model again if its owner has since moved it, cast it or changed its attention."""
        check_adapters(self.source)
        module = self.module
        embeddings = module.get_input_embeddings().weight
        weights = (embeddings.device, embeddings.dtype, embeddings.shape, autocast_dtypes())
        state = (weights, module.config._attn_implementation, self.exact and structure(module))
        checked, facts = self._checked
        if facts is None or state != checked:
            try:
                facts = self._check()
            except UnsupportedModelError as error:
                raise UnsupportedModelError(f"{type(module).__name__} is not supported: {error}") from error
            self._checked = state, facts
        return facts

    def is_ragged(self, facts: ModelFacts) -> bool:
        reason = facts.why_not_ragged
        if not reason and (name := replaced_forward(self.module)):
            reason = f"the forward of {name} has been replaced"
        if reason and self._needs_ragged:
            asked = "exact=True" if self.exact else "compile=True" if self.compile else 'layout="ragged"'
            raise UnsupportedModelError(f"{type(self.module).__name__} does not support {asked}: {reason}")
        return not reason

    def new_cache(self, meter: Meter) -> KVCache:
        """The copy of the modules is made anew, so that it follows changes such as a switch of adapter."""
        facts = self.facts()
        if not self.is_ragged(facts):
            return self._aligned(facts, meter)
        if self.compile and not has_hooks(self.module):
            return RaggedCache(self._compiled(facts), meter)
        if self.compile:
            warnings.warn(f"{type(self.module).__name__} runs uncompiled while it has hooks", stacklevel=4)
        return self._ragged(facts, meter)

    @property
    def _needs_ragged(self) -> bool:
        return self.layout == "ragged" or self.exact

    def _aligned(self, facts: ModelFacts, meter: Meter) -> KVCache:
        folds = facts.drops_softcap and getattr(self.module, "_supports_attention_backend", False)
        module = clone(self.module, FOLDED if folds else None)
        if not autocast_dtypes():
            use_linear_op(module, self._compute, always=False)
            fuse_norms(module)
        return AlignedCache(facts, module, self.backend, meter)

    def _ragged(self, facts: ModelFacts, meter: Meter) -> KVCache:
        return RaggedCache(PackedModel(facts, self._packed_copy(), self._compute), meter)

    def _packed_copy(self, rows: int | None = None) -> nn.Module:
        module = clone(self.module, RAGGED)
        use_linear_op(module, self._compute, self.exact, rows)
        if self.exact:
            run_under(Invariant(self._compute), module)
        elif rows is None:  # the compiler fuses more
            fuse_norms(module)
        return module

    def _compiled(self, facts: ModelFacts) -> CompiledModel:
        """One that no other call is using. It outlives the call, unless the model has changed since."""
        current = fingerprint(self.module)
        with self._lock:
            self._spares = [s for s in self._spares if s.fingerprint == current and s.model is facts]
            if self._spares:
                return self._spares.pop()
        copies = self._packed_copy(), self._packed_copy(rows=8)
        # Fusing would round differently from the eager forwards of prefill.
        return CompiledModel(facts, *copies, self._compute, not self.exact, current, self._put_back)

    def _put_back(self, compiled: CompiledModel) -> None:
        self._spares.append(compiled)

    @decoding()
    def _check(self) -> ModelFacts:
        with _refusing():
            facts = survey(self.module)
        select(self.backend, "realign", facts.device)
        trial = Trial(facts, self.module)
        try:
            if self.layout == "aligned":
                raise UnsupportedModelError("the aligned layout was asked for")
            if autocast_dtypes():
                raise UnsupportedModelError("under autocast its keys and values have different dtypes")
            slow = select(self._compute, "attention", facts.device) is load("reference", "attention")
            if slow and self.backend == "auto" and not self._needs_ragged:
                raise UnsupportedModelError("its own attention is faster than the PyTorch reference")
            ragged = survey_attention(facts, self.module)
            if self.exact:
                audit(ragged, self.module, self._compute)
            trial.run(self._ragged(ragged, Meter(facts.device)))
            if self.compile and not has_hooks(self.module):
                trial.run(RaggedCache(self._compiled(ragged), Meter(facts.device)))
            return ragged
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model that was not written for packed input fails in ways of its own
            reason = str(error) if isinstance(error, UnsupportedModelError) else f"it raises {error!r}"
        with _refusing():
            trial.run(self._aligned(facts, Meter(facts.device)))
        return replace(facts, why_not_ragged=reason)


@contextmanager
def _refusing() -> Iterator[None]:
    """A model that cannot take our inputs fails in ways of its own."""
    try:
        yield
    except (UnsupportedModelError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnsupportedModelError(f"it raises {error!r}") from error
