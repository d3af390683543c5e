"""What the loop asks of every kind of draft."""

from collections import abc
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from batchspec.cache.base import KVCache
from batchspec.cache.batch import MAX_DECODE_TOKENS, Batch
from batchspec.cache.meter import Meter
from batchspec.cache.row import Row
from batchspec.model.facts import ModelFacts
from batchspec.model.forward.protocol import Output
from batchspec.runtime.workspace import Workspace
from batchspec.sampling.draft import Draft
from batchspec.sampling.sampler import Sampler
from batchspec.sampling.sequence import Sequence


class DraftCost(NamedTuple):
    share: float = 0.0  # a first guess at one draft forward's time over the target's
    max_tokens: int = MAX_DECODE_TOKENS - 1  # that it can draft for a row in a round, apart from offers
    per_token: bool = True  # one forward for each token; False if any k costs the same
    packs_prompts: bool = True  # False if prompts of unlike lengths take a forward each


class Budgeted(Protocol):
    """What an engine asks of a draft's cache. `KVCache` says what each member means."""

    @property
    def token_bytes(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def packs_tightly(self) -> bool: ...
    def bytes_needed(self, rows: abc.Sequence[Row]) -> int: ...
    def bytes_taken(self, rows: abc.Sequence[Row]) -> int: ...
    def reserve(self, rows: abc.Sequence[Row], spare_tokens: int = 0) -> None: ...
    def release(self, row: Row) -> None: ...


class Proposer:
    """Proposes tokens for one engine, and can never change the output. This one proposes nothing."""

    caches: tuple[Budgeted, ...] = ()

    def offers(self, rows: list[Sequence]) -> list[list[float]]:
        """For each token that it has at hand for a row, at no cost, the chance that it would be accepted."""
        return [[] for _ in rows]

    def take(self, offers: list[bool]) -> None:
        """Learns for which rows the next `propose` is to give the tokens of its last offers."""

    def propose(self, rows: list[Sequence], counts: list[int]) -> Draft:
        """Up to `counts[i]` next tokens of each row. At least one count is above zero."""
        return Draft.empty(len(rows))

    def read(self, batch: Batch, output: Output) -> None:
        """Sees each forward of the target, those of prefill too."""

    def observe(self, rows: list[Sequence], accepted: list[int]) -> None:
        """Learns how many tokens of each row's draft the target kept. The rows already hold them."""

    def release(self, row: Sequence) -> None:
        """Forgets a row that has finished or was abandoned."""

    def backlog(self, row: Sequence) -> int:
        """The tokens that it must read before it can draft for this row."""
        return 0

    def shareable(self, rows: list[Sequence]) -> Mapping[Row, int]:
        """Any limits on the tokens that the target may take from other rows, which `read` does not see."""
        return {}


class Lent(NamedTuple):
    """What an engine lends to its proposer."""

    target: ModelFacts
    cache: KVCache  # the target's
    workspace: Workspace
    sampler: Sampler

    @property
    def meter(self) -> Meter:
        return self.cache.meter


class DraftSource(Protocol):
    """A draft as a decoder holds it, from one engine to the next."""

    @property
    def cost(self) -> DraftCost: ...

    def open(self, lent: Lent) -> Proposer: ...


class NoDraft:
    cost = DraftCost(max_tokens=0)

    def open(self, lent: Lent) -> Proposer:
        return Proposer()
