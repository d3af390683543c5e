"""A head as a decoder holds it: opened as a proposer for each engine."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch

from batchspec.cache.base import few_sizes
from batchspec.cache.memory import Memory
from batchspec.cache.meter import Meter
from batchspec.drafters.heads.block import BlockProposer
from batchspec.drafters.heads.chain import ChainProposer
from batchspec.drafters.heads.dflash import DFlash
from batchspec.drafters.heads.head import Head, place_of
from batchspec.drafters.heads.proposer import HeadCache
from batchspec.drafters.proposer import DraftCost, Proposer
from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import ModelFacts
from batchspec.model.forward.packed import RAGGED
from batchspec.model.quantized import why_not_int8
from batchspec.model.rewrite.fusions import fuse, has_fused_kernels
from batchspec.model.rewrite.linears import use_linear_op
from batchspec.model.rewrite.norms import fuse_norms
from batchspec.model.source import Model
from batchspec.model.weights.int8 import Int8Copy
from batchspec.runtime.graphs import Eager, Graphs
from batchspec.runtime.workspace import Workspace, fingerprint
from specdec_kernels.backends import load, select


@dataclass
class HeadSource:
    head: Head
    target: Model
    quantization: str | None = None

    def __post_init__(self) -> None:
        if self.target.cuda_graphs is True and self._attends_on_host():
            raise UnsupportedModelError(
                "cuda_graphs=True cannot serve the draft: the reference attention reads values on the host"
            )
        self._int8 = Int8Copy(self.target.compute_backend)
        if self._quantizes():
            self._int8.follow(self.head.borrowing(self.target.module))

    @property
    def cost(self) -> DraftCost:
        share = _weights_read(self.head.borrowing(self.target.module)) / self.target.module.num_parameters()
        if self._quantizes():
            share /= self.target.module.dtype.itemsize
        if isinstance(self.head, DFlash):
            return DraftCost(share, self.head.block_size - 1, per_token=False)
        return DraftCost(share)

    def open(self, facts: ModelFacts, workspace: Workspace, meter: Meter, sampler: Any) -> Proposer:
        """The head follows its target to another device or dtype, and is replayed if the target is."""
        target, place = self.target.module, place_of(self.target.module)
        if place != ((keys := self.head.attention[0].keys).device, keys.dtype):
            self.head = copy.deepcopy(self.head).to(*place)
        graphs: Eager = sampler.graphs
        if replays := isinstance(graphs, Graphs) and not self._quantizes() and not self._attends_on_host():
            parts = self.head, target.get_input_embeddings(), target.get_output_embeddings()
            version = tuple(map(fingerprint, parts))
            network, memory = workspace.keep("draft", version, lambda: self._network(place[0], replays))
        else:
            network, memory, graphs = self._network(place[0], replays), Memory(), workspace.eager(place[0])
        kind = BlockProposer if isinstance(self.head, DFlash) else ChainProposer
        cache = HeadCache(
            *(replace(facts, device=place[0]), memory, meter),
            *(self.target.prefix_sharing and not facts.states, few_sizes if replays else None),
            heads=[heads for layer in network.attention for heads in (layer.keys, layer.values)],
            lookahead=kind.lookahead,
        )
        return kind(network, cache, graphs, sampler.guess, self.target.compute_backend)

    def _attends_on_host(self) -> bool:
        """An aligned target can be replayed without a native attention kernel, but a head cannot."""
        kernels = select(self.target.compute_backend, "attention", place_of(self.target.module)[0])
        return kernels is load("reference", "attention")

    def _quantizes(self) -> bool:
        device, required = place_of(self.target.module)[0], self.quantization == "int8"
        return bool(self.quantization) and not why_not_int8(self.target, device, required)

    def _network(self, device: torch.device, replays: bool) -> Any:
        network, backend = self.head.borrowing(self.target.module, RAGGED), self.target.compute_backend
        if self._quantizes():
            self._int8.follow(network)
            network = self._int8.clone(network)
        use_linear_op(network, backend, always=False)
        if replays and has_fused_kernels(backend, device):
            fuse(network, backend, device)
        fuse_norms(network)
        return network


def _weights_read(network: Any) -> int:
    return sum(
        weight.numel()
        for part in network.children()
        if part is not network.embed_tokens
        for weight in part.parameters()
    )
