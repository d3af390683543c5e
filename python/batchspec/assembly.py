"""Holds a decoder's lasting parts, and puts an engine together from them."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Protocol

from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from batchspec.cache.batch import MAX_DECODE_TOKENS
from batchspec.cache.meter import Meter
from batchspec.drafters.heads.load import as_head
from batchspec.drafters.proposer import Lent, NoDraft
from batchspec.drafting import as_used, choose_draft
from batchspec.engine.budget import Budget
from batchspec.engine.core import EngineCore
from batchspec.engine.draft_length import DraftLength
from batchspec.engine.forcing import Forcing
from batchspec.engine.loop import Amender, Committer, Loop
from batchspec.engine.scheduler import AllAtOnce, EqSpec, ExSpec, Scheduler
from batchspec.engine.tally import FixedLength, Tally
from batchspec.model.facts import ModelFacts
from batchspec.model.model import ModelOptions
from batchspec.model.wrappers import unwrap
from batchspec.options import Options
from batchspec.requests.images import ImageReader
from batchspec.requests.intake import Intake
from batchspec.requests.reader import Reader
from batchspec.runtime.eligibility import is_tensor_parallel
from batchspec.runtime.source import ModelSource, Prepared
from batchspec.runtime.workspace import Workspace
from batchspec.sampling.sampler import Sampler
from batchspec.stats import Stats


class Steering(Amender, Committer, Protocol):
    """Takes over a loop's choice of tokens, for all of an engine's rows as one batch."""


class Assembly:
    def __init__(
        self,
        target: nn.Module,
        draft: object,
        tokenizer: PreTrainedTokenizerBase | None,
        processor: Callable[[], ProcessorMixin],
        options: Options,
        draft_tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        self.options, self.processor = options, processor
        head, layout = as_head(draft, unwrap(target)), "ragged" if options.compile else options.layout
        taps = head.taps if head and options.num_draft_tokens else ()
        shared = options.compile, options.cuda_graphs, options.prefix_sharing
        self.target = ModelSource(
            target, ModelOptions("target", layout, options.backend, options.exact, *shared, taps)
        )
        self.draft = choose_draft(head or draft, self.target, options, tokenizer, draft_tokenizer)
        self.lengths = self._lengths()
        self._intake = Intake(self.target.module, tokenizer)
        self._budget = Budget(options.kv_budget)
        self._graph_failures: dict[str, str] = {}
        self._idle: deque[Workspace] = deque(maxlen=1)

    def engine(
        self, settings: Mapping[str, object], count: int | None = None, steering: Steering | None = None
    ) -> EngineCore:
        """An engine whose requests default to these settings. `count` is that of its prompts, if known."""
        target, stats = self.target.prepare(), Stats()
        facts = target.model.facts
        images = ImageReader(self.processor, target.see, apart=not self.options.exact)
        read = Reader(self._intake, facts, self.target.source.generation_config, dict(settings), images)
        if count is not None and isinstance(read.seeds, list | tuple) and len(read.seeds) != count:
            raise ValueError(f"seed has {len(read.seeds)} entries for {count} prompts")
        return EngineCore(
            self._open(target, stats, steering),
            lambda: self._open(self.target.prepare(), stats, steering),
            self._put_back,
            AllAtOnce() if steering else self._scheduler(facts),
            Tally(self.lengths),
            self._budget.claim(facts.device),
            read,
        )

    def release_memory(self) -> None:
        self._idle.clear()
        self._graph_failures.clear()

    def _open(self, target: Prepared, stats: Stats, steering: Steering | None) -> Loop:
        options, facts = self.options, target.model.facts
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self._graph_failures, required=options.cuda_graphs is True)
        meter = Meter(facts.device, stats)
        runner = target.open(workspace, meter)
        sampler = Sampler(runner.executor, options.backend, options.exact)
        forcing = Forcing(self.lengths.target, most=MAX_DECODE_TOKENS - 1 if options.num_draft_tokens else 0)
        proposer = as_used(self.draft, options).open(Lent(facts, runner.cache, workspace, sampler))
        return Loop(
            runner, proposer, steering or forcing, steering or sampler, meter, workspace, options.exact
        )

    def _put_back(self, loop: Loop) -> None:
        loop.workspace.trim()
        self._idle.append(loop.workspace)

    def _scheduler(self, facts: ModelFacts) -> Scheduler:
        size, sort = self.options.batch_size, self.options.sort_by_length
        if self.options.schedule == "eqspec":
            return EqSpec(size, size, sort)
        # Rows that wait for others of their length gain nothing in the ragged layout.
        return ExSpec(size, self.options.window or (2 * size if facts.why_not_ragged else size), sort)

    def _lengths(self) -> FixedLength | DraftLength:
        count, device = self.options.num_draft_tokens, self.target.prepare().model.facts.device.type
        if isinstance(self.draft, NoDraft):
            return FixedLength(0, device)
        if count != "auto":
            return FixedLength(int(count), device)
        if is_tensor_parallel(self.target.module):
            raise ValueError(
                "tensor parallelism needs a fixed num_draft_tokens: each rank would choose its own"
            )
        return DraftLength(self.draft.cost, device)
