"""What callers hand to a decoder, and what they get back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]  # of a chat: a role, content, and whatever else its template has
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # the first is the standard name


class Request:
    """A prompt with settings of its own, which take precedence over those of the call."""

    def __init__(self, prompt: Any, **settings: Any) -> None:
        self.prompt = prompt
        self.settings = settings


class ScoreRequest(Request):
    """A prompt with the continuations to score after it, each by the index of its pair."""

    def __init__(self, prompt: object, **settings: object) -> None:
        super().__init__(prompt, **settings)
        self.continuations: dict[int, object] = {}


def number_of(prompt: object, index: int) -> int:
    """The place by which the caller knows an engine's `index`-th prompt."""
    return min(prompt.continuations) if isinstance(prompt, ScoreRequest) else index


def as_request(prompt: object, defaults: Mapping[str, object]) -> Request:
    """A prompt or `Request` as a request that also has these settings, unless it has its own."""
    request = prompt if isinstance(prompt, Request) else Request(prompt)
    return Request(request.prompt, **{**defaults, **request.settings}) if defaults else request


@dataclass(frozen=True)
class Result:
    token_ids: list[int]  # the new tokens, with the EOS or the token that completed a stop string
    text: str | None  # without special tokens or the stop string; None if the decoder has no tokenizer
    finish_reason: str  # "stop" or "length"; from an engine also "abort" or "error"
    num_prompt_tokens: int
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None  # the likeliest tokens in each new token's place
    prompt_logprobs: list[float | None] | None = None  # None for the first token, and for an image's
    error: str | None = None  # the cause, where `finish_reason` is "error"
    label_probs: dict[str, float] | None = None  # under `labels`, in their order; they add up to 1
    message: Message | None = None  # a chat's answer, with its reasoning and tool calls parsed


@dataclass(frozen=True)
class Score:
    """What the target makes of a continuation."""

    token_ids: list[int]
    logprobs: list[float]  # of each token, given the prompt and the tokens before it
    is_greedy: bool  # whether each token is the likeliest in its place


@dataclass(frozen=True)
class Update:
    """What one round added to one sequence."""

    index: int  # of the prompt
    sample: int  # which of its `num_return_sequences`
    token_ids: list[int]
    text: str | None
    result: Result | None  # the whole answer, in the sequence's last update
