"""A head as a decoder holds it: opened as a proposer for each engine."""

import copy
import threading
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from batchspec.cache.buckets import graph_bucket
from batchspec.cache.memory import Memory
from batchspec.drafters.heads.block import BlockProposer
from batchspec.drafters.heads.chain import ChainProposer
from batchspec.drafters.heads.dflash import DFlash
from batchspec.drafters.heads.head import Head, place_of
from batchspec.drafters.heads.proposer import HeadCache
from batchspec.drafters.proposer import DraftCost, Lent, Proposer
from batchspec.errors import UnsupportedModelError
from batchspec.model.changes import Snapshot
from batchspec.model.forward.packed import RAGGED
from batchspec.model.model import ModelOptions
from batchspec.model.rewrite import fusions
from batchspec.model.rewrite.passes import Rewrite, rewrite
from batchspec.model.weights.copy import QuantizedCopy, bytes_per_weight
from batchspec.runtime.eligibility import why_not_quantized
from batchspec.runtime.graphs import Graphs
from batchspec.runtime.step import Executor
from specdec_kernels.backends import load, select


class HeadSource:
    """The head follows its target to another device or dtype, and is replayed if the target is."""

    def __init__(self, head: Head, target: PreTrainedModel, options: ModelOptions) -> None:
        self._head, self._target, self._options = head, target, options
        self._backend, device = options.compute_backend, place_of(target)[0]
        self._copy, self._lock = (
            QuantizedCopy(options.quantization or "auto", self._backend),
            threading.Lock(),
        )
        if options.cuda_graphs is True and self._attends_on_host(device):
            raise UnsupportedModelError(
                "cuda_graphs=True cannot serve the draft: the reference attention reads values on the host"
            )
        if not why_not_quantized(options, device):
            self._network(device, self._snapshot(quantized=True), replays=False)

    @property
    def cost(self) -> DraftCost:
        network = self._head.borrowing(self._target)
        parts = (part for part in network.children() if part is not network.embed_tokens)
        share = (
            sum(weight.numel() for part in parts for weight in part.parameters())
            / self._target.num_parameters()
        )
        device, dtype = place_of(self._target)
        share *= dtype.itemsize if why_not_quantized(self._options, device) else 1
        share /= bytes_per_weight(self._target)
        if isinstance(self._head, DFlash):
            return DraftCost(share, self._head.block_size - 1, per_token=False)
        return DraftCost(share)

    def open(self, lent: Lent) -> Proposer:
        target, workspace, sampler = lent.target, lent.workspace, lent.sampler
        device, dtype = place_of(self._target)
        if (device, dtype) != ((keys := self._head.attention[0].keys).device, keys.dtype):
            self._head = copy.deepcopy(self._head).to(device, dtype)
        snapshot = self._snapshot(quantized := not why_not_quantized(self._options, device))
        executor = sampler.executor
        if replays := isinstance(executor, Graphs) and not quantized and not self._attends_on_host(device):
            network, memory = workspace.keep(
                "draft", snapshot, None, lambda: self._network(device, snapshot, True)
            )
        else:
            network, memory, executor = self._network(device, snapshot, False), Memory(), Executor(device)
        kind = BlockProposer if isinstance(self._head, DFlash) else ChainProposer
        cache = HeadCache(
            *(replace(target, device=device), memory, lent.meter),
            *(self._options.prefix_sharing and not target.states, graph_bucket if replays else None),
            heads=[heads for layer in network.attention for heads in (layer.keys, layer.values)],
            lookahead=kind.lookahead,
        )
        return kind(network, cache, executor, sampler, self._backend)

    def _attends_on_host(self, device: torch.device) -> bool:
        """Whether it lacks a native attention kernel. An aligned target can be replayed without one."""
        return select(self._backend, "attention", device) is load("reference", "attention")

    def _snapshot(self, quantized: bool) -> Snapshot:
        borrowed = self._target.get_input_embeddings(), self._target.get_output_embeddings()
        return Snapshot(self._head, *borrowed, checksum_backend=self._backend if quantized else None)

    def _network(self, device: torch.device, snapshot: Snapshot, replays: bool) -> Head:
        network = self._head.borrowing(self._target)
        with self._lock:
            layers = self._copy.follow(network, snapshot) if snapshot.contents else {}
        fused = replays and fusions.has_fused_kernels(self._backend, device)
        return rewrite(network, Rewrite(self._backend, device, RAGGED, layers, fused=fused))
