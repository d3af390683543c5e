"""Translates between `model.generate(custom_generate=decoder)` and a decoder's requests."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from batchspec.engine.sequence import Sequence
from batchspec.hf import private
from batchspec.messages import Request
from batchspec.requests.settings import REFUSED, SUPPORTED, from_config


def unpack(
    model: Any, input_ids: Tensor, processors: Any, criteria: Any, config: Any, inputs: dict[str, Any]
) -> tuple[list[Request], dict[str, Any]]:
    """The unpadded prompts, and the settings that they share."""
    mask = inputs.get("attention_mask")
    live = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask.bool()
    _check_inputs(inputs, live)
    # The config already holds the model's defaults, so what it lacks has been turned off by the caller.
    settings = dict.fromkeys((*SUPPORTED, *REFUSED)) | from_config(config)
    settings["max_new_tokens"] = (criteria.max_length or config.max_length) - input_ids.shape[1]
    settings["stopping_criteria"] = [c for c in criteria if type(c) is not transformers.MaxLengthCriteria]
    settings["max_time"] = None  # it is among the criteria

    # The processors that `generate` built know the padded batch. Only the caller's are kept.
    built = private.stock_processors(
        model,
        config,
        input_ids_seq_length=input_ids.shape[1],
        encoder_input_ids=input_ids,
        device=input_ids.device,
        model_kwargs=inputs,
    )
    states = {_state(processor) for processor in built}
    own = []
    for processor in processors:
        if type(processor) is transformers.PrefixConstrainedLogitsProcessor:
            settings["prefix_allowed_tokens_fn"] = private.prefix_function(processor)
        elif _state(processor) not in states:
            own.append(processor)
    settings["logits_processor"] = own
    prompts = [Request(ids[keep]) for ids, keep in zip(input_ids.cpu(), live.cpu(), strict=True)]
    return prompts[:: config.num_return_sequences or 1], settings  # the rows arrive repeated


def wants_trace(config: Any) -> bool:
    return bool(config.return_dict_in_generate and (config.output_scores or config.output_logits))


def pack(input_ids: Tensor, rows: list[Sequence], config: Any) -> Any:
    """What stock `generate` returns, without a cache. Scores and logits are zero after a row's end."""
    pad = private.pad_id(config)
    steps = max(len(row.new_tokens) for row in rows)
    answers = [row.new_tokens + [pad] * (steps - len(row.new_tokens)) for row in rows]
    sequences = torch.cat([input_ids, torch.tensor(answers, device=input_ids.device)], dim=1)
    if not config.return_dict_in_generate:
        return sequences

    def by_step(part: int) -> tuple[Tensor, ...]:
        traces = [torch.stack([entry[part] for entry in row.trace or ()]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(traces).to(input_ids.device).unbind()

    return GenerateDecoderOnlyOutput(
        sequences=sequences,
        logits=by_step(0) if config.output_logits else None,
        scores=by_step(1) if config.output_scores else None,
    )


def _state(processor: Any) -> tuple[type, str]:
    """Equal for two stock processors that were built alike. A watermark's generator has a unique repr."""
    state = getattr(processor, "__dict__", {})
    return type(processor), "" if "Watermark" in type(processor).__name__ else repr(state)


def _check_inputs(inputs: dict[str, Any], live: Tensor) -> None:
    for name, value in inputs.items():
        if value is None or name in ("attention_mask", "use_cache", "logits_to_keep", "cache_position"):
            continue
        if name in ("cache", "past_key_values"):
            if value.get_seq_length():
                raise ValueError(f"{name} already holds tokens, but a decoder starts from the prompts alone")
        elif name == "position_ids":
            if not bool(((value == live.cumsum(1) - 1) | ~live).all()):
                raise ValueError("position_ids other than each token's rank in its row are not supported")
        elif not (name == "mm_encoder_outputs" and not value):
            raise ValueError(f"the model input {name} is not supported")
