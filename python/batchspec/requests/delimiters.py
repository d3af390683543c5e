"""A response template's delimiters as rules of a grammar, in llguidance's dialect of Lark."""

import json
import re

from transformers import PreTrainedTokenizerBase

from batchspec.hf_private import ResponseTemplateField
from batchspec.requests.responses import Turn

GAP = r"/[ \n]{1,2}/?"  # between a delimiter and what follows it
_NAME = re.compile(r"\(\?P?<\w+>[^()]*\)")
_OPTIONAL = re.compile(r"(\\.|\[[^\]]*\]|\(\?:[^()]*\)|[^\\])[*?]\??")
_CHOICE = re.compile(r"\(\?:((?:\\.|[^()|\\])*)(?:\\.|[^()\\])*\)")


def spelling(field: ResponseTemplateField, side: str, name: str = "") -> str | None:
    """The shortest text of a field's "open" or "close" delimiter, or None if its pattern is too intricate.

    `name` stands for what the pattern captures.
    """
    pattern = getattr(field, f"{side}_re")
    if literals := getattr(field, f"{side}_literals"):
        return str(literals[0])
    if pattern is None:
        return ""
    text = _NAME.sub(lambda _: re.escape(name), pattern.pattern)
    text = _OPTIONAL.sub(lambda m: m[0] if m[0] == "(?" else "", text)
    text = _CHOICE.sub(r"\1", text)
    text = re.sub(r"\\(.)\+?", lambda m: {"s": " ", "n": "\n"}.get(m[1], m[1]), text)
    return text if pattern.fullmatch(text) else None


def pieces(tokenizer: PreTrainedTokenizerBase, text: str) -> list[str | int]:
    """The text, split at the added tokens that it holds, and with their ids in their place."""
    added = {
        token: id_ for token, id_ in tokenizer.get_added_vocab().items() if token.strip() and token in text
    }
    longest_first = "|".join(map(re.escape, sorted(added, key=len, reverse=True)))
    parts = re.split(f"({longest_first})", text) if added else [text]
    return [int(added[part]) if part in added else part for part in parts if part]


def rule(parts: list[str | int]) -> str:
    return " ".join(
        f"<[{part}]>" if isinstance(part, int) else json.dumps(part, ensure_ascii=False) for part in parts
    )


def reasoning_rules(turn: Turn, is_new: bool, opens_content: bool) -> str:
    """The rule `lead`, for all that may come before a grammar's answer. Empty if that is nothing.

    A block that the prompt has opened must be closed. In a turn that `is_new` the model may open one.
    """
    field, tokenizer = turn.reasoning, turn.tokenizer
    if field is None or not field.open_re or not field.close_re:
        return ""
    opened = list(field.open_re.finditer(turn.begun))
    if field.close_re.search(turn.begun, opened[-1].end()) if opened else not is_new:
        return ""
    content = turn.fields.get("content")
    if not opened and content and content.open_re and content.open_re.search(turn.begun):
        return ""
    after = spelling(content, "open") if content and opens_content else ""
    opening, closing = "" if opened else spelling(field, "open"), spelling(field, "close")
    if opening is None or after is None or not closing:
        raise ValueError(
            "a grammar cannot follow this response_template's reasoning, whose delimiters are patterns; "
            "give them as text, or set response_template=False"
        )
    parts = pieces(tokenizer, closing)
    if (token := next((part for part in parts if isinstance(part, int)), None)) is not None:
        thought = f"thought: <[^{token}]>* {rule(parts[parts.index(token) :])}"
    else:
        thought = f"thought[lazy]: /(?s:.*)/ {rule(parts)}"
    block = f"({rule(pieces(tokenizer, opening))} thought {GAP}){'' if opened else '?'}"
    return f"lead: {block} {rule(pieces(tokenizer, after))}\n{thought}"
