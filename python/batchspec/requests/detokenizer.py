"""From a sequence to what the caller sees of it, at a cost in proportion to its length."""

import functools
from collections.abc import Callable

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from batchspec.messages import Result, Update
from batchspec.requests.stops import StopMatcher, first_stop, reach
from batchspec.sampling.sequence import Sequence

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to
_WINDOW = 32  # tokens
_BYTE_OF = {f"<0x{byte:02X}>": byte for byte in range(256)}  # the tokens of byte fallback

Decode = Callable[[list[int]], str]


class Detokenizer:
    """Tells what each token adds to the text before it, by decoding the two together.

    `tokenizers.decoders.DecodeStream` does the like, but raises where an invalid byte follows valid ones,
    cannot give up what it holds at the end, and serves neither Mistral's tokenizers nor SentencePiece's.
    """

    def __init__(self, decode: Decode, prompt: list[int]) -> None:
        self._decode = decode
        self._context, self._before = _last_tokens(decode, prompt, 1)
        self._pending: list[int] = []  # tokens whose text ends inside a character
        self._shown = 0  # how much of that text has been returned

    def add(self, token: int) -> str:
        """Reads a token, and returns the text that no later token can change."""
        self._pending.append(token)
        text = self._pending_text()
        if not text.endswith(_BROKEN):
            return self._settle(text)
        if len(self._pending) >= _WINDOW:  # only the last three bytes can still become a character
            held = min(len(text) - len(text.rstrip(_BROKEN)), 3)
            new, self._before = self._settle(text)[:-held], self._before[:-held]
            return new
        new = text.rstrip(_BROKEN)[self._shown :]
        self._shown += len(new)
        return new

    def flush(self) -> str:
        """Returns the text that is still held back."""
        return self._settle(self._pending_text())

    def _pending_text(self) -> str:
        text, before = self._decode(self._context + self._pending), self._before
        while not text.startswith(before) and before.endswith(_BROKEN):  # a prompt may end inside a character
            before = before[:-1]
        return text[len(before) :] if text.startswith(before) else self._decode(self._pending)

    def _settle(self, text: str) -> str:
        """Makes the pending tokens the context, and returns what is new of their `text`."""
        alone = self._decode(self._pending)
        # Tokens without text, or that begin inside a character, are no context by themselves.
        if (not text or alone.startswith(_BROKEN)) and len(self._context) < _WINDOW:
            self._context = self._context + self._pending
            self._before = self._decode(self._context)
        elif text:
            self._context, self._before = self._pending, alone
        new, self._pending, self._shown = text[self._shown :], [], 0
        return new


class StopStrings:
    """Ends a row where `StopStringCriteria` does, without reading the vocabulary as that does.

    So a stop string may begin in the prompt, and may be or span a special token.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stops: tuple[str, ...], prompt: list[int]) -> None:
        decode, whole = _decode_function(tokenizer, False), len(prompt)
        # A character that the prompt leaves unfinished counts once the answer has finished it.
        while whole > len(prompt) - _WINDOW and decode(prompt[max(whole - 4, 0) : whole]).endswith(_BROKEN):
            whole -= 1
        self._detokenizer, self._matchers = Detokenizer(decode, prompt[:whole]), list(map(StopMatcher, stops))
        _, before = _last_tokens(decode, prompt[:whole], reach(stops))
        self._feed(before + "".join(map(self._detokenizer.add, prompt[whole:])))

    def __call__(self, tokens: list[int]) -> bool:
        """Whether the last token completes a stop string. It must be called once for each new token."""
        return self._feed(self._detokenizer.add(tokens[-1]))

    def _feed(self, text: str) -> bool:
        return sum(matcher.feed(text) for matcher in self._matchers) > 0


class _AnswerText:
    """A row's text. What a stop string may yet remove is held back."""

    def __init__(self, row: Sequence, tokenizer: PreTrainedTokenizerBase) -> None:
        self._row, self._reach, self._num_read = row, reach(row.stop_strings), row.num_prompt_tokens
        prompt, decode = row.tokens[: self._num_read], _decode_function(tokenizer, row.skip_special_tokens)
        self._detokenizer = Detokenizer(decode, [] if row.opens_turn else prompt)
        self._tail = _last_tokens(decode, prompt, self._reach)[1].rstrip(_BROKEN)  # the end of what is out
        self._held = ""  # and what follows it
        self._matchers = list(map(StopMatcher, row.stop_strings))
        for matcher in self._matchers:
            matcher.feed(self._tail)
        self.pieces: list[str] = []

    def read(self) -> str:
        """What has become final since the last call."""
        row, stops = self._row, self._row.stop_strings
        if row.label is not None:  # whose first token may hold the end of the prompt
            self.pieces = [row.label]
            return row.label
        added = [self._detokenizer.add(token) for token in row.tokens[self._num_read :]]
        self._num_read = len(row.tokens)
        stopped = row.finish_reason == "stop"
        if stopped and row.constraint and row.skip_special_tokens:
            added.pop()  # the EOS, which is no part of the grammar even if it is an ordinary token
        rest = self._detokenizer.flush() if row.finish_reason else ""
        text = "".join([self._tail, self._held, *added, rest])

        end: int | None = None
        if stopped and added:
            end = first_stop(text, len(text) - len(rest) - len(added[-1]), stops)
        elif not row.finish_reason:
            for matcher in self._matchers:
                matcher.feed("".join(added))
            end = len(text) - max((matcher.matched for matcher in self._matchers), default=0)
        end = len(text) if end is None else max(end, len(self._tail))
        self.pieces.append(text[len(self._tail) : end])
        self._tail, self._held = text[max(end - self._reach, 0) : end], text[end:]
        return self.pieces[-1]


def result_of(row: Sequence, tokenizer: PreTrainedTokenizerBase | None) -> Result:
    """The whole answer of a finished row."""
    return _result(row, None if tokenizer is None else _AnswerText(row, tokenizer).read())


class Updates:
    """Tells what is new in a row. Text is held back until no later token can change it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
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
        label_probs=row.label_probs,
        message=row.parse(row, text) if row.parse and text is not None else None,
    )


def _last_tokens(decode: Decode, prompt: list[int], count: int) -> tuple[list[int], str]:
    """At least `count` of the prompt's last tokens, from the start of a character, and their text."""
    for size in range(max(count, 1), count + _WINDOW):
        text = decode(prompt[-size:])
        if size >= len(prompt) or text[:1] not in ("", _BROKEN):
            break
    return prompt[-size:], text


def _decode_function(tokenizer: PreTrainedTokenizerBase, skip_special_tokens: bool) -> Decode:
    if hasattr(tokenizer, "backend_tokenizer"):  # several times quicker than through the wrapper
        return functools.partial(_decode, tokenizer.backend_tokenizer, skip_special_tokens)
    # Cleaning up spaces would rewrite text that has already been streamed.
    return functools.partial(
        tokenizer.decode, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
    )


def _decode(backend: Tokenizer, skip_special_tokens: bool, ids: list[int]) -> str:
    """Decodes, and keeps every valid character. Byte fallback gives up a run of bytes for one invalid one."""
    text: str = backend.decode(ids, skip_special_tokens)
    if _BROKEN not in text or backend.token_to_id("<0xEF>") is None:
        return text
    tokens = [  # a run of bytes goes on past a token that is skipped
        token
        for id_ in ids
        if (token := backend.id_to_token(id_)) is not None
        and backend.decode([id_], skip_special_tokens) == backend.decode([id_], False)
    ]
    data = bytes(_BYTE_OF.get(token, 0) for token in tokens)
    valid = data.decode(errors="surrogateescape").encode(errors="replace")  # "?" for each invalid byte
    text = backend.decoder.decode(
        [token if data[n] == valid[n] else _BROKEN for n, token in enumerate(tokens)]
    )
    return text
