"""From the tokens of one tokenizer to those of another that spell the same bytes."""

from collections.abc import Iterator
from itertools import count

from transformers import PreTrainedTokenizerBase

from batchspec.spelling import Spelling

UNSPELLABLE = -1  # stands for a byte, or a token without text, that a vocabulary has no token for


def have_same_ids(first: PreTrainedTokenizerBase, second: PreTrainedTokenizerBase) -> bool:
    """Whether the ids of two tokenizers mean the same, but for a few special or added tokens."""
    ours, theirs = first.get_vocab(), second.get_vocab()
    shared = len(ours.items() & theirs.items())
    return shared >= 0.99 * min(len(ours), len(theirs)) and shared >= 0.9 * max(len(ours), len(theirs))


class Vocabulary:
    """The bytes of each token that a model has."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
        spelling = Spelling(tokenizer)
        self.size = size
        self.ids = {piece: token for piece, token in tokenizer.get_vocab().items() if token < size}
        self.data = {token: spelling.data(token) or b"" for token in self.ids.values()}
        self.roles = [tokenizer.bos_token_id, tokenizer.eos_token_id]
        # Of tokens with the same bytes, such as "A" and "<0x41>", the tokenizer gives the plainer.
        plain_last = sorted(self.ids, key=lambda piece: (-len(piece), piece))
        self.spelled = {data: token for piece in plain_last if (data := self.data[token := self.ids[piece]])}
        self.longest = max(map(len, self.spelled), default=0)


class Translation:
    """Translates token by token, and so also takes ids that are no text, or end inside a character.

    It keeps the source's boundaries where it can: tokens are joined only into one that the source lacks, and
    split only if the destination lacks them. Encoding the text anew would move those that a model chose.
    """

    def __init__(self, source: Vocabulary, destination: Vocabulary) -> None:
        self._source, self._destination = source, destination
        self.twins: dict[int, int] = {}  # the tokens that are one token there too
        for ours, theirs in zip(source.roles, destination.roles, strict=True):
            if ours in source.data and theirs in destination.data:
                self.twins[ours] = theirs
        for piece, token in source.ids.items():
            namesake, data = destination.ids.get(piece, UNSPELLABLE), source.data[token]
            if destination.data.get(namesake) == data:
                self.twins[token] = namesake
            elif data in destination.spelled:
                self.twins[token] = destination.spelled[data]
        self._joins = {
            data: token for data, token in destination.spelled.items() if data not in source.spelled
        }
        self._starts = {data[:end] for data in self._joins for end in range(1, len(data))}

    def __call__(self, tokens: list[int]) -> list[int]:
        """The translation, which has a token if the original does."""
        translated: list[int] = []
        start = 0
        while start < len(tokens):
            token, length = self._joined(tokens, start)
            translated += self._split(tokens[start]) if token is None else [token]
            start += length
        return translated

    def _joined(self, tokens: list[int], start: int) -> tuple[int | None, int]:
        """The one token that spells the most tokens from here on, if there is one, and how many."""
        found, data = (self.twins.get(tokens[start]), 1), self._source.data.get(tokens[start], b"")
        for end in count(start + 1):
            if end == len(tokens) or data not in self._starts:
                break
            if (data := data + self._source.data.get(tokens[end], b"")) in self._joins:
                found = self._joins[data], end + 1 - start
        return found

    def _split(self, token: int) -> Iterator[int]:
        """Spells a token with the longest tokens that fit, from the left."""
        data, spelled = self._source.data.get(token), self._destination.spelled
        if not data:
            yield UNSPELLABLE
        while data:
            lengths = range(min(len(data), self._destination.longest), 1, -1)
            length = next((length for length in lengths if data[:length] in spelled), 1)
            yield spelled.get(data[:length], UNSPELLABLE)
            data = data[length:]
