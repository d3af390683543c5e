"""The caller's model as a decoder holds it: looked at for each engine, and probed again if it changed."""

import logging
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from torch import nn

from batchspec import signals
from batchspec.cache.buckets import bucket, compile_bucket, graph_bucket
from batchspec.cache.memory import Memory
from batchspec.cache.meter import Meter
from batchspec.errors import UnsupportedModelError
from batchspec.model.changes import Derived, Snapshot
from batchspec.model.forward.native import MostlyNative
from batchspec.model.forward.protocol import Forward
from batchspec.model.model import Model, ModelOptions
from batchspec.model.modes import decoding
from batchspec.model.probe.batch import check_batch
from batchspec.model.probe.images import probe_images
from batchspec.model.probe.native import native_forward
from batchspec.model.probe.verdict import probe
from batchspec.model.rewrite.clone import replaced_forward
from batchspec.model.vision import ModelInputs, Vision
from batchspec.model.weights.copy import QuantizedCopy
from batchspec.model.weights.formats import FORMATS
from batchspec.model.weights.packed import packed_tensors
from batchspec.model.wrappers import check_adapters, finish_loading, unwrap
from batchspec.runtime.compiled import CompiledForward
from batchspec.runtime.eligibility import why_not_graphs, why_not_quantized
from batchspec.runtime.runner import Runner
from batchspec.runtime.step import Executor
from batchspec.runtime.workspace import Workspace

_log = logging.getLogger("batchspec")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Prepared:
    """A model as it is now, and how its forwards are to run."""

    model: Model
    snapshot: Snapshot
    why_not_quantized: str | None
    native: Forward | str  # or why not
    why_not_graphs: str | None
    compiled: Callable[[], Forward] | None
    vision: Derived[Vision | str]  # or why not; the source's own

    def see(self, sample: Callable[[], ModelInputs]) -> Vision:
        """How the model takes images. It is probed on the sample when it first meets one."""

        def probe() -> Vision | str:
            with signals.Held(), decoding():
                return _or_why_not(probe_images, self.model, self.model.forward(), sample)

        if isinstance(found := self.vision.get((self.snapshot.kind, self.model.facts), probe), str):
            raise UnsupportedModelError(f"{type(self.model.module).__name__} cannot be given images: {found}")
        return found

    def open(self, workspace: Workspace, meter: Meter) -> Runner:
        model, name, device = self.model, self.model.options.name, self.model.facts.device
        replays = not self.why_not_graphs and name not in workspace.failures
        if replays or self.compiled:
            merged = self.snapshot.contents if model.rewrite(replays).merged else None
            basis = replays, bool(self.compiled), model.facts, model.layers, merged
            make = self.compiled or (lambda: model.forward(replays))
            if model.options.may_lag:
                self.snapshot.pin()
            forward, memory = workspace.keep(name, self.snapshot, basis, make)
            buckets = (
                compile_bucket if not replays else bucket if model.facts.why_not_ragged else graph_bucket
            )
            cache = model.cache(memory, meter, buckets, replays)
        else:  # a new copy sees every change, such as a switch of adapter
            forward = (
                model.forward() if isinstance(self.native, str) else MostlyNative(self.native, model.forward)
            )
            cache = model.cache(Memory(), meter)
        executor = workspace.graphs(device) if replays else Executor(device)
        return Runner(name, cache, forward, executor)


class ModelSource:
    def __init__(self, source: nn.Module, options: ModelOptions) -> None:
        self.source, self.module, self.options = source, unwrap(source), options
        self._lock = threading.Lock()
        self._probed = Derived[Model]()
        self._native = Derived[Forward | str]()
        self._graph_check, self._compile_check = Derived[str | None](), Derived[str | None]()
        self._vision = Derived[Vision | str]()
        self._copy: QuantizedCopy | None = None
        self._checked_forward: tuple[object, Forward] | None = None  # compiled for a check, and still unused
        with signals.Held():
            finish_loading(self.module)
        self.prepare()

    def prepare(self) -> Prepared:
        """Takes a snapshot of the model, and makes again whatever rests on a part that has changed."""
        with signals.Held(), self._lock, decoding():
            check_adapters(self.source)
            options, device = self.options, self.module.get_input_embeddings().weight.device
            not_quantized = why_not_quantized(options, device)
            copies = not not_quantized or (options.merges and options.cuda_graphs)
            is_packed = bool(packed_tensors(self.module))
            backend = options.compute_backend if copies or is_packed else None
            snapshot = Snapshot(
                self.module, exact=options.exact, checksum_backend=backend, matrices=bool(copies)
            )

            model = self._probed.get(snapshot.kind, lambda: probe(self.module, options))
            if not model.facts.why_not_ragged and (name := replaced_forward(self.module)):
                model = model.aligned(f"the forward of {name} has been replaced")
            why_floats = None if is_packed else not_quantized
            if why_floats:
                self._copy, self._native = None, Derived()
            else:
                model = self._quantized(model, snapshot, None if not_quantized else options.quantization)
            basis = snapshot.kind, snapshot.wiring, snapshot.hooks, snapshot.contents
            native = why_floats or self._native.get(
                basis, lambda: _or_why_not(native_forward, model, snapshot)
            )
            compiled = self._compiled(model, snapshot) if isinstance(native, str) else None
            return Prepared(
                model,
                snapshot,
                not_quantized,
                native,
                self._why_not_graphs(model, snapshot),
                compiled,
                self._vision,
            )

    def _quantized(self, model: Model, snapshot: Snapshot, format: str | None) -> Model:
        if self._copy is None or self._copy.format != format:
            self._copy = QuantizedCopy(format, self.options.compute_backend)
        layers = self._copy.follow(self.module, snapshot)
        if not layers and format in FORMATS:
            raise ValueError(f'draft_quantization="{format}" needs linear layers in fp32, fp16 or bf16')
        return replace(model, layers=layers)

    def _why_not_graphs(self, model: Model, snapshot: Snapshot) -> str | None:
        """The reason that it runs eagerly, if it does. Raises instead, if graphs were asked for."""

        def check() -> str | None:
            if reason := _or_why_not(check_batch, model, None, graph_bucket, True):
                _log.warning("%s runs without CUDA graphs: %s", type(self.module).__name__, reason)
            return reason

        reason = why_not_graphs(model)
        if not reason and snapshot.has_live_hooks:
            reason = "it has hooks, and a graph runs no Python"
        reason = reason or self._graph_check.get((snapshot.kind, model.facts), check)
        if reason and self.options.cuda_graphs is True:
            raise UnsupportedModelError(f"cuda_graphs=True cannot serve the {self.options.name}: {reason}")
        return reason

    def _compiled(self, model: Model, snapshot: Snapshot) -> Callable[[], Forward] | None:
        """What makes its compiled forward, if it gets one. A target that fails the check is refused."""
        options, name = self.options, type(self.module).__name__
        # Fusing would round otherwise than the eager forwards of prefill, which `exact` forbids.
        if not options.compile or options.exact or model.facts.why_not_ragged or model.facts.states:
            return None
        if snapshot.hooks:
            warnings.warn(f"{name} runs uncompiled while it has hooks", stacklevel=5)
            return None
        basis = snapshot.kind, snapshot.wiring, model.layers

        def check() -> None:
            check_batch(model, forward := CompiledForward(model), compile_bucket)
            self._checked_forward = basis, forward

        def make() -> Forward:
            with self._lock:
                checked, self._checked_forward = self._checked_forward, None
            return checked[1] if checked and checked[0] == basis else CompiledForward(model)

        if reason := self._compile_check.get((snapshot.kind, bool(model.layers)), lambda: _or_why_not(check)):
            if options.needs_ragged:
                raise UnsupportedModelError(f"{name} does not support compile=True: {reason}")
            warnings.warn(f"{name} runs uncompiled: {reason}", stacklevel=5)
        return None if reason else make


def _or_why_not(function: Callable[..., _T], *arguments: object) -> _T | str:
    try:
        return function(*arguments)
    except UnsupportedModelError as error:
        return str(error)
