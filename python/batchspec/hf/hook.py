"""Translates between `model.generate(custom_generate=decoder)` and a decoder's requests."""

import functools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeAlias

import torch
import transformers
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput

from batchspec import hf_private
from batchspec.hf.images import ImageBatch, has_images
from batchspec.hf.lockstep import Draw, Lockstep, has_eos
from batchspec.messages import Request
from batchspec.model.wrappers import drop_per_call_hooks
from batchspec.requests.prompts import Deferred
from batchspec.requests.settings import REFUSED, SUPPORTED, from_config
from batchspec.sampling.sequence import Sequence

# From prompts, settings and any lockstep to all their rows, before the first round and after each.
Rounds = Callable[[list[Request], dict[str, Any], Lockstep | None], Generator[list[Sequence], None, None]]

Output: TypeAlias = Tensor | GenerateDecoderOnlyOutput
_BY_ROW = (transformers.MaxLengthCriteria, transformers.MaxTimeCriteria, transformers.EosTokenCriteria)
_OTHER_MEDIA = ("video", "audio", "input_features", "second_per_grid")
_ZERO_FOR_TEXT = ("token_type_ids", "mm_token_type_ids", "rope_deltas")


@contextmanager
def serving(model: PreTrainedModel) -> Iterator[BaseStreamer | None]:
    """Gives the call's streamer, if any, and cleans up what `generate` and PEFT would not after an error.

    A streamer that is not ended leaves its reader waiting for ever.
    """
    streamer = hf_private.calling_streamer()
    try:
        yield streamer
    except BaseException:
        drop_per_call_hooks(model)
        raise
    finally:
        if streamer is not None:
            streamer.end()


def generate(
    rounds: Rounds,
    draw: Draw,
    model: PreTrainedModel,
    input_ids: Tensor,
    processors: LogitsProcessorList,
    criteria: StoppingCriteriaList,
    config: GenerationConfig,
    streamer: BaseStreamer | None,
    ours: dict[str, Any],
    inputs: dict[str, Any],
) -> Output:
    """What stock `generate` returns, without a cache."""
    mask = inputs.get("attention_mask")
    live = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask.bool()
    _check_inputs(inputs, live, images := has_images(inputs))
    distinct = slice(None, None, config.num_return_sequences or 1)  # the rows arrive repeated
    prompts = [Request(ids[keep]) for ids, keep in zip(input_ids.cpu(), live.cpu(), strict=True)][distinct]
    if images:
        batch = ImageBatch(input_ids, live, distinct.step, inputs)
        prompts = [Request(Deferred(functools.partial(batch.prompt, i))) for i in range(len(prompts))]
    # The config already holds the model's defaults, so what it lacks has been turned off by the caller.
    settings = dict.fromkeys((*SUPPORTED, *REFUSED)) | from_config(config) | ours
    settings["max_new_tokens"] = (criteria.max_length or config.max_length) - input_ids.shape[1]
    settings["max_time"] = None  # it is among the criteria

    marked = _mark_built(model, input_ids[distinct], processors, config, inputs)
    callbacks = not all(built for _, built in marked) or any(type(c) not in _BY_ROW for c in criteria)
    if callbacks or (settings["stop_strings"] and not has_eos(criteria)):
        steps = Lockstep(input_ids, marked, criteria, config, streamer, draw)
        for _ in rounds(prompts, settings, steps):
            pass
        return _output(config, steps.sequences, steps.scores, steps.logits)
    settings["stopping_criteria"] = [c for c in criteria if type(c) is not transformers.MaxLengthCriteria]
    with closing(rounds(prompts, settings, None)) as states:
        return _row_by_row(states, input_ids, config, streamer)


def _row_by_row(
    states: Iterator[list[Sequence]],
    input_ids: Tensor,
    config: GenerationConfig,
    streamer: BaseStreamer | None,
) -> Output:
    """Lets each row go at its own pace. Scores and logits are zero after its end."""
    rows, pad, num_put = next(states), hf_private.pad_id(config), 0
    for row in (
        rows if config.return_dict_in_generate and (config.output_scores or config.output_logits) else ()
    ):
        row.trace = []

    def columns(first: int) -> Tensor:
        """The steps from this one on that every row has taken, or has ended before."""
        lengths = [len(row.tokens) - row.num_prompt_tokens for row in rows]
        going = [length for length, row in zip(lengths, rows, strict=True) if not row.finish_reason]
        count = min(going, default=max(lengths)) - first
        parts = [row.tokens[row.num_prompt_tokens + first :][:count] for row in rows]
        return torch.tensor([part + [pad] * (count - len(part)) for part in parts], device="cpu")

    def by_step(part: int) -> tuple[Tensor, ...]:
        traces = [torch.stack([entry[part] for entry in row.trace or ()]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(traces).to(input_ids.device).unbind()

    for _ in states:
        if streamer is not None:
            for column in columns(num_put).T.contiguous():
                streamer.put(column)
                num_put += 1
    sequences = torch.cat([input_ids, columns(0).to(input_ids.device)], dim=1)
    traced = rows[0].trace is not None
    scores = by_step(1) if traced and config.output_scores else None
    return _output(config, sequences, scores, by_step(0) if traced and config.output_logits else None)


def _output(
    config: GenerationConfig,
    sequences: Tensor,
    scores: tuple[Tensor, ...] | None,
    logits: tuple[Tensor, ...] | None,
) -> Output:
    if not config.return_dict_in_generate:
        return sequences
    return GenerateDecoderOnlyOutput(sequences=sequences, scores=scores, logits=logits)


def _mark_built(
    model: PreTrainedModel,
    prompts: Tensor,
    processors: LogitsProcessorList,
    config: GenerationConfig,
    inputs: dict[str, Any],
) -> list[tuple[LogitsProcessor, bool]]:
    """Each processor, and whether `generate` built it from the settings. If not, it is the caller's."""
    built = hf_private.stock_processors(
        model,
        config,
        input_ids_seq_length=prompts.shape[1],
        encoder_input_ids=prompts,
        device=prompts.device,
        model_kwargs=inputs,
    )
    states = {type(processor): _state(processor) for processor in built}
    return [(step, type(step) in states and _state(step) == states[type(step)]) for step in processors]


def _state(processor: LogitsProcessor) -> str:
    """What is equal for stock processors that were built alike. A watermark's generator never is."""
    return "" if "Watermark" in type(processor).__name__ else repr(vars(processor))


def _check_inputs(inputs: dict[str, Any], live: Tensor, images: bool) -> None:
    """Refuses what a decoder would ignore. Beside images, what it does not know goes to their encoder."""
    encoded = inputs.get("mm_encoder_outputs")
    for name, value in {**inputs, **(encoded if isinstance(encoded, dict) else {})}.items():
        if value is None or name in ("attention_mask", "use_cache", "logits_to_keep", "cache_position"):
            continue
        if name in ("cache", "past_key_values"):
            if value.get_seq_length():
                raise ValueError(f"{name} already holds tokens, but a decoder starts from the prompts alone")
        elif name == "position_ids":
            if not (images and value.dim() == 3) and not bool(((value == live.cumsum(1) - 1) | ~live).all()):
                raise ValueError("position_ids other than each token's rank in its row are not supported")
        elif any(medium in name for medium in _OTHER_MEDIA):
            if len(value):
                raise ValueError(f"video and audio are not supported: got {name}")
        elif name == "inputs_embeds" or not (images or _says_nothing(name, value)):
            raise ValueError(f"the model input {name} is not supported")


def _says_nothing(name: str, value: Any) -> bool:
    """Whether it is what a multimodal model's input is for text alone."""
    if name in _ZERO_FOR_TEXT:
        return not value.any()
    return name.startswith(("pixel_values", "image_", "mm_encoder_outputs")) and not len(value)
