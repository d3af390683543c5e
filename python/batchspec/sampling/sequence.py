"""The host's record of one answer in progress. It holds no padding."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from batchspec.sampling.constraint import Constraint
from batchspec.sampling.warpers import Warpers

Processor = Callable[[Tensor, Tensor], Tensor]


@dataclass(eq=False)
class Sequence:
    index: int  # of the prompt
    tokens: list[int]  # the prompt, then the answer so far
    num_prompt_tokens: int
    max_length: int
    sample: int = 0
    eos: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    stop_checks: tuple[Callable[[list[int]], bool], ...] = ()
    processors: tuple[Processor, ...] = ()  # see each committed history exactly once, in order
    warpers: Warpers = field(default_factory=Warpers)
    seed: int | None = None  # None is greedy
    logprobs: list[float] | None = None  # None where they are not wanted
    trace: list[tuple[Tensor, Tensor]] | None = None  # likewise: each new token's logits and scores
    finish_reason: str | None = None
    error: str | None = None
    constraint: Constraint | None = None
    num_top_logprobs: int = 0
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float | None] | None = None  # [None] until scored; a prompt's samples share it
    skip_special_tokens: bool = True
    opens_turn: bool = False  # the answer is a new chat message, and does not continue the prompt's text

    @property
    def shares_prefix(self) -> bool:
        """The first sample is meant to score the prompt, which takes the logits of every position."""
        return self.prompt_logprobs is None or self.sample > 0

    @property
    def awaits_prompt_logprobs(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.num_prompt_tokens

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.num_prompt_tokens :]

    @property
    def remaining(self) -> int:
        return self.max_length - len(self.tokens)

    def commit(self, token: int) -> bool:
        """Append a token, and say whether more may follow."""
        self.tokens.append(token)
        if token in self.eos or any(check(self.tokens) for check in self.stop_checks):
            self.finish_reason = "stop"
        elif not self.remaining:
            self.finish_reason = "length"
        return self.finish_reason is None

    def fail(self, cause: str) -> None:
        self.finish_reason, self.error = "error", cause
