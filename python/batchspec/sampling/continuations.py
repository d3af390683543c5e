"""Rows that score given tokens, and choose none themselves."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False)
class Continuation:
    """Tokens that follow the first `start` of a prompt's, and what the target makes of them."""

    start: int
    tokens: list[int]
    logprobs: list[float] = field(default_factory=list)
    greedy: list[int] = field(default_factory=list)  # the likeliest token in each one's place
    top_logprobs: list[dict[int, float]] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Branch(NamedTuple):
    """Tokens to feed after a context, but for the last, and the continuations that lie along them."""

    tokens: list[int]
    continuations: list[Continuation]


class Scoring:
    """The continuations of one prompt, as the fewest branches from the context that they all share."""

    def __init__(self, prompt: list[int], continuations: list[Continuation]) -> None:
        self.continuations = continuations
        self.num_context_tokens = first = min(each.start for each in continuations)
        paths = [(prompt[first : each.start] + each.tokens, each) for each in continuations]
        self.branches: list[Branch] = []
        # In this order, a path comes just after one that goes on from it, if there is one.
        for tokens, continuation in sorted(paths, key=lambda pair: pair[0][:-1], reverse=True):
            if not self.branches or self.branches[-1].tokens[: len(tokens) - 1] != tokens[:-1]:
                self.branches.append(Branch(tokens, []))
            self.branches[-1].continuations.append(continuation)
