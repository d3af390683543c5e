"""Structured output: from `json_schema`, `regex` or `choices` to a row's constraint, on llguidance."""

import functools
import json
import threading
from typing import Any

from batchspec.sampling.constraint import Grammar

KINDS = ("json_schema", "regex", "choices")
MAX_CHARACTERS = 2**20
# The spacing of `json.dumps`. Were it free, a model could write blanks for ever and little would be forced.
_SPACING: Any = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_STRICT: Any = {"lenient": False, "coerce_one_of": False}  # either would let invalid output through


def source_of(kind: str, value: Any) -> str:
    """The setting as text, so that equal grammars are seen to be equal."""
    if kind == "json_schema":
        source = _schema_text(value)
    elif kind == "choices":
        if not (isinstance(value, list | tuple) and all(isinstance(choice, str) for choice in value)):
            raise TypeError(f"choices must be a list of strings, not {value!r:.60}")
        if not value or not all(value):
            raise ValueError("choices needs at least one string, and none may be empty")
        source = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
        source = source.replace("\x7f", "\\u007f")  # the one control character that JSON leaves as it is
    elif isinstance(value, str):
        source = value
    else:
        raise TypeError(f"regex must be a string, not {type(value).__name__}")
    if len(source) > MAX_CHARACTERS:
        raise ValueError(f"{kind} has {len(source):,} characters, and the limit is {MAX_CHARACTERS:,}")
    return source


def _schema_text(schema: Any) -> str:
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, dict | str):
        raise TypeError(f"json_schema must be a dict or a Pydantic class, not {type(schema).__name__}")
    try:
        return schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not JSON: {error}") from None


class Grammars:
    """Compiles grammars for one tokenizer, and keeps those used last."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._compiled = functools.lru_cache(maxsize=64)(self._compile)

    def get(self, kind: str, source: str) -> Grammar:
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise ValueError(f"{kind} needs a decoder that has a tokenizer of the `tokenizers` library")
        try:
            with self._lock:
                grammar = self._compiled(kind, source)
        except ImportError as error:
            raise ValueError(f'{kind} needs llguidance: pip install "batchspec[structured]"') from error
        except ValueError as error:
            raise ValueError(f"{kind} cannot be used: {error}") from error
        if error_text := grammar.error:
            raise ValueError(f"{kind} cannot be used: {error_text}")
        return grammar

    @functools.cached_property
    def _vocabulary(self) -> Any:
        """Takes about a second."""
        import llguidance.hf

        try:
            return llguidance.hf.from_tokenizer(self._tokenizer)
        except ValueError as error:
            raise ValueError(f"llguidance does not support this tokenizer: {error}") from error

    def _compile(self, kind: str, source: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        if kind == "json_schema":  # llguidance has no means of fetching a `$ref`
            text = LLMatcher.grammar_from_json_schema(source, _SPACING, _STRICT)
        elif kind == "regex":
            text = LLMatcher.grammar_from_regex(source)
        else:
            text = LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {source}")
        limits = LLParserLimits(verbose_errors=False)
        return Grammar(LLMatcher(self._vocabulary, text, log_level=0, limits=limits), self._vocabulary)
