"""What the readers of all formats are told, and what they give."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

# Raise it whenever an input that was read without an error comes to be read differently.
READER_VERSION = 2


class Entry(NamedTuple):
    """A row as its format gives it: a prompt, a dict of fields, or the ValueError that says why not."""

    line: int
    value: object


class Columns(NamedTuple):
    """The columns that a job has a use for."""

    prompts: Collection[str]  # a header has one of these
    others: Collection[str]
    required: bool  # the user named the prompt's column, so the input is not plain text
    images: str | None = None  # the one whose bytes are no text


@dataclass
class Reading:
    """How the input is to be read. What is None is detected."""

    format: str | None = None
    encoding: str | None = None
    quoting: bool | None = None
    version: int = READER_VERSION  # a resumed job keeps the one that it began with

    def corrects(self, fault: str) -> bool:
        """Says whether a fault of version 1 is mended, and warns if not. One job never mixes two readings."""
        if self.version == 1:
            warnings.warn(
                f"an earlier release began this job, so it goes on {fault}; --overwrite starts again",
                stacklevel=2,
            )
        return self.version > 1
