"""The host's record of one answer in progress. It holds no padding."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from batchspec.cache.row import Media
from batchspec.messages import Message
from batchspec.sampling.constraint import Constraint
from batchspec.sampling.continuations import Scoring
from batchspec.sampling.warpers import Warpers

Processor = Callable[[Tensor, Tensor], Tensor]
Parser = Callable[["Sequence", str], Message]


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
    media: Media | None = None
    scoring: Scoring | None = None  # given continuations, which are scored in place of decoding
    conclude: Callable[["Sequence"], None] | None = None  # makes an answer of their scores
    label_probs: dict[str, float] | None = None
    parse: Parser | None = None  # makes a chat's message, given the text
    _unasked: tuple[Callable[[list[int]], bool], ...] | None = None  # the checks that its last token awaits

    @property
    def shares_prefix(self) -> bool:
        """Whether its prompt may be taken from other rows. Scoring one takes the logits of every position."""
        return self.prompt_logprobs is None or self.sample > 0

    @property
    def awaits_prompt_logprobs(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.num_prompt_tokens

    @property
    def label(self) -> str | None:
        """The likeliest of its labels, once they are scored."""
        return max(self.label_probs, key=self.label_probs.__getitem__) if self.label_probs else None

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.num_prompt_tokens :]

    @property
    def remaining(self) -> int:
        return self.max_length - len(self.tokens)

    def set_prompt_logprobs(self, logprobs: list[float]) -> None:
        """Takes those of all tokens but the first. Media's places get None, since no model predicts them."""
        assert self.prompt_logprobs is not None
        self.prompt_logprobs[:] = [None, *logprobs]
        for places, _, _ in self.media.runs if self.media else ():
            self.prompt_logprobs[places.start : places.stop] = [None] * len(places)

    def append(self, token: int) -> None:
        """Adds a token. `settle` then decides whether it is the last."""
        self.tokens.append(token)
        self._unasked = self.stop_checks

    def settle(self) -> bool:
        """Whether more tokens may follow. If a check raises, the next call goes on with that check."""
        if self._unasked is not None and self.finish_reason is None:
            stops = self.tokens[-1] in self.eos
            while self._unasked and not stops:
                stops, self._unasked = self._unasked[0](self.tokens), self._unasked[1:]
            self._unasked = None
            if stops or len(self.tokens) >= self.max_length:
                self.finish_reason = "stop" if stops else "length"
        return self.finish_reason is None

    def fail(self, cause: str) -> None:
        self.finish_reason, self.error = "error", cause
