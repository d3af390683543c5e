"""From a sequence to what the caller sees of it, at a cost in proportion to its length."""

import functools
from collections.abc import Callable
from typing import Any

from batchspec.messages import Result, Update
from batchspec.sampling.sequence import Sequence

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to
_WINDOW = 32  # tokens


class Detokenizer:
    """Tells what each token adds to the text before it, by decoding the two together.

    `tokenizers.decoders.DecodeStream` does the like, but raises where an invalid byte follows valid ones,
    cannot give up what it holds at the end, and serves neither Mistral's tokenizers nor SentencePiece's.
    """

    def __init__(self, tokenizer: Any, skip_special_tokens: bool, prompt: list[int], reach: int = 1) -> None:
        """`before` starts as the text of at least the last `reach` tokens of the prompt."""
        self._decode = _decode_function(tokenizer, skip_special_tokens)
        for size in range(max(reach, 1), reach + _WINDOW):
            self._context = prompt[-size:]
            self.before = self._decode(self._context)
            if size >= len(prompt) or self.before[:1] not in ("", _BROKEN):
                break
        self._pending: list[int] = []  # tokens whose text ends inside a character
        self._shown = 0  # how much of that text has been returned

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        if not text.endswith(_BROKEN):
            return self._settle(text)
        if len(self._pending) >= _WINDOW:  # only the last character can still change
            new, self.before = self._settle(text[:-1]), self.before[:-1]
            return new
        new = text.rstrip(_BROKEN)[self._shown :]
        self._shown += len(new)
        return new

    def flush(self) -> str:
        return self._settle(self._pending_text()) if self._pending else ""

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        for before in (self.before, self.before.rstrip(_BROKEN)):  # a prompt may end inside a character
            if text.startswith(before):
                return text[len(before) :]
        return self._decode(self._pending)  # with byte fallback, one invalid byte spoils those before it

    def _settle(self, text: str) -> str:
        alone = self._decode(self._pending)
        # Tokens without text, or that begin inside a character, are no context by themselves.
        if (not text or alone.startswith(_BROKEN)) and len(self._context) < _WINDOW:
            self._context = self._context + self._pending
            self.before = self._decode(self._context)
        elif text:
            self._context, self.before = self._pending, alone
        new, self._pending, self._shown = text[self._shown :], [], 0
        return new


class StopStrings:
    """Ends a row where `StopStringCriteria` does, without reading the vocabulary as that does.

    So a stop string may begin in the prompt, and may be or span a special token.
    """

    def __init__(self, tokenizer: Any, stops: tuple[str, ...], prompt: list[int]) -> None:
        self._stops, self._reach = stops, _reach(stops)
        self._detokenizer = Detokenizer(tokenizer, False, prompt, self._reach)
        self._tail = self._detokenizer.before

    def __call__(self, tokens: list[int]) -> bool:
        """Called once for each new token."""
        tail = self._tail[-self._reach :]
        self._tail = tail + self._detokenizer.add(tokens[-1])
        return _stop_at(self._tail, len(tail), self._stops) is not None


class _AnswerText:
    """A row's text. What a stop string may yet remove is held back."""

    def __init__(self, row: Sequence, tokenizer: Any) -> None:
        self._row, self._reach, self._num_read = row, _reach(row.stop_strings), row.num_prompt_tokens
        prompt, skip = row.tokens[: row.num_prompt_tokens], row.skip_special_tokens
        detokenizer = Detokenizer(tokenizer, skip, prompt, self._reach)
        self._detokenizer = Detokenizer(tokenizer, skip, []) if row.opens_turn else detokenizer
        self._tail, self._held = detokenizer.before, ""  # the end of what is out, and what follows it
        self.pieces: list[str] = []

    def read(self) -> str:
        """What has become final since the last call."""
        row, stops = self._row, self._row.stop_strings
        added = [self._detokenizer.add(token) for token in row.tokens[self._num_read :]]
        self._num_read = len(row.tokens)
        stopped = row.finish_reason == "stop"
        if stopped and row.constraint and row.skip_special_tokens:
            added.pop()  # the EOS, which is no part of the grammar even if it is an ordinary token
        rest = self._detokenizer.flush() if row.finish_reason else ""
        text = "".join([self._tail, self._held, *added, rest])

        end: int | None = None
        if stopped and added:
            end = _stop_at(text, len(text) - len(rest) - len(added[-1]), stops)
        elif not row.finish_reason:
            begun = [n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n])]
            end = len(text) - max(begun, default=0)
        end = len(text) if end is None else max(end, len(self._tail))
        self.pieces.append(text[len(self._tail) : end])
        self._tail, self._held = text[max(end - self._reach, 0) : end], text[end:]
        return self.pieces[-1]


def result_of(row: Sequence, tokenizer: Any) -> Result:
    return _result(row, None if tokenizer is None else _AnswerText(row, tokenizer).read())


class Updates:
    """Tells what is new in a row. Text is held back until no later token can change it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._sent: dict[Sequence, tuple[int, _AnswerText | None]] = {}

    def __call__(self, row: Sequence) -> Update:
        num_sent, answer = self._sent.pop(row, (row.num_prompt_tokens, None))
        if answer is None and self._tokenizer is not None:
            answer = _AnswerText(row, self._tokenizer)
        text, result = answer.read() if answer else None, None
        if row.finish_reason:
            result = _result(row, "".join(answer.pieces) if answer else None)
        else:
            self._sent[row] = len(row.tokens), answer
        return Update(row.index, row.sample, row.tokens[num_sent:], text, result)


def _result(row: Sequence, text: str | None) -> Result:
    assert row.finish_reason is not None
    scored = None if row.prompt_logprobs is None or row.awaits_prompt_logprobs else list(row.prompt_logprobs)
    return Result(
        *(row.new_tokens, text, row.finish_reason, row.num_prompt_tokens),
        *(row.logprobs, row.top_logprobs, scored, row.error),
    )


def _decode_function(tokenizer: Any, skip_special_tokens: bool) -> Callable[[list[int]], str]:
    if hasattr(tokenizer, "backend_tokenizer"):  # several times quicker than through the wrapper
        return functools.partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=skip_special_tokens)
    # Cleaning up spaces would rewrite text that has already been streamed.
    return functools.partial(
        tokenizer.decode, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
    )


def _reach(stops: tuple[str, ...]) -> int:
    """The most tokens, and so characters, that a stop string spans."""
    return max((len(stop.encode()) for stop in stops), default=0)


def _stop_at(text: str, num_old: int, stops: tuple[str, ...]) -> int | None:
    """Where the first stop string begins, of those that end past the first `num_old` characters."""
    starts = (text.find(stop, max(num_old - len(stop) + 1, 0)) for stop in stops)
    return min((start for start in starts if start >= 0), default=None)
