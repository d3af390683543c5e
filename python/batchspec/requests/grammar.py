"""Structured output: from `json_schema`, `regex` or `choices` to a row's constraint, on llguidance."""

from __future__ import annotations

import functools
import json
import threading
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from batchspec.requests import schema
from batchspec.sampling.constraint import Grammar

if TYPE_CHECKING:
    from llguidance import LLTokenizer
    from llguidance._lib import JsonCompileOptions

KINDS = ("json_schema", "regex", "choices")
MAX_CHARACTERS = 2**20
# The spacing of `json.dumps`. Were it free, a model could write blanks for ever and little would be forced.
_SPACING: JsonCompileOptions = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# Either would let invalid output through.
_STRICT: JsonCompileOptions = {"lenient": False, "coerce_one_of": False}
# By a part of llguidance's message, which names options that a caller does not have or shows a backtrace.
_REASONS = {
    "coerce_one_of": "the cases of a oneOf may overlap. Write anyOf in its place, or give each case a "
    "required property with a const of its own",
    **dict.fromkeys(("u16::MAX", "initial_lexer_fuel"), "it is too large for llguidance"),
}


class Source(NamedTuple):
    """What a grammar is compiled from."""

    kind: str  # the setting that asks for it
    text: str  # from `source_of`, or from `call_grammar` for "tool_choice"
    lead: str = ""  # Lark rules, of which `lead` says what comes before the answer


def source_of(kind: str, value: object) -> str:
    """The setting as text, so that equal grammars are seen to be equal."""
    if kind == "json_schema":
        source = _schema_text(value)
    elif kind == "choices":
        if not (isinstance(value, list | tuple) and all(isinstance(choice, str) for choice in value)):
            raise TypeError(f"choices must be a list of strings, not {value!r:.60}")
        if not value or not all(value):
            raise ValueError("choices needs at least one string, and none may be empty")
        source = json.dumps(value, ensure_ascii=False, separators=(" | ", ""))[1:-1]
        source = source.replace("\x7f", "\\u007f")  # the one control character that JSON leaves as it is
    elif isinstance(value, str):
        source = value
    else:
        raise TypeError(f"regex must be a string, not {type(value).__name__}")
    if len(source) > MAX_CHARACTERS:
        raise ValueError(f"{kind} has {len(source):,} characters, and the limit is {MAX_CHARACTERS:,}")
    return source


def _schema_text(value: object) -> str:
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    if not isinstance(value, dict | str):
        raise TypeError(f"json_schema must be a dict or a Pydantic class, not {type(value).__name__}")
    try:
        return value if isinstance(value, str) else json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not JSON: {error}") from None


class Grammars:
    """Compiles grammars for one tokenizer, and keeps those used last."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._compiled = functools.lru_cache(maxsize=64)(self._compile)

    def get(self, kind: str, source: str, lead: str = "") -> Grammar:
        """The grammar of a `Source`."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise ValueError(f"{kind} needs a decoder that has a tokenizer of the `tokenizers` library")
        try:
            with self._lock:
                grammar = self._compiled(kind, source, lead)
        except ImportError as error:
            raise ValueError(f'{kind} needs llguidance: pip install "batchspec[structured]"') from error
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{kind} cannot be used: {error}") from error
        if message := grammar.error:
            reason = next((ours for part, ours in _REASONS.items() if part in message), message)
            raise ValueError(f"{kind} cannot be used: {reason}")
        return grammar

    @functools.cached_property
    def _vocabulary(self) -> LLTokenizer:
        """llguidance's index of the tokens, which takes about a second to build."""
        import llguidance.hf

        try:
            plain = llguidance.hf.from_tokenizer(self._tokenizer, slices=[])
        except ValueError as error:
            raise ValueError(f"llguidance does not support this tokenizer: {error}") from error
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_LiteralTokenizer(plain)))

    def _compile(self, kind: str, source: str, lead: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        if kind == "json_schema":  # llguidance has no means of fetching a `$ref`
            text = LLMatcher.grammar_from_json_schema(schema.prepare(source), _SPACING, _STRICT)
        elif kind == "regex":
            text = LLMatcher.grammar_from_regex(source)
        elif kind == "choices":
            text = LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {source}")
        else:
            text, schemas = json.loads(source)
            for number, each in enumerate(map(json.dumps, schemas)):
                whole = LLMatcher.grammar_from_json_schema(schema.prepare(each), _SPACING, _STRICT)
                text += f"\narguments_{number}: {_nested(whole)}"
        if lead:  # in which any bytes may stand, as they may without a grammar
            options = '%llguidance {"allow_invalid_utf8": true}'
            text = f"{options}\nstart: lead answer\n{lead}\nanswer: {_nested(text)}"
        # The default limits on a step would end a row inside an object with 500 optional properties.
        limits = LLParserLimits(
            max_items_in_row=2**17, step_max_items=2**24, step_lexer_fuel=2**22, verbose_errors=False
        )
        return Grammar(LLMatcher(self._vocabulary, text, log_level=0, limits=limits), self._vocabulary)


def _nested(grammar: str) -> str:
    """A whole grammar, in Lark or in llguidance's JSON, as the right side of another's rule."""
    if grammar.startswith("{"):
        (found,) = json.loads(grammar)["grammars"]
        if not (grammar := found["lark_grammar"]):
            return f"%json {json.dumps(found['json_schema'])}"
    return f"%lark {{\n{grammar}\n}}"


class _LiteralTokenizer:
    """Spells the text that a grammar forces with ordinary tokens, byte for byte.

    The model's tokenizer would turn `<think>` into its added token, which no grammar accepts as text. It may
    also normalise the text, or put a space before it.
    """

    def __init__(self, plain: LLTokenizer) -> None:
        self._plain = plain
        self.eos_token_id, self.bos_token_id = plain.eos_token, None
        self.tokens = [plain.decode_bytes([token]) for token in range(plain.vocab_size)]
        self.special_token_ids = [  # llguidance shows an id that has no text as <[id]>
            token
            for token, text in enumerate(self.tokens)
            if plain.is_special_token(token) or text == b"<[%d]>" % token
        ]

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._plain.tokenize_bytes(text)
        if self._plain.decode_bytes(tokens) != text or any(map(self._plain.is_special_token, tokens)):
            return self._plain.greedy_tokenize(text.decode())
        return tokens


class KeepEnd:
    """Two processors that go around a row's own, and let it end where those ban all that its grammar allows.

    So a complete answer ends in spite of `min_new_tokens`, or of any other setting that bans EOS.
    """

    def __init__(self, eos: frozenset[int]) -> None:
        self._eos = sorted(eos)
        self._masked: Tensor | None = None

    def before(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Notes the scores as the grammar has masked them."""
        self._masked = scores.clone()
        return scores

    def after(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """The scores, or those of EOS alone if the grammar may end here and has no other token left."""
        assert self._masked is not None
        masked, self._masked = self._masked.to(scores.device), None
        allowed = masked > -torch.inf
        # `remove_invalid_values` writes the lowest finite number for a banned token.
        stuck = ~(allowed & (scores > torch.finfo(scores.dtype).min)).any() & allowed[:, self._eos].any()
        ends = torch.full_like(masked, -torch.inf)
        ends[:, self._eos] = masked[:, self._eos]
        return torch.where(stuck, ends, scores)
