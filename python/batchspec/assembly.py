"""Chooses a decoder's parts from its arguments, and puts them together for each engine."""

import functools
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

from torch import nn

from batchspec import loading
from batchspec.cache.base import STEADY
from batchspec.cache.meter import Meter
from batchspec.drafters.heads.head import Head
from batchspec.drafters.heads.load import as_head
from batchspec.drafters.heads.source import HeadSource
from batchspec.drafters.model import ModelProposer
from batchspec.drafters.ngram import NgramDrafter
from batchspec.drafters.proposer import DraftCost, Proposer
from batchspec.drafters.protocol import Drafter, DrafterProposer
from batchspec.engine.draft_length import DraftLength
from batchspec.engine.forcing import Forcing
from batchspec.engine.loop import Loop
from batchspec.engine.scheduler import EqSpec, ExSpec, Scheduler
from batchspec.engine.tally import FixedLength, LengthPolicy
from batchspec.model.facts import ModelFacts
from batchspec.model.probe.survey import unwrap
from batchspec.model.quantized import QuantizedModel
from batchspec.model.source import Model
from batchspec.options import Options
from batchspec.runtime.workspace import Workspace
from batchspec.sampling.sampler import Sampler
from batchspec.stats import Stats

OpenProposer = Callable[[ModelFacts, Workspace, Meter, Sampler], Proposer]  # the facts are the target's


class Assembly:
    def __init__(self, target: Any, draft: Any, tokenizer: Any, options: Options) -> None:
        self._options = options
        self._quantization = None if options.num_draft_tokens == 0 else options.draft_quantization
        head, layout = as_head(draft, unwrap(target)), "ragged" if options.compile else options.layout
        taps = head.taps if head and options.num_draft_tokens else ()
        self.target = self._model(Model, "target", target, layout, options.exact, taps)
        self.draft: Model | None = None
        self._open_proposer, cost = self._proposer(head or draft, tokenizer)
        self.lengths: LengthPolicy
        device = self.target.facts().device.type
        if draft is None or options.num_draft_tokens == 0:
            self._open_proposer, self.lengths = _nothing, FixedLength(0, device)
        elif options.num_draft_tokens != "auto":
            self.lengths = FixedLength(int(options.num_draft_tokens), device)
        elif self.target.is_tensor_parallel:
            raise ValueError(
                "tensor parallelism needs a fixed num_draft_tokens: each rank would choose its own"
            )
        else:
            self.lengths = self._automatic_length(cost, device)
        self._graph_failures: dict[str, str] = {}
        self._idle: deque[Workspace] = deque(maxlen=1)

    def scheduler(self, facts: ModelFacts) -> Scheduler:
        size, sort = self._options.batch_size, self._options.sort_by_length
        if self._options.schedule == "eqspec":
            return EqSpec(size, size, sort)
        # Rows that wait for others of their length gain nothing in the ragged layout.
        default = 2 * size if self.target.why_not_ragged(facts) else size
        return ExSpec(size, self._options.window or default, sort)

    def open(self, stats: Stats) -> Loop:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self._graph_failures, required=self._options.cuda_graphs is True)
        facts = self.target.facts()
        meter = Meter(facts.device, workspace.queue, stats)
        cache, runner = self.target.open(facts, workspace, meter)
        sampler = Sampler(runner.graphs, self._options.backend, self._options.exact)
        forcing = Forcing(self.lengths.target, most=STEADY - 1 if self._options.num_draft_tokens else 0)
        proposer = self._open_proposer(facts, workspace, meter, sampler)
        return Loop(cache, runner, proposer, sampler, forcing, meter, workspace)

    def put_back(self, loop: Loop) -> None:
        loop.workspace.watched.clear()
        self._idle.append(loop.workspace)

    def release_memory(self) -> None:
        self._idle.clear()
        self._graph_failures.clear()

    def _automatic_length(self, cost: DraftCost, device: str) -> DraftLength:
        if device != "cpu" and (draft := self.draft) and draft.why_not_graphs(draft.facts()):
            # Launching its kernels then takes longer than reading its weights.
            modules = [len(list(model.module.modules())) for model in (draft, self.target)]
            cost = cost._replace(share=max(cost.share, modules[0] / modules[1]))
        return DraftLength(cost, device)

    def _model(
        self, kind: Any, name: str, source: Any, layout: str, exact: bool = False, taps: tuple[int, ...] = ()
    ) -> Model:
        given = self._options
        shared = given.compile, given.cuda_graphs, given.prefix_sharing
        model: Model = kind(name, source, layout, given.backend, exact, *shared, taps)
        return model

    def _proposer(self, draft: Any, tokenizer: Any) -> tuple[OpenProposer, DraftCost]:
        if draft is None:
            return _nothing, DraftCost()
        if isinstance(draft, Head):
            source = HeadSource(draft, self.target, self._quantization)
            return source.open, source.cost
        if isinstance(draft, Drafter):
            return lambda *_: DrafterProposer(draft), DraftCost(per_token=False)
        if isinstance(draft, str):
            if draft != "ngram":
                raise ValueError(
                    f'draft={draft!r} is not "ngram" or "mtp"; Decoder.from_pretrained loads models by name'
                )
            return lambda *_: DrafterProposer(NgramDrafter()), DraftCost(per_token=False)
        if not isinstance(draft, nn.Module):
            raise TypeError(f'draft must be a model, "ngram", a Drafter or None, not {type(draft).__name__}')

        # A draft's rounding cannot reach the output, so it needs neither `exact` nor the target's layout.
        layout, target = "aligned" if self._options.layout == "aligned" else "auto", self.target
        required = self._quantization == "int8"
        # A copy of the target would be large.
        rounds = required or (self._quantization and unwrap(draft) is not target.module)
        kind = functools.partial(QuantizedModel, required=required) if rounds else Model
        model = self.draft = self._model(kind, "draft", draft, layout)
        if difference := loading.tokenizer_difference(target.module, model.module, tokenizer):
            warnings.warn(f"few drafts will be accepted: {difference}", stacklevel=4)

        def open_model(facts: ModelFacts, workspace: Workspace, meter: Meter, sampler: Sampler) -> Proposer:
            cache, runner = model.open(model.facts(), workspace, meter)
            return ModelProposer(cache, runner, sampler.guess, sampler.foregone, facts.vocab_size)

        share = model.module.num_parameters() / target.module.num_parameters()
        if isinstance(model, QuantizedModel) and not model.why_not_int8():
            share /= target.module.dtype.itemsize
        return open_model, DraftCost(share)


def _nothing(*_: object) -> Proposer:
    return Proposer()
