"""A model that has been probed: it makes the cache and the forward of its layout."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from transformers import PreTrainedModel

from batchspec import hf_private
from batchspec.cache.aligned import AlignedCache
from batchspec.cache.base import KVCache
from batchspec.cache.memory import Memory
from batchspec.cache.meter import Meter
from batchspec.cache.ragged import RaggedCache
from batchspec.cache.recurrent import RecurrentAlignedCache, RecurrentRaggedCache
from batchspec.errors import UnsupportedModelError
from batchspec.exact.mode import Invariant
from batchspec.model.facts import ModelFacts
from batchspec.model.forward.left_padded import LeftPaddedForward
from batchspec.model.forward.packed import PackedForward
from batchspec.model.forward.protocol import Forward
from batchspec.model.modes import autocast_dtypes
from batchspec.model.rewrite import fusions
from batchspec.model.rewrite.passes import Rewrite
from batchspec.model.weights.layer import QuantizedLayer
from specdec_kernels.backends import FAMILIES


@dataclass(frozen=True)
class ModelOptions:
    """What a decoder asks of one of its models."""

    name: str  # "target" or "draft", for messages and graphs
    layout: str
    backend: str
    exact: bool = False
    compile: bool = False
    cuda_graphs: bool | str = False
    prefix_sharing: bool = False
    taps: tuple[int, ...] = ()  # the hidden states that a head reads
    quantization: str | None = None  # of a private copy of its weights: a format, or "auto"
    may_lag: bool = False  # its graphs may go on with a weight that is replaced while an engine is open
    merges: bool = False  # projections, where kernels are fused. That copies weights and rounds otherwise.

    @property
    def compute_backend(self) -> str:
        """The backend for all but realignment, which alone the CUDA backend has."""
        return self.backend if "attention" in FAMILIES.get(self.backend, ()) else "auto"

    @property
    def needs_ragged(self) -> bool:
        return self.layout == "ragged" or self.exact


@dataclass(frozen=True)
class Model:
    module: PreTrainedModel  # the caller's, which is never changed
    options: ModelOptions
    facts: ModelFacts
    layers: Mapping[str, QuantizedLayer] = field(default_factory=dict)  # in place of the module's, by name

    def aligned(self, reason: str) -> "Model":
        """The model in the aligned layout. Raises instead, if an option needs the ragged one."""
        if self.options.needs_ragged:
            options = self.options
            asked = (
                "exact=True" if options.exact else "compile=True" if options.compile else 'layout="ragged"'
            )
            raise UnsupportedModelError(f"{type(self.module).__name__} does not support {asked}: {reason}")
        return replace(self, facts=replace(self.facts, why_not_ragged=reason))

    def cache(
        self, memory: Memory, meter: Meter, bucket: Callable[[int], int] | None = None, replays: bool = False
    ) -> KVCache:
        facts, options = self.facts, self.options
        common = facts, memory, meter, options.prefix_sharing, bucket
        if facts.states and facts.why_not_ragged:
            return RecurrentAlignedCache(
                *common,
                heads=facts.aligned_heads,
                backend=options.backend,
                states=facts.states,
                state_backend=options.compute_backend,
            )
        if facts.states:  # a prompt changes the state as it goes, so it cannot run twice, as a capture needs
            return RecurrentRaggedCache(
                *common, heads=facts.ragged_heads, states=facts.states, state_backend=options.compute_backend
            )
        if facts.why_not_ragged:
            return AlignedCache(*common, heads=facts.aligned_heads, backend=options.backend)
        # "batched_mm" copies experts for each token: gigabytes, which the graphs' pool would never give back.
        pads_prompts = replays and not hf_private.experts(self.module, "batched_mm")
        return RaggedCache(*common, heads=facts.ragged_heads, pads_prompts=pads_prompts)

    def forward(self, replays: bool = False) -> Forward:
        """A forward on a new copy of the modules. `replays` says that graphs will capture it."""
        if not self.facts.why_not_ragged:
            return PackedForward(self.facts, self.module, self.rewrite(replays))
        return LeftPaddedForward(self.facts, self.module, self.rewrite(replays))

    def rewrite(self, replays: bool = False) -> Rewrite:
        """What the passes should do to a copy."""
        options, device = self.options, self.facts.device
        # A launch from Python costs more than the ops that it saves, except for the many of `exact`.
        fused = (options.exact or replays) and fusions.has_fused_kernels(options.compute_backend, device)
        return Rewrite(
            options.compute_backend,
            device,
            layers=self.layers,
            keeps_ops=bool(autocast_dtypes()),
            invariant=Invariant(options.compute_backend) if options.exact else None,
            whole_layers=not replays,
            fused=fused,
            merged=fused and options.merges,
        )
