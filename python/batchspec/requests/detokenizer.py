"""From a sequence to what the caller sees of it."""

from typing import Any

from batchspec.engine.sequence import Sequence
from batchspec.messages import Result, Update


def result_of(row: Sequence, tokenizer: Any) -> Result:
    assert row.finish_reason is not None
    text = None if tokenizer is None else _decode(row, tokenizer)
    if text is not None and row.finish_reason == "stop":
        text = text[: _first_stop(text, row.stop_strings)]
    return Result(row.new_tokens, text, row.finish_reason, row.num_prompt_tokens, row.logprobs)


class Updates:
    """Tells what is new in a row. Text is held back until no later token can change it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._sent: dict[Sequence, tuple[int, int]] = {}  # tokens, characters

    def __call__(self, row: Sequence) -> Update:
        tokens, characters = self._sent.pop(row, (row.num_prompt_tokens, 0))
        result = result_of(row, self._tokenizer) if row.finish_reason else None
        text = result.text if result else self._settled(row)
        if not result:
            self._sent[row] = len(row.tokens), max(characters, len(text or ""))
        return Update(row.index, row.sample, row.tokens[tokens:], text and text[characters:], result)

    def _settled(self, row: Sequence) -> str | None:
        if self._tokenizer is None:
            return None
        text = _decode(row, self._tokenizer).rstrip("\N{REPLACEMENT CHARACTER}")  # a character's first bytes
        begun = [n for stop in row.stop_strings for n in range(1, len(stop)) if text.endswith(stop[:n])]
        return text[: min(len(text) - max(begun, default=0), _first_stop(text, row.stop_strings))]


def _decode(row: Sequence, tokenizer: Any) -> str:
    # Cleaning up spaces would rewrite text that has already been streamed.
    text: str = tokenizer.decode(row.new_tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return text


def _first_stop(text: str, stops: tuple[str, ...]) -> int:
    return min((text.index(stop) for stop in stops if stop in text), default=len(text))
