"""Generation settings: their names, defaults and checks. None is silently ignored."""

import difflib
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import GenerationConfig

from batchspec import hf_private
from batchspec.requests import chat, grammar
from batchspec.requests.responses import check_template
from batchspec.requests.tool_choice import FREE, checked_choice

Settings = dict[str, Any]  # by name, with values of the types that `_checked` allows

# `resolve` adds this entry, which says that the caller has left `eos_token_id` to the model.
EOS_IS_DEFAULT = "eos_is_default"
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
PROCESSING = (
    *("repetition_penalty", "encoder_repetition_penalty", "exponential_decay_length_penalty"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"),
    *("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id"),
    *("remove_invalid_values", "renormalize_logits", "watermarking_config"),
)
PENALTIES = ("presence_penalty", "frequency_penalty")
_SWITCHES = ("logprobs", "prompt_logprobs", "skip_special_tokens", "continue_final_message")
_OURS = (
    *("seed", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"),
    *("top_logprobs", "tools", "chat_template_kwargs", *PENALTIES, *_SWITCHES, *grammar.KINDS),
    *("labels", "tool_choice", "response_template", "images_kwargs"),
)
# These end an answer with "stop" wherever it is, so a grammar could not promise that it is valid.
_CUTTING = ("stop_strings", "stopping_criteria", "max_time", "forced_eos_token_id")
_FORMS = (*grammar.KINDS, "labels")  # of an answer, of which it can have one
# Labels are scored under the model itself, so these could not have their way.
_STEERING = (
    *("logits_processor", "prefix_allowed_tokens_fn", "sequence_bias", "bad_words_ids"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id"),
)
SUPPORTED = (
    *SAMPLING,
    *PROCESSING,
    *("max_new_tokens", "max_length", "max_time", "eos_token_id", "stop_strings", "do_sample"),
    "num_return_sequences",
)
# Answers have no padding, and prompts are given.
_WITHOUT_EFFECT = ("pad_token_id", "bos_token_id", "use_cache")
# These change the output or its form, so they are refused even when they come from the model's own config.
REFUSED = (
    *("num_beams", "num_beam_groups", "penalty_alpha", "dola_layers", "constraints", "force_words_ids"),
    *("guidance_scale", "token_healing", "assistant_ensemble_weight"),
    *("output_attentions", "output_hidden_states"),
)
_SMALLEST_INTEGER = {
    **dict.fromkeys(("min_new_tokens", "min_length", "top_k", "no_repeat_ngram_size", "top_logprobs"), 0),
    **dict.fromkeys(("max_new_tokens", "max_length", "num_return_sequences"), 1),
}
_REALS = (*(name for name in SAMPLING if name != "top_k"), "repetition_penalty", "encoder_repetition_penalty")
# Below this temperature the best token is certain, and dividing by it could overflow.
_COLDEST = 1e-20
# What to use in place of the settings of vLLM and OpenAI.
_INSTEAD = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_new_tokens"),
    **dict.fromkeys(("n", "best_of"), "num_return_sequences"),
    **dict.fromkeys(("response_format", "guided_json"), "json_schema"),
    **dict.fromkeys(("structured_outputs", "guided_decoding"), "json_schema, regex or choices"),
    "guided_regex": "regex",
    "guided_choice": "choices",
    "min_tokens": "min_new_tokens",
    "stop": "stop_strings",
    "ignore_eos": "eos_token_id=None",
    "stop_token_ids": "eos_token_id, with the model's own ids among them",
    "logit_bias": "sequence_bias, as in {(token_id,): 5.0}",
    "bad_words": "bad_words_ids",
    "allowed_token_ids": "prefix_allowed_tokens_fn",
    "logits_processors": "logits_processor",
    "functions": "tools",
    **dict.fromkeys(("mm_processor_kwargs", "processor_kwargs"), "images_kwargs"),
    "add_generation_prompt": "continue_final_message, which is its opposite",
    **{name: f"chat_template_kwargs={{{name!r}: ...}}" for name in ("enable_thinking", "reasoning_effort")},
}
_BLANK = GenerationConfig()
_STOCK = hf_private.stock_defaults()


def is_set(name: str, value: object) -> bool:
    """Whether a value asks for anything beyond what transformers does by default."""
    neutral = {"guidance_scale": 1, "penalty_alpha": 0, "min_new_tokens": 0}.get(name, _STOCK.get(name))
    return value is not None and value is not False and value != neutral


def from_config(config: GenerationConfig) -> Settings:
    """The settings of a `GenerationConfig` that bear on the output."""
    values: Settings = {name: getattr(config, name, None) for name in (*SUPPORTED, *REFUSED)}
    if isinstance(top_k := values["top_k"], int | float) and top_k % 1 == 0:  # checkpoints hold -1 and 20.0
        values["top_k"] = max(int(top_k), 0)
    if config.cache_implementation == "quantized":
        values["cache_implementation"] = "quantized"
    return {name: value for name, value in values.items() if value is not None}


def override(settings: Settings, given: Settings) -> Settings:
    """`settings | given`, where `max_length` also replaces `max_new_tokens`, and one of `_forms` another."""
    replaced = [] if given.get("max_length") is None else ["max_new_tokens"]
    if _forms(given):
        replaced += [*_FORMS, *["tool_choice"] * (settings.get("tool_choice") not in FREE)]
    return settings | dict.fromkeys(replaced) | given


def resolve(model_config: GenerationConfig, given: Settings) -> Settings:
    """The caller's settings, over the model's, over transformers' defaults."""
    given = dict(given)
    settings = {name: _STOCK[name] for name in SUPPORTED if name in _STOCK and name != "max_length"}
    settings |= from_config(model_config)
    if (config := given.pop("generation_config", None)) is not None:
        if not isinstance(config, GenerationConfig):
            raise TypeError(f"generation_config must be a GenerationConfig, not {type(config).__name__}")
        settings |= from_config(config)
    settings = override(settings, given)

    for name, value in settings.items():
        if name in SUPPORTED or name in _OURS:
            settings[name] = _checked(name, value)
        elif name.startswith("_") or name not in vars(_BLANK):
            hint = f"; use {_INSTEAD[name]}" if name in _INSTEAD else suggest(name, (*SUPPORTED, *_OURS))
            raise TypeError(f"{name!r} is not a generation setting{hint}")
        elif name not in _WITHOUT_EFFECT and is_set(name, value):
            raise ValueError(f"the setting {name}={value!r} is not supported")
    settings[EOS_IS_DEFAULT] = "eos_token_id" not in given and getattr(config, "eos_token_id", None) is None
    cold = settings.get("temperature") is not None and settings["temperature"] < _COLDEST
    if not settings.get("do_sample"):
        asks_for_greedy = "do_sample" in given or (cold and "temperature" in given)
        for name in SAMPLING:
            if not asks_for_greedy and given.get(name) and is_set(name, given[name]):
                raise ValueError(f"{name}={given[name]!r} has no effect without do_sample=True")
        if (settings.get("num_return_sequences") or 1) > 1:
            raise ValueError("num_return_sequences above 1 needs do_sample=True")
    if cold:
        settings["do_sample"] = False
    if settings.get("exponential_decay_length_penalty") and not settings.get("eos_token_id"):
        raise ValueError("exponential_decay_length_penalty needs an eos_token_id")
    if kinds := _forms(settings):
        others = [name for name in _CUTTING if settings.get(name) not in (None, (), [])]
        if kinds[0] == "labels":  # which the model's own config cannot spoil
            others = [name for name in (*_CUTTING, *_STEERING) if given.get(name) not in (None, (), [], {})]
            others += ["num_return_sequences"] * ((given.get("num_return_sequences") or 1) > 1)
        if others := kinds[1:] + others:
            raise ValueError(f"{kinds[0]} cannot be combined with {others[0]}")
    return settings


def _forms(settings: Settings) -> list[str]:
    """The settings that say what form the answer must have."""
    forms = [name for name in _FORMS if settings.get(name) is not None]
    return forms if settings.get("tool_choice") in FREE else [*forms, "tool_choice"]


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the known one that it resembles, if there is one."""
    return "".join(
        f"; did you mean {match}?" for match in difflib.get_close_matches(name, list(known), 1, 0.75)
    )


def check_integer(name: str, value: object, smallest: int | None = None) -> int:
    """The value as an `int`. Raises unless it is an integer, and at least `smallest`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if smallest is not None and int(value) < smallest:
        raise ValueError(f"{name} must be at least {smallest}, not {value}")
    return int(value)


def _checked(name: str, value: Any) -> Any:
    """The value in the form that the decoder reads. Raises if the setting cannot take it."""
    if value is None:
        return None
    if name == "top_k" and isinstance(value, int) and value == -1:
        raise ValueError("top_k must be at least 0, not -1; use top_k=0 to keep every token")
    if name == "logprobs" and type(value) is int:
        raise TypeError(f"logprobs must be True or False, not {value}; use top_logprobs for a count")
    if name in _SMALLEST_INTEGER:
        return check_integer(name, value, _SMALLEST_INTEGER[name])
    if name in grammar.KINDS:
        return grammar.source_of(name, value)
    if name == "labels":
        if not (isinstance(value, list | tuple) and all(isinstance(label, str) for label in value)):
            raise TypeError(f"labels must be a list of strings, not {value!r:.60}")
        if not value or not all(value) or len(set(value)) < len(value):
            raise ValueError("labels needs at least one string, and none may be empty or repeated")
        return tuple(value)
    if name == "tool_choice":
        return checked_choice(value)
    if name == "response_template" and value is not False:
        check_template(value)
    if name in (*_REALS, *PENALTIES, "max_time"):
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, not {value!r}")
        highest = 1.0 if name in ("top_p", "min_p", "top_h", "typical_p") else 1e30
        lowest, highest = (-2.0, 2.0) if name in PENALTIES else (0.0, highest)
        if not lowest <= float(value) <= highest:
            raise ValueError(f"{name} is out of range: {value}")
        return float(value)
    if name in ("do_sample", *_SWITCHES) and not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    if name == "eos_token_id":
        ids = value.tolist() if hasattr(value, "tolist") else value
        return [check_integer(name, id_) for id_ in (ids if isinstance(ids, list | tuple | set) else [ids])]
    if name == "stop_strings":
        strings = tuple(value) if isinstance(value, list | tuple) else (value,)
        if not all(isinstance(string, str) and string for string in strings):
            raise ValueError(f"stop_strings must be strings that are not empty, not {value!r:.60}")
        return strings
    if name in ("logits_processor", "stopping_criteria") and not (
        isinstance(value, list | tuple) and all(map(callable, value))
    ):
        raise TypeError(f"{name} must be a list of callables")
    if name == "tools" and not (
        isinstance(value, list | tuple) and all(isinstance(tool, dict) or callable(tool) for tool in value)
    ):
        raise TypeError("tools must be a list of JSON schemas or functions")
    if name in ("chat_template_kwargs", "images_kwargs") and not (
        isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    ):
        raise TypeError(f"{name} must be a dict with string keys, not {value!r:.60}")
    if name == "chat_template_kwargs" and (reserved := [key for key in value if key in chat.RESERVED]):
        raise ValueError(f"chat_template_kwargs holds a template's variables, and {reserved[0]} is none")
    return value
