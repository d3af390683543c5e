"""Steady forwards on a few padded shapes, with compiled layers and, on a GPU, in CUDA graphs.

A model's layers are alike, so one compilation with a symbolic token count serves all layers and all shapes.
Only the CUDA graphs, which are cheap to record, are made per shape.
"""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import ModelFacts
from batchspec.model.packed import PackedModel, Step
from specdec_kernels import RaggedBatch
from specdec_kernels.transfer import upload

_STEADY = 16  # the most new tokens of a row in a steady forward
_WIDTH = 64  # columns of the page table, at least
_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process


def fingerprint(model: nn.Module) -> int:
    """Changes with the weights' addresses or a module's settings, as by a switch of adapter."""
    plain, standard = (bool, int, float, str, list, dict), vars(nn.Module())
    settings = [
        (name, repr(value))
        for module in model.modules()
        for name, value in vars(module).items()
        if type(value) in plain and name not in standard
    ]
    weights = [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]
    return hash((*settings, *weights, *map(id, model.modules())))


def has_hooks(model: nn.Module) -> bool:
    """Compiled layers would skip them: Dynamo does not guard on their absence, and a graph runs no Python."""
    everywhere = nn.modules.module._global_forward_pre_hooks or nn.modules.module._global_forward_hooks
    return bool(everywhere) or any(part._forward_pre_hooks or part._forward_hooks for part in model.modules())


@dataclass
class _Bucket:
    """The persistent inputs of one shape. Tokens and rows past the real ones belong to no sequence."""

    inputs: Tensor  # [3, size]: ids, positions, picks
    batches: dict[torch.device, RaggedBatch]
    graph: torch.cuda.CUDAGraph | None = None
    logits: Tensor | None = None


class CompiledModel(PackedModel):
    """Keeps its pages when closed, and hands itself to `put_back` for the next call."""

    def __init__(
        self,
        model: ModelFacts,
        module: nn.Module,
        steady_module: nn.Module,
        backend: str,
        fuse: bool,
        fingerprint: int,
        put_back: Callable[["CompiledModel"], None],
    ) -> None:
        super().__init__(model, module, backend)
        self.fingerprint = fingerprint
        self._steady_module = steady_module
        self._put_back = put_back
        self._buckets: dict[tuple[int, int], _Bucket] = {}
        devices = self._devices | {weight.device for weight in module.parameters()}
        # RoPE with a threshold reads the largest position on the host, which a capture forbids.
        self._graphs = devices == {model.device} and model.device.type == "cuda" and not model.past_max_length
        # One for good, since cuBLAS never frees the workspace that it takes for each stream.
        self._stream = torch.cuda.Stream(model.device) if self._graphs else None
        if fuse:
            _compile_layers(steady_module, len(model.attention))

    def grow(self, num_pages: int) -> None:
        self._buckets.clear()  # the graphs hold the old addresses
        super().grow(max(num_pages, 2))  # sizes 0 and 1 would each be compiled apart

    def close(self) -> None:
        self._put_back(self)

    def forward(self, ids: Tensor, positions: Tensor, picks: Tensor, batch: RaggedBatch) -> Tensor:
        """The logits are valid until the next forward."""
        if batch.most_new_tokens > _STEADY:
            return super().forward(ids, positions, picks, batch)
        rows, width = batch.table.shape
        shape = self._size(max(len(ids), len(picks))), max(_WIDTH, 1 << (width - 1).bit_length())
        bucket = self._buckets.get(shape) or self._buckets.setdefault(shape, self._new_bucket(*shape))
        bucket.inputs.zero_()
        for buffer, values in zip(bucket.inputs, (ids, positions, picks), strict=True):
            buffer[: len(values)] = values
        table = nn.functional.pad(batch.table, (0, shape[1] - width, 0, shape[0] - rows))
        table[rows:, 0] = len(ids)
        for device, persistent in bucket.batches.items():
            persistent.table.copy_(upload(table, device))

        all_ids, all_positions, all_picks = bucket.inputs
        run = functools.partial(
            self._logits, self._steady_module, all_ids, all_positions, all_picks, bucket.batches
        )
        if not self._graphs:
            return run()[: len(picks)]
        if bucket.graph is None:
            bucket.logits, bucket.graph = self._record(run)
        bucket.graph.replay()
        assert bucket.logits is not None
        return bucket.logits[: len(picks)]

    def _size(self, tokens: int) -> int:
        """Padding is nearly free on a GPU, so it gets two sizes to an octave and a CPU four."""
        step = max(1, (1 << (tokens - 1).bit_length()) // (4 if self._graphs else 8))
        return max(8 if self._graphs else 2, -(-tokens // step) * step)

    def _new_bucket(self, size: int, width: int) -> _Bucket:
        tables = (torch.zeros((size, width), dtype=torch.int32, device=device) for device in self._devices)
        # `RaggedBatch.plan` has checked the real counts. Constants keep them out of the compiler's guards.
        batches = {table.device: RaggedBatch(table, 0, _STEADY, 0) for table in tables}
        return _Bucket(torch.zeros((3, size), dtype=torch.int64, device=self.model.device), batches)

    def _record(self, run: Callable[[], Tensor]) -> tuple[Tensor, torch.cuda.CUDAGraph]:
        """`torch.cuda.graph` would also empty the allocator's cache, which is the caller's too."""
        run()  # compiles and loads what capture cannot. Writing the same keys and values again is harmless.
        # A pool dies with its last graph, such as one whose capture failed, and cannot be named again.
        pool = next((bucket.graph.pool() for bucket in self._buckets.values() if bucket.graph), None)
        with _undisturbed(), torch.cuda.device(self.model.device), torch.cuda.stream(self._stream):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                return run(), graph
            finally:
                graph.capture_end()


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A capture fails if the garbage collector destroys a graph meanwhile, such as a dropped decoder's."""
    with _CAPTURING:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


def _call_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _compile_layers(module: nn.Module, count: int) -> None:
    layers = [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    if len(layers) != count or any("forward" in vars(layer) for layer in layers):
        raise UnsupportedModelError("it is not a plain stack of layers that each attend once")
    # Dynamo limits recompilations per code object. With one of its own, no model uses up another's.
    own_copy = FunctionType(_call_layer.__code__.replace(), globals())
    compiled = torch.compile(own_copy, fullgraph=True)
    for layer in layers:
        layer.forward = functools.partial(_run_layer, compiled, layer)


def _run_layer(
    compiled: Callable[..., Any], layer: nn.Module, *args: Any, batchspec_step: Step, **kwargs: Any
) -> Any:
    """Gives the layer a step of its own, so that the compiled code cannot tell one layer from another."""
    whole = batchspec_step
    step = Step([whole.layers[whole.calls]], whole.batches, whole.backend, whole.drops_softcap)
    if not whole.calls or step.layers[0][2] != whole.layers[whole.calls - 1][2]:  # it may be compiled now
        _mark_sizes(step, tree_leaves((args, kwargs)))
    whole.calls += 1
    result = compiled(layer, args, kwargs | {"batchspec_step": step})
    step.check_done()
    return result


def _mark_sizes(step: Step, inputs: list[Any]) -> None:
    mark = torch._dynamo.maybe_mark_dynamic
    for pages in step.layers[0][:2]:
        mark(pages, 0)
    for batch in step.batches.values():
        mark(batch.table, [0, 1])
        for tensor in inputs:
            if isinstance(tensor, Tensor) and tensor.shape[:2] == (1, len(batch.table)):
                mark(tensor, 1)
