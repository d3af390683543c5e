"""The generation settings that flags and rows can give, and what they mean together."""

import hashlib
import math
import re
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Any

from .formats.jsonl import decoded, is_list_text

DEFAULT_MAX_NEW_TOKENS = 256
MAX_SAMPLES = 4096
MAX_TOP_LOGPROBS = 1000
_MAX_BIAS = 100.0
_GRAMMARS = ("json_schema", "regex", "choices")
_FORMS = (*_GRAMMARS, "labels")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def _integer(value: object) -> int:
    # Spreadsheets write 16 as 16.0. With three zeros it could be sixteen thousand.
    if isinstance(value, str) and (match := re.fullmatch(r"([+-]?\d+)([.,]00?)?", value.strip())):
        return int(match[1])
    if isinstance(value, str) and re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", value.strip()):
        value = float(value)
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise ValueError("a whole number, without separators")


def _number(value: object) -> float:
    try:
        # No such setting reaches a thousand, so a comma is a decimal comma.
        number = float(str(value).replace(",", "."))
    except ValueError:
        raise ValueError("a number") from None
    if not math.isfinite(number):
        raise ValueError("a finite number")
    return number


def _boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "1")


def _strings(value: object) -> list[str]:
    if isinstance(value, str):
        value = decoded(value) if is_list_text(value) else [value]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value
    raise ValueError("a string or a JSON list of strings")


def _between(lowest: int, highest: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        if not lowest <= (number := _integer(value)) <= highest:
            raise ValueError(f"from {lowest} to {highest:,}")
        return number

    return read


def _json(kind: type | UnionType, description: str) -> Callable[[object], object]:
    def read(value: object) -> object:
        if not isinstance(value := value if kind is str else decoded(value), kind):
            raise ValueError(description)
        return value

    return read


_object = _json(dict, "a JSON object")


def _response_format(value: object) -> object:
    """Gives the schema that OpenAI's `response_format` asks for, if any."""
    match _object(value):
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise ValueError('of type "text", "json_object", or "json_schema" with a schema')


def _logit_bias(value: object) -> dict[str, float]:
    """Reads a bias for each token id, and clamps it to OpenAI's range, as vLLM does."""
    if isinstance(biases := decoded(value), dict) and all(str(token).isdecimal() for token in biases):
        return {str(token): max(-_MAX_BIAS, min(_number(bias), _MAX_BIAS)) for token, bias in biases.items()}
    raise ValueError('a JSON object of token ids and numbers, such as {"50256": -100}')


def _tool_choice(value: object) -> object:
    """Reads a word or a function's name as it stands, and OpenAI's object also from JSON text."""
    return _object(value) if isinstance(value, str) and value.lstrip().startswith("{") else value


def _response_template(value: object) -> object:
    return False if str(value).strip().lower() == "false" else _object(value)


SETTINGS: Mapping[str, Callable[[object], object]] = {
    "max_new_tokens": _integer,
    "min_new_tokens": _integer,
    "do_sample": _boolean,
    "temperature": _number,
    "top_k": _integer,
    "top_p": _number,
    "min_p": _number,
    "repetition_penalty": _number,
    "no_repeat_ngram_size": _integer,
    "stop_strings": _strings,
    "seed": _integer,
    "num_return_sequences": _between(1, MAX_SAMPLES),
    "presence_penalty": _number,
    "frequency_penalty": _number,
    "json_schema": _json(dict | type, "a JSON object"),  # a Ray stage may be given a Pydantic class
    "regex": _json(str, "a string"),
    "choices": _json(list | tuple, "a JSON list of strings"),
    "tools": _json(list | tuple, "a JSON list"),
    "chat_template_kwargs": _object,
    "continue_final_message": _boolean,
    "skip_special_tokens": _boolean,
    "logprobs": _boolean,
    "top_logprobs": _between(0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": _boolean,
    "logit_bias": _logit_bias,
    "labels": _json(list | tuple, "a JSON list of strings"),
    "tool_choice": _tool_choice,
    "response_template": _response_template,
    "images_kwargs": _object,
}
# OpenAI's and vLLM's names.
ALIASES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "stop": "stop_strings",
    "n": "num_return_sequences",
    "response_format": "json_schema",
    "min_tokens": "min_new_tokens",
}
ROW_SETTINGS = (*SETTINGS, *ALIASES)
# All that rows could set when a job's description did not yet list them.
ORIGINAL_ROW_SETTINGS = ROW_SETTINGS[: ROW_SETTINGS.index("seed") + 1]


def parse_settings(fields: Mapping[str, object]) -> dict[str, Any]:
    """Checks the settings among the fields, and gives them under their own names, in JSON's types."""
    settings: dict[str, Any] = {}
    for name in filter(ROW_SETTINGS.__contains__, fields):
        setting = ALIASES.get(name, name)
        try:
            value = (_response_format if name == "response_format" else SETTINGS[setting])(fields[name])
        except ValueError as error:
            raise ValueError(f"{name} must be {error}, not {fields[name]!r:.40}") from None
        if settings.setdefault(setting, value) != value:
            raise ValueError(f"{name} disagrees with another field that sets {setting}")
    return settings


def combine(common: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Lays a row's settings over the job's, and gives them as the decoder takes them.

    Any sampling setting turns sampling on, and temperature 0 turns it off.
    """
    replaced = dict.fromkeys((*_GRAMMARS, *_forms(common)) if _forms(own) else ())
    settings = {"max_new_tokens": DEFAULT_MAX_NEW_TOKENS, **common, **replaced, **own}
    for level in (common, own):
        if "do_sample" in level:
            settings["do_sample"] = level["do_sample"]
        elif any(name in level for name in _SAMPLING) or level.get("num_return_sequences", 1) > 1:
            settings["do_sample"] = True
    if settings.get("temperature") == 0 or settings.get("do_sample") is False:
        settings = {name: value for name, value in settings.items() if name not in _SAMPLING}
        settings["do_sample"] = False
    if settings.get("top_k") == -1:  # vLLM's way to keep every token
        settings["top_k"] = 0
    if biases := settings.pop("logit_bias", None):
        settings["sequence_bias"] = {(int(token),): bias for token, bias in biases.items()}
    return settings


def _forms(settings: Mapping[str, object]) -> list[str]:
    """Lists the settings that say what form the answer must have, of which a row's replace the job's."""
    forced = settings.get("tool_choice") not in (None, "auto", "none")
    return [name for name in settings if name in _FORMS or (forced and name == "tool_choice")]


def derive_seed(seed: int, *labels: int | str) -> int:
    """Hashes a seed and labels, of which 7 and "7" are one. Resumed jobs rely on this never changing."""
    text = "\0".join(map(str, (seed, *labels)))
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8], "big") >> 1
