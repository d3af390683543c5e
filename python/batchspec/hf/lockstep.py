"""Stock `generate`'s steps over a speculative round, for callbacks that expect the whole padded batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import BaseStreamer

from batchspec import hf_private
from batchspec.cache.base import KVCache
from batchspec.sampling.choice import Rule
from batchspec.sampling.draft import Draft
from batchspec.sampling.sampler import NO_TOKEN
from batchspec.sampling.sequence import Sequence
from batchspec.sampling.warpers import WARPERS, Warpers
from specdec_kernels.transfer import upload

Draw = Callable[[list[Rule], Tensor], Tensor]  # a token, or -1, for each row of `[N, V]` scores


class Lockstep:
    """Steers a loop for the whole batch. A round gains the tokens that every row accepts.

    As in stock, a row that has ended stays in the batch and is fed padding, if there is an EOS to end it.
    """

    def __init__(
        self,
        input_ids: Tensor,
        processors: list[tuple[LogitsProcessor, bool]],
        criteria: StoppingCriteriaList,
        config: GenerationConfig,
        streamer: BaseStreamer | None,
        draw: Draw,
    ) -> None:
        """Each processor comes with whether `generate` built it."""
        self.sequences, self._processors, self._criteria = input_ids, processors, criteria
        self._draw = draw
        self.scores: tuple[Tensor, ...] | None = None
        self.logits: tuple[Tensor, ...] | None = None
        if config.return_dict_in_generate:
            self.scores, self.logits = (
                () if config.output_scores else None,
                () if config.output_logits else None,
            )
        self._pad = hf_private.pad_id(config) if has_eos(criteria) else None
        self._streamer, self._ended = streamer, [False] * len(input_ids)
        self._inference, self._device = torch.is_inference_mode_enabled(), torch.get_default_device()

    def amend(self, rows: list[Sequence], draft: Draft, cache: KVCache) -> tuple[Draft, list[int]]:
        """Cuts all drafts to the shortest, past which no row gets. A row that is being padded needs none."""
        padded = [self._pad is not None and ended for ended in self._ended]
        shortest = min(count for count, skip in zip(draft.counts, padded, strict=True) if not skip)
        width = min(cache.limit(rows, [shortest] * len(rows)))
        own = [tokens[:width] for tokens in draft.lists()]
        drafts = [
            [self._pad or 0] * width if skip else tokens for tokens, skip in zip(own, padded, strict=True)
        ]
        return Draft.of(drafts), [0 if skip else width for skip in padded]

    def commit(self, rows: list[Sequence], logits: Tensor, draft: Draft) -> list[int]:
        accepted = 0
        for position, guesses in enumerate([*draft.tokens.T.tolist(), None]):
            tokens = self._step(rows, logits[:, position])
            accepted += tokens == guesses
            if tokens != guesses or any(row.finish_reason for row in rows):
                break
        return [accepted] * len(rows)

    def _step(self, rows: list[Sequence], logits: Tensor) -> list[int]:
        with self._callers_modes():
            raw = logits.to(self.sequences.device, torch.float32, copy=True)
            scores = self._process(rows, raw)
        self.scores = None if self.scores is None else (*self.scores, scores)
        self.logits = None if self.logits is None else (*self.logits, raw)

        tokens: list[int] = self._draw(
            [Rule.of(r)._replace(warpers=Warpers()) for r in rows], scores
        ).tolist()
        if self._pad is not None:
            tokens = [self._pad if ended else token for token, ended in zip(tokens, self._ended, strict=True)]
        if -1 in tokens:
            rows[tokens.index(-1)].fail(NO_TOKEN)
            return []
        for row, token in zip(rows, tokens, strict=True):
            row.tokens.append(token)

        with self._callers_modes():
            column = torch.tensor(tokens, device="cpu")
            self.sequences = torch.cat([self.sequences, column.to(self.sequences.device)[:, None]], dim=1)
            stops = self._criteria(self.sequences, self.scores).tolist()
            if self._streamer is not None:
                self._streamer.put(column)
        for i, row in enumerate(rows):
            self._ended[i] = self._ended[i] or stops[i] or any(check(row.tokens) for check in row.stop_checks)
        if all(self._ended) or not rows[0].remaining:
            for row in rows:
                row.finish_reason = "stop"
        return tokens

    def _process(self, rows: list[Sequence], scores: Tensor) -> Tensor:
        """Runs the processors in stock's order. Those that `generate` built give way to each row's own."""
        for processor, built in self._processors:
            if not built or (type(processor) in WARPERS and rows[0].seed is not None):
                scores = LogitsProcessorList([processor])(self.sequences, scores)
            elif type(processor) not in WARPERS:
                parts = [
                    _as_alone(row, type(processor), part) for row, part in zip(rows, scores, strict=True)
                ]
                scores = torch.cat(parts).to(scores.device)
        return scores

    @contextmanager
    def _callers_modes(self) -> Iterator[None]:
        """Puts back the caller's modes, since a callback may keep its tensors and change them later."""
        device = nullcontext() if self._device.type == "cpu" else self._device
        with torch.inference_mode(self._inference), torch.no_grad(), device:
            yield


def has_eos(criteria: StoppingCriteriaList) -> bool:
    """Stock's test for whether rows that have ended are padded. Otherwise they go on until all have."""
    return any(hasattr(criterion, "eos_token_id") for criterion in criteria)


def _as_alone(row: Sequence, kind: type, scores: Tensor) -> Tensor:
    scores = scores[None]
    for processor in row.processors:
        if type(processor) is kind:
            scores = processor(upload(torch.tensor([row.tokens], device="cpu"), scores.device), scores)
    return scores
