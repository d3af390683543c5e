"""The generation settings that flags and rows can give, and what they mean together."""

import hashlib
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from .formats.jsonl import parse

DEFAULT_MAX_NEW_TOKENS = 256
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def _integer(value: Any) -> int:
    # Spreadsheets write 16 as 16.0. With three zeros it could be sixteen thousand.
    if isinstance(value, str) and (match := re.fullmatch(r"([+-]?\d+)([.,]00?)?", value.strip())):
        return int(match[1])
    if isinstance(value, str) and re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", value.strip()):
        value = float(value)
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise ValueError("a whole number, without separators")


def _number(value: Any) -> float:
    try:
        # No such setting reaches a thousand, so a comma is a decimal comma.
        number = float(str(value).replace(",", "."))
    except ValueError:
        raise ValueError("a number") from None
    if not math.isfinite(number):
        raise ValueError("a finite number")
    return number


def _boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "1")


def _strings(value: Any) -> list[str]:
    if isinstance(value, str):
        value = parse(0, value).value if re.match(r'\s*\[\s*"', value) else [value]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value
    raise ValueError("a string or a JSON list of strings")


SETTINGS: Mapping[str, Callable[[Any], Any]] = {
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
}


def parse_setting(name: str, value: Any) -> Any:
    try:
        return SETTINGS[name](value)
    except ValueError as error:
        raise ValueError(f"{name} must be {error}, not {value!r:.40}") from None


def combine(common: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A row's settings over the job's. Any sampling setting turns sampling on, and temperature 0 off."""
    settings = {"max_new_tokens": DEFAULT_MAX_NEW_TOKENS, **common, **own}
    for level in (common, own):
        if "do_sample" in level:
            settings["do_sample"] = level["do_sample"]
        elif any(name in level for name in _SAMPLING):
            settings["do_sample"] = True
    if settings.get("temperature") == 0 or settings.get("do_sample") is False:
        return {name: value for name, value in settings.items() if name not in _SAMPLING} | {
            "do_sample": False
        }
    return settings


def derive_seed(seed: int, *labels: int | str) -> int:
    """Resumed jobs rely on this never changing. The id 7 and the id "7" are the same label."""
    text = "\0".join(map(str, (seed, *labels)))
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8], "big") >> 1
