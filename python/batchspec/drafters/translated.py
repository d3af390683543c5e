"""Drafts from a model with another tokenizer, which reads and extends a translation of each row."""

import math
from collections import abc
from dataclasses import dataclass, field
from itertools import takewhile
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from batchspec.cache.base import KVCache
from batchspec.cache.batch import MAX_DECODE_TOKENS
from batchspec.cache.pages import common_length
from batchspec.cache.row import Row, without_media
from batchspec.drafters.model import ModelDraft, ModelProposer
from batchspec.drafters.proposer import Lent, Proposer
from batchspec.drafters.vocabulary import UNSPELLABLE, Translation, Vocabulary
from batchspec.model.facts import ModelFacts
from batchspec.runtime.runner import Runner
from batchspec.runtime.step import Step
from batchspec.sampling.choice import choice, rules_of
from batchspec.sampling.draft import Draft
from batchspec.sampling.sampler import Sampler
from batchspec.sampling.sequence import Sequence

_GROWTH = 1.5  # by which an answer's translation may be wordier than its prompt's, and still be drafted for


class Bridge:
    """The translations between the target's tokens and the draft's."""

    def __init__(self, target: Vocabulary, draft: Vocabulary) -> None:
        self.sizes = target.size, draft.size
        self.to_draft, self.to_target = Translation(target, draft), Translation(draft, target)
        # Sampling's noise goes by the id. So the draft chooses among the target's ids and then those that
        # only it has, and each token that both have gets the same noise in both.
        shared = {ours: theirs for theirs, ours in self.to_target.twins.items()}
        ids = [shared.get(token, UNSPELLABLE) for token in range(target.size)]
        self._ids = torch.tensor(ids + sorted(draft.data.keys() - shared.values()), device="cpu")
        self._placed: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def choices(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The draft's id for each choice, and whether it has none. Graphs count on both staying in place."""
        placed = self._ids.clamp(min=0).to(device), (self._ids < 0).to(device)
        return self._placed.setdefault(device, placed)


@dataclass
class TranslatedDraft(ModelDraft):
    tokenizer: PreTrainedTokenizerBase  # the target's
    draft_tokenizer: PreTrainedTokenizerBase
    _bridge: Bridge | None = field(default=None, init=False)

    def bridge(self, target: ModelFacts) -> Bridge:
        """The translations for the models' vocabularies as they are now. Making them takes seconds."""
        sizes = target.vocab_size, self.source.prepare().model.facts.vocab_size
        if self._bridge is None or self._bridge.sizes != sizes:
            self._bridge = Bridge(*map(Vocabulary, (self.tokenizer, self.draft_tokenizer), sizes))
        return self._bridge

    def open(self, lent: Lent) -> Proposer:
        runner = self.source.prepare().open(lent.workspace, lent.meter)
        return TranslatingProposer(runner, self.bridge(lent.target), lent.sampler)


@dataclass(eq=False)
class _Shadow(Sequence):
    """A row in the draft's tokens."""

    num_translated: int = 0  # of the row's tokens
    drafted: list[int] = field(default_factory=list)  # in this round


class _Shadows:
    """The shadow of each row, and the draft's cache as the engine sees it, which is by the rows."""

    def __init__(self, cache: KVCache, translate: Translation) -> None:
        self._cache, self._translate = cache, translate
        self._shadows: WeakKeyDictionary[Row, _Shadow] = WeakKeyDictionary()
        self.token_bytes, self.packs_tightly = cache.token_bytes, cache.packs_tightly

    @property
    def nbytes(self) -> int:
        return self._cache.nbytes

    def bytes_needed(self, rows: abc.Sequence[Row]) -> int:
        return self._cache.bytes_needed([*map(self.of, rows)])

    def bytes_taken(self, rows: abc.Sequence[Row]) -> int:
        return self._cache.bytes_taken([*map(self.of, rows)])

    def reserve(self, rows: abc.Sequence[Row], spare_tokens: int = 0) -> None:
        self._cache.reserve([*map(self.of, rows)], spare_tokens)

    def release(self, row: Row) -> None:
        if shadow := self._shadows.pop(row, None):
            self._cache.release(shadow)

    def of(self, row: Row) -> _Shadow:
        if row not in self._shadows:
            tokens = self._translated(without_media(row.tokens, row.media) or row.tokens[:1])
            growth = _GROWTH * max(1, len(tokens) / len(row.tokens))
            room = math.ceil(growth * (row.max_length - len(row.tokens))) + MAX_DECODE_TOKENS
            self._shadows[row] = _Shadow(
                row.index, tokens, len(tokens), len(tokens) + room, num_translated=len(row.tokens)
            )
        return self._shadows[row]

    def follow(self, rows: list[Sequence]) -> None:
        """Adds the rows' new tokens to their shadows. The cache keeps the drafted tokens that equal those."""
        shadows, rests = [*map(self.of, rows)], []
        for row, shadow in zip(rows, shadows, strict=True):
            new = self._translated(row.tokens[shadow.num_translated :])
            first = common_length(tuple(new), tuple(shadow.drafted)) + 1
            shadow.tokens += new[:first]
            shadow.num_translated, shadow.drafted = len(row.tokens), []
            rests.append(new[first:])
        self._cache.roll_back(shadows)  # which takes all but a row's last token to be what it was fed
        for shadow, rest in zip(shadows, rests, strict=True):
            shadow.tokens += rest

    def _translated(self, tokens: list[int]) -> list[int]:
        return [max(token, 0) for token in self._translate(tokens)]


class _Guesser:
    """Chooses a shadow's next token by the settings and the noise of its row. It knows no grammar."""

    def __init__(self, bridge: Bridge, device: torch.device, backend: str) -> None:
        self.rows: dict[Sequence, Sequence] = {}  # by their shadows
        self._choices, self._backend = bridge.choices(device), backend

    def forced_tokens(self, rows: list[Sequence], ahead: int) -> None:
        return None

    def guess(self, rows: list[Sequence], ahead: int, size: int) -> Step:
        step = choice(rules_of([self.rows[row] for row in rows], ahead), size, 1, self._backend, exact=False)

        def function(plan: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
            ids, lacking = (part.to(logits.device) for part in self._choices)
            (chosen,) = step.function(plan, logits.index_select(1, ids).masked_fill_(lacking, -torch.inf))
            return (ids[chosen.clamp_(min=0)],)

        return step._replace(function=function)


class TranslatingProposer(Proposer):
    def __init__(self, runner: Runner, bridge: Bridge, sampler: Sampler) -> None:
        self._shadows, self._to_target = _Shadows(runner.cache, bridge.to_draft), bridge.to_target
        self._guesser = _Guesser(bridge, runner.cache.model.device, sampler.backend)
        self._model = ModelProposer(runner, self._guesser, bridge.sizes[1])
        self.caches = (self._shadows,)

    def propose(self, rows: list[Sequence], counts: list[int]) -> Draft:
        """Waits for the device, since the draft is translated on the host."""
        shadows: list[Sequence] = [*map(self._shadows.of, rows)]
        self._guesser.rows = dict(zip(shadows, rows, strict=True))
        drafts = self._model.propose(shadows, list(map(_steps, rows, shadows, counts))).lists()
        for row, drafted in zip(rows, drafts, strict=True):
            self._shadows.of(row).drafted = drafted
        spelled = ([*takewhile(UNSPELLABLE.__ne__, self._to_target(drafted))] for drafted in drafts)
        return Draft.of([tokens[:count] for tokens, count in zip(spelled, counts, strict=True)])

    def observe(self, rows: list[Sequence], accepted: list[int]) -> None:
        self._guesser.rows = {}
        self._shadows.follow(rows)

    def backlog(self, row: Sequence) -> int:
        return self._model.backlog(self._shadows.of(row))


def _steps(row: Sequence, shadow: Sequence, count: int) -> int:
    """The draft's tokens that should make so many of the target's, as far as the shadow has room."""
    steps = min(round(count * len(shadow.tokens) / len(row.tokens)), MAX_DECODE_TOKENS - 1)
    return max(0, min(max(steps, count), shadow.remaining - 1))
