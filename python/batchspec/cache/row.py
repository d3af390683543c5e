"""What the layers below the sampler know of a request."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class Media(Protocol):
    """A part of a prompt that the target reads as embeddings, in place of the ids that stand there."""

    @property
    def places(self) -> range:
        """Where it lies in the prompt."""

    @property
    def key(self) -> int:
        """Stands for its content when prefixes are compared. It is below -1, unlike any token."""

    def embeddings(self) -> Tensor:
        """`[len(places), D]`: what the embedding layer would give there, after any scale of its own."""


class Row(Protocol):
    """One sequence in progress. It is hashable."""

    index: int
    tokens: list[int]
    num_prompt_tokens: int
    max_length: int

    @property
    def media(self) -> Sequence[Media]: ...

    @property
    def shares_prefix(self) -> bool:
        """Whether its prompt may be taken from other rows, and so not be fed."""


def prefix_keys(row: Row, start: int, stop: int) -> tuple[int, ...]:
    """What must be equal for two rows to share these positions: their tokens, or the media there."""
    keys = row.tokens[start:stop]
    for media in row.media:
        for place in range(max(media.places.start, start), min(media.places.stop, stop)):
            keys[place - start] = media.key
    return tuple(keys)
