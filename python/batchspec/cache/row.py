"""What the layers below the sampler know of a request."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class Run(NamedTuple):
    """Neighbouring places of a prompt, at which the model reads embeddings and not the ids."""

    places: range
    key: int  # stands for their content when prefixes are compared. It is below -1, unlike any token.
    bidirectional: bool = False  # they also see the later ones, so a forward must end where they do


class Media(Protocol):
    """The parts of a prompt that are not text, such as its images."""

    @property
    def runs(self) -> Sequence[Run]:
        """In order, and at least one."""

    @property
    def positions(self) -> Tensor | None:
        """`[axes, N]` up to the end of the last run, unless each token's position is its place."""

    @property
    def shift(self) -> int:
        """By how much the positions of later tokens differ from their places."""

    def embeddings(self) -> Tensor:
        """`[1 + L, tokens of all runs, D]`, which may be made only now. It may raise `UnreadableMedia`.

        The first takes the place of the embedding layer's output, after any scale. Each other is added to
        that of one of the first L layers.
        """

    def hold(self, row: "Row") -> None:
        """Learns that this row will read them."""

    def release(self, row: "Row") -> None:
        """Learns that this row has read them, or never will."""


class UnreadableMedia(ValueError):
    """The fault of the rows that have these media, and of no others."""

    def __init__(self, cause: str, media: Media) -> None:
        super().__init__(cause)
        self.media = media


class Row(Protocol):
    """One sequence in progress. It is hashable."""

    index: int
    tokens: list[int]
    num_prompt_tokens: int
    max_length: int

    @property
    def media(self) -> Media | None: ...

    @property
    def shares_prefix(self) -> bool:
        """Whether its prompt may be taken from other rows, and so not be fed."""


def prefix_keys(row: Row, start: int, stop: int) -> tuple[int, ...]:
    """What must be equal for two rows to share these positions: their tokens, or the media there."""
    keys = row.tokens[start:stop]
    for places, key, _ in row.media.runs if row.media else ():
        for place in range(max(places.start, start), min(places.stop, start + len(keys))):
            keys[place - start] = key
    return tuple(keys)


def without_media(tokens: list[int], media: Media | None) -> list[int]:
    """The tokens that are text."""
    text = list(tokens)
    for run in reversed(media.runs if media else ()):
        del text[run.places.start : run.places.stop]
    return text


def next_block(row: Row, start: int, most: int) -> int:
    """How many tokens from `start` on a forward of this row alone must take, for a bidirectional run's sake.

    That is the rest of such a run, or up to `most` of those before the next. 0 if no such run is ahead.
    """
    for places, _, bidirectional in row.media.runs if row.media else ():
        if bidirectional and start < places.stop:
            return places.stop - start if start in places else min(places.start - start, most)
    return 0
