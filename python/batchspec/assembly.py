"""Chooses a decoder's parts from its arguments, and puts them together for each engine."""

import warnings
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Protocol

from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from batchspec import loading
from batchspec.cache.base import KVCache
from batchspec.cache.batch import MAX_DECODE_TOKENS
from batchspec.cache.meter import Meter
from batchspec.drafters.heads.head import Head
from batchspec.drafters.heads.load import as_head
from batchspec.drafters.heads.source import HeadSource
from batchspec.drafters.lookup import LookupProposer, LookupSource
from batchspec.drafters.mixed import MixedProposer
from batchspec.drafters.model import ModelDraft
from batchspec.drafters.proposer import DraftSource, Proposer
from batchspec.drafters.protocol import Drafter, DrafterSource
from batchspec.drafters.self_draft import SelfDraft, why_not_self
from batchspec.drafters.translated import TranslatedDraft
from batchspec.drafters.vocabulary import have_same_ids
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
        options: Options,
        draft_tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        self.options = options
        head, layout = as_head(draft, unwrap(target)), "ragged" if options.compile else options.layout
        taps = head.taps if head and options.num_draft_tokens else ()
        shared = options.compile, options.cuda_graphs, options.prefix_sharing
        self.target = ModelSource(
            target, ModelOptions("target", layout, options.backend, options.exact, *shared, taps)
        )
        if draft_tokenizer is not None and (head or not isinstance(draft, nn.Module)):
            raise ValueError("draft_tokenizer belongs to a draft model; other drafts use the target's tokens")
        self.draft = None if draft is None else self._draft(head or draft, tokenizer, draft_tokenizer)
        self.lengths = self._lengths()
        self._intake = Intake(self.target.module, tokenizer)
        self.processor: Callable[[], ProcessorMixin] = _no_processor  # which may be loaded when it is needed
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
        proposer = self._proposer(runner.cache, facts, workspace, sampler)
        return Loop(
            runner, proposer, steering or forcing, steering or sampler, meter, workspace, options.exact
        )

    def _proposer(
        self, cache: KVCache, target: ModelFacts, workspace: Workspace, sampler: Sampler
    ) -> Proposer:
        if not self.draft or not self.options.num_draft_tokens:
            return Proposer()
        if isinstance(self.draft, SelfDraft):
            proposer = self.draft.open_on(cache, target, workspace, sampler)
        else:
            proposer = self.draft.open(target, workspace, cache.meter, sampler)
        if self.options.num_draft_tokens == "auto" and isinstance(self.draft, ModelDraft | HeadSource):
            return MixedProposer(proposer, LookupProposer(self.options.prefix_sharing))
        return proposer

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
        if not self.draft or count != "auto":
            return FixedLength(int(count) if self.draft else 0, device)
        if is_tensor_parallel(self.target.module):
            raise ValueError(
                "tensor parallelism needs a fixed num_draft_tokens: each rank would choose its own"
            )
        return DraftLength(self.draft.cost, device)

    def _draft(
        self,
        draft: object,
        tokenizer: PreTrainedTokenizerBase | None,
        draft_tokenizer: PreTrainedTokenizerBase | None,
    ) -> DraftSource:
        if isinstance(draft, Head):
            return HeadSource(draft, self.target.module, self._draft_options())
        if isinstance(draft, Drafter):
            return DrafterSource(draft)
        if isinstance(draft, nn.Module):
            return self._model_draft(draft, tokenizer, draft_tokenizer)
        if not isinstance(draft, str):
            kinds = 'a model, "ngram", "self", a subclass of Drafter or None'
            raise TypeError(f"draft must be {kinds}, not {type(draft).__name__}")
        if draft == "ngram":
            return LookupSource(self.options.prefix_sharing)
        if draft == "self":
            return self._self_draft()
        raise ValueError(
            f'draft={draft!r} is not "ngram", "self" or "mtp"; Decoder.from_pretrained loads models by name'
        )

    def _draft_options(self) -> ModelOptions:
        """A draft's rounding cannot reach the output, so it needs neither `exact` nor the target's layout."""
        return replace(
            self.target.options,
            name="draft",
            layout="aligned" if self.options.layout == "aligned" else "auto",
            exact=False,
            taps=(),
            quantization=self.options.draft_quantization if self.options.num_draft_tokens else None,
        )

    def _self_draft(self) -> SelfDraft:
        target, options = self.target.module, self._draft_options()
        if reason := why_not_self(target, self.options.draft_quantization):
            raise ValueError(f'draft="self" cannot be used: {reason}; try "ngram"')
        if options.quantization == "auto":
            options = replace(options, quantization="int4")
        return SelfDraft(ModelSource(self.target.source, options), target)

    def _model_draft(
        self, draft: nn.Module, ours: PreTrainedTokenizerBase | None, theirs: PreTrainedTokenizerBase | None
    ) -> ModelDraft:
        """A draft model, which is translated if its tokenizer is known to differ from the target's."""
        target, options = self.target.module, self._draft_options()
        if options.quantization == "auto" and unwrap(draft) is target:  # a copy of that would be large
            options = replace(options, quantization=None)
        if ours is None and (ours := loading.local_tokenizer(target)) is None and theirs is not None:
            raise ValueError("draft_tokenizer needs the target's tokenizer too")
        source = ModelSource(draft, options)
        theirs = loading.local_tokenizer(source.module) if theirs is None else loading.text_tokenizer(theirs)
        if ours is None or theirs is None:
            sizes = [each.prepare().model.facts.vocab_size for each in (self.target, source)]
            if min(sizes) < 0.8 * max(sizes):  # more than padding or added tokens explain
                warnings.warn(
                    f"few drafts will be accepted: the vocabularies have {sizes[0]} and {sizes[1]} tokens; "
                    "if the tokenizers differ, give both, the draft's as draft_tokenizer",
                    stacklevel=5,
                )
        elif not have_same_ids(ours, theirs):
            translated = TranslatedDraft(source, target, ours, theirs)
            translated.bridge(self.target.prepare().model.facts)  # so that no call waits for it
            return translated
        return ModelDraft(source, target)


def _no_processor() -> ProcessorMixin:
    raise ValueError("images need the model's processor: give that to the decoder in place of its tokenizer")
