"""Spells single tokens, which may hold only a part of a character."""

from __future__ import annotations

import codecs
import functools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Spelling:
    """Gives the text, the bytes and a lossless name of each of a tokenizer's tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self._tokenizer = tokenizer
        self._byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
        # Some tokenizers drop the leading space of a token that is decoded alone.
        self._before = tokenizer.encode("a", add_special_tokens=False)
        self._skip = len(tokenizer.decode(self._before))
        self._decode = functools.cache(self._decode_uncached)

    def text(self, token: int) -> str:
        """Decodes the token as it reads within a text. A part of a character is U+FFFD."""
        return self._decode(token, False)

    def data(self, token: int) -> bytes | None:
        """Gives the token's bytes, or None if the tokenizer does not tell them."""
        if _BROKEN not in (text := self.text(token)):
            return text.encode()
        piece = self._tokenizer.convert_ids_to_tokens(token)
        if match := re.fullmatch("<0x([0-9A-F]{2})>", piece):  # byte fallback
            return bytes.fromhex(match[1])
        if all(letter in self._byte_of for letter in piece):  # byte-level BPE
            return bytes(self._byte_of[letter] for letter in piece)
        return text.encode() if self._tokenizer.convert_tokens_to_ids(piece) == token else None

    def name(self, token: int) -> str:
        r"""Gives the token's text, or `bytes:\xe6\x97` where it has none, as OpenAI's completions do."""
        if (data := self.data(token)) is None:
            return f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def offsets(self, tokens: Iterable[int], text: str) -> list[int]:
        """Finds the character in which each token begins. `text` may lack special tokens, and its end."""
        decoder, length, offsets = codecs.getincrementaldecoder("utf-8")("replace"), 0, []
        for token in tokens:
            data = self.data(token) or b""
            length += len(decoder.decode(data[:1]))
            start = length if decoder.getstate()[0] or not data else length - 1
            offsets.append(min(start, len(text)))
            length += len(decoder.decode(data[1:]))
            if not self._decode(token, True) and not text.startswith(self.text(token), start):
                length = start
        return offsets

    def _decode_uncached(self, token: int, skip_special_tokens: bool) -> str:
        text: str = self._tokenizer.decode(
            [*self._before, token],
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        return text[self._skip :]
