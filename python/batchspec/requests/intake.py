"""Turns a prompt and its settings into sequences that are safe to decode."""

import copy
from collections.abc import Callable

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase

from batchspec import hf_private
from batchspec.cache.row import without_media
from batchspec.model.facts import ModelFacts
from batchspec.requests.detokenizer import StopStrings
from batchspec.requests.grammar import Grammars, KeepEnd, Source
from batchspec.requests.penalties import Penalties
from batchspec.requests.prompts import Prompt, check_ids, too_long
from batchspec.requests.settings import EOS_IS_DEFAULT, PENALTIES, PROCESSING, Settings, check_integer, is_set
from batchspec.requests.turns import Turns
from batchspec.sampling.constraint import Constraint
from batchspec.sampling.noise import derive
from batchspec.sampling.sequence import Processor, Sequence
from batchspec.sampling.warpers import WARPERS, Warpers

_DEFAULT_NEW_TOKENS = 20  # as in stock `generate`
_REPETITION = ("repetition_penalty", "encoder_repetition_penalty")


class Intake:
    """Makes the sequences of one decoder's requests."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._model = model
        self.tokenizer = tokenizer
        self._blank = GenerationConfig()
        self._grammars = Grammars(tokenizer)
        self._turns = Turns(tokenizer, model.config)

    def sequences(self, index: int, prompt: Prompt, settings: Settings, facts: ModelFacts) -> list[Sequence]:
        """A sequence for each of `num_return_sequences`."""
        tokens = prompt.tokens
        if not tokens:
            raise ValueError("it is empty")
        _check_prompt(prompt, facts)
        max_length = _max_length(len(tokens), settings, facts)
        seed = None if settings.get("seed") is None else check_integer("seed", settings["seed"])
        if prompt.is_chat and settings[EOS_IS_DEFAULT]:
            settings = settings | {"eos_token_id": self._with_end_of_turn(settings, facts)}
        if not settings.get("do_sample"):
            seed = None
        elif seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))

        sequences, (parse, source) = [], self._turns.plan(prompt, settings)
        scored: list[float | None] | None = [None] if settings.get("prompt_logprobs") else None
        for sample in range(settings.get("num_return_sequences") or 1):
            row = Sequence(index, list(tokens), len(tokens), max_length, sample)
            row.seed = seed if seed is None or not sample else derive(seed, -1 - sample)
            row.opens_turn, row.prompt_logprobs, row.parse = prompt.opens_turn, scored, parse
            if prompt.media:
                row.media = prompt.media
                prompt.media.hold(row)
            row.skip_special_tokens = settings.get("skip_special_tokens") is not False
            _add_logprobs(row, settings, facts)
            self._add_processors(row, settings, facts)
            self._add_stops(row, settings, facts)
            if source:
                self._add_constraint(row, source, facts)
            sequences.append(row)
        return sequences

    def _with_end_of_turn(self, settings: Settings, facts: ModelFacts) -> list[int]:
        """The model's EOS ids and the tokenizer's. A chat model's config often has only its base model's."""
        ids, end = settings.get("eos_token_id") or [], getattr(self.tokenizer, "eos_token_id", None)
        return ids if end is None or end in ids or end >= facts.vocab_size else [*ids, end]

    def _add_processors(self, row: Sequence, settings: Settings, facts: ModelFacts) -> None:
        """Gives the row the processors that stock `generate` would build for this prompt alone."""
        own, allowed = settings.get("logits_processor"), settings.get("prefix_allowed_tokens_fn")
        presence, frequency = (settings.get(name) or 0.0 for name in PENALTIES)
        if presence or frequency:
            own = [Penalties(row.num_prompt_tokens, presence, frequency), *(own or ())]
        if (
            row.seed is None
            and not own
            and not allowed
            and not any(is_set(n, settings.get(n)) for n in PROCESSING)
        ):
            return
        for name in ("bad_words_ids", "forced_bos_token_id", "forced_eos_token_id"):
            check_ids(name, _flatten(settings.get(name)), facts)
        if any(is_set(name, settings.get(name)) for name in _REPETITION):  # which look up placeholders too
            check_ids("under a repetition penalty, it", row.tokens, facts)
        bias = settings.get("sequence_bias") or ()
        check_ids("sequence_bias", _flatten([b if isinstance(bias, dict) else b[0] for b in bias]), facts)

        config, eos = copy.copy(self._blank), settings.get("eos_token_id")
        vars(config).update(settings, max_length=row.max_length, num_beams=1, num_return_sequences=1)
        hf_private.set_eos(config, torch.tensor(eos, device=facts.device) if eos else None)
        if config.min_new_tokens is not None:
            config.min_length = config.min_new_tokens + row.num_prompt_tokens
        steps: list[Processor] = hf_private.stock_processors(
            self._model,
            config,
            input_ids_seq_length=row.num_prompt_tokens,
            encoder_input_ids=torch.tensor([row.tokens], device=facts.device),
            prefix_allowed_tokens_fn=allowed and (lambda _, ids: allowed(row.index, ids)),
            logits_processor=LogitsProcessorList(own or ()),
            device=facts.device,
        )
        split = len(steps)
        while split and type(steps[split - 1]) in WARPERS:
            split -= 1
        row.processors = tuple(steps[:split])
        row.warpers = Warpers.of(map(_on_any_device, steps[split:]))

    def _add_stops(self, row: Sequence, settings: Settings, facts: ModelFacts) -> None:
        row.eos = frozenset(settings.get("eos_token_id") or ())
        row.stop_strings = settings.get("stop_strings") or ()
        checks: list[Callable[[list[int]], bool]] = []
        if row.stop_strings:
            if self.tokenizer is None:
                raise ValueError("stop_strings needs a decoder that has a tokenizer")
            checks.append(StopStrings(self.tokenizer, row.stop_strings, row.tokens))
        if settings.get("max_time") is not None:
            checks.append(_check(transformers.MaxTimeCriteria(settings["max_time"]), torch.device("cpu"), 1))
        for criterion in settings.get("stopping_criteria") or ():
            if type(criterion) is transformers.EosTokenCriteria:  # as in stock, it replaces the default one
                row.eos = frozenset(criterion.eos_token_id.flatten().tolist())
            elif type(criterion) is not transformers.MaxLengthCriteria:
                checks.append(_check(criterion, facts.device, row.max_length))
        row.stop_checks = tuple(checks)

    def _add_constraint(self, row: Sequence, source: Source, facts: ModelFacts) -> None:
        grammar = self._grammars.get(*source)
        row.eos = row.eos or frozenset(grammar.eos)  # a complete answer has no other way to end
        check_ids("eos_token_id", list(row.eos), facts)
        row.constraint = Constraint(grammar, row.num_prompt_tokens, row.eos, facts.vocab_size)
        row.opens_turn = False  # a leading space is the grammar's
        if row.processors:
            end = KeepEnd(row.eos)
            row.processors = (end.before, *row.processors, end.after)


def _add_logprobs(row: Sequence, settings: Settings, facts: ModelFacts) -> None:
    row.num_top_logprobs = settings.get("top_logprobs") or 0
    if row.num_top_logprobs > facts.vocab_size:
        raise ValueError(f"top_logprobs={row.num_top_logprobs} exceeds the vocabulary of {facts.vocab_size}")
    row.top_logprobs = [] if row.num_top_logprobs else None
    row.logprobs = [] if settings.get("logprobs") or row.num_top_logprobs else None


def _on_any_device(warper: transformers.LogitsProcessor) -> transformers.LogitsProcessor:
    """The warper with its value on the host, which reads it at each step and for a draft on any device."""
    if type(warper) is transformers.EtaLogitsWarper:
        warper = copy.copy(warper)
        warper.epsilon = warper.epsilon.cpu()
    return warper


def _check(
    criterion: Callable[[Tensor, None], object], device: torch.device, tail: int
) -> Callable[[list[int]], bool]:
    """A stopping criterion as a check of a row's last `tail` tokens."""
    return lambda tokens: bool(criterion(torch.tensor([tokens[-tail:]], device=device), None))


def _flatten(value: int | list | tuple | None) -> list[int]:
    if isinstance(value, list | tuple):
        return [token for part in value for token in _flatten(part)]
    return [] if value is None else [value]


def _check_prompt(prompt: Prompt, facts: ModelFacts) -> None:
    if media := prompt.media:
        last = media.runs[-1]
        if last.places.stop == len(prompt.tokens) and (last.bidirectional or media.shift):
            raise ValueError("it ends in an image, and this model needs a token after that")
    check_ids("it", without_media(prompt.tokens, media), facts)  # a placeholder need have no embedding


def _max_length(prompt: int, settings: Settings, facts: ModelFacts) -> int:
    """The length at which a row with a prompt this long ends."""
    context = facts.max_length - 1
    for criterion in settings.get("stopping_criteria") or ():
        if type(criterion) is transformers.MaxLengthCriteria:  # as in stock, it replaces the default one
            settings = {"max_length": criterion.max_length}
    if settings.get("max_new_tokens") is not None:
        length: int = prompt + settings["max_new_tokens"]
    elif settings.get("max_length") is not None:
        length = settings["max_length"]
        if length <= prompt:
            raise ValueError(f"its {prompt} tokens leave no room within max_length={length}")
    else:
        length = max(min(prompt + _DEFAULT_NEW_TOKENS, context), prompt + 1)
    if length > facts.max_length:
        raise too_long(f"its {prompt} tokens and {length - prompt} new ones", facts)
    return length
