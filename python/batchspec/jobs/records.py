"""A row, its answer, and the record that output format 1 makes of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchspec.messages import Result

Record = dict[str, Any]
TokenText = Callable[[int], str]


@dataclass
class Row:
    number: int
    own_id: int | str | None = None
    line: int | None = None
    # One string per turn, or a single list of chat messages or token ids.
    turns: list[Any] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    raw: bool = False  # its text never goes through the chat template
    kept: dict[str, Any] = field(default_factory=dict)

    @property
    def id(self) -> int | str:
        return self.number if self.own_id is None else self.own_id

    @property
    def located_error(self) -> str:
        return f"line {self.line}: {self.error}" if self.line else str(self.error)


@dataclass
class Answer:
    row: Row
    results: list[Result] = field(default_factory=list)  # of each turn, or of each sample of the only turn

    @property
    def samples(self) -> list[Result]:
        """The results of the last turn."""
        return self.results[len(self.row.turns) - 1 :]

    @property
    def num_prompt_tokens(self) -> int:
        return sum(result.num_prompt_tokens for result in self.results[: len(self.row.turns)])

    @property
    def num_generated_tokens(self) -> int:
        return sum(len(result.token_ids) for result in self.results)


class RecordFormat(NamedTuple):
    fields: tuple[str, ...]  # all that a record can have
    write: Callable[[Answer, str, TokenText], Record]  # the string is the target's name
    row_number: Callable[[Record], int]
    failed: Callable[[Record], bool]


def finite(logprob: float | None) -> float | None:
    """JSON has neither NaN nor infinity. The stand-in for the second is OpenAI's."""
    return None if logprob is None or math.isnan(logprob) else max(logprob, -9999.0)


def _record(answer: Answer, target: str, text_of: TokenText) -> Record:
    samples = [_sample(result, text_of) for result in answer.samples]
    record: Record = {
        "id": answer.row.id,
        "row": answer.row.number,
        "text": None,
        "finish_reason": "error",
        "num_prompt_tokens": answer.num_prompt_tokens,
        "num_generated_tokens": answer.num_generated_tokens,
    }
    if answer.row.error:
        return record | {"error": answer.row.located_error}
    if len(answer.row.turns) > 1:
        record["answers"] = [result.text for result in answer.results]
    if len(samples) > 1:
        record["samples"] = samples
    if (logprobs := answer.samples[0].prompt_logprobs) is not None:
        record["prompt_logprobs"] = list(map(finite, logprobs))
    return record | samples[0]


def _sample(result: Result, text_of: TokenText) -> Record:
    sample: Record = {"text": result.text, "finish_reason": result.finish_reason}
    if result.logprobs is not None:
        sample["tokens"] = list(map(text_of, result.token_ids))
        sample["logprobs"] = list(map(finite, result.logprobs))
    if result.top_logprobs is not None:
        sample["top_logprobs"] = [
            [{"token_id": id_, "token": text_of(id_), "logprob": finite(value)} for id_, value in top.items()]
            for top in result.top_logprobs
        ]
    return sample


JSONL = RecordFormat(
    (
        *("id", "row", "text", "finish_reason", "num_prompt_tokens", "num_generated_tokens", "error"),
        *("answers", "samples", "tokens", "logprobs", "top_logprobs", "prompt_logprobs"),
    ),
    _record,
    lambda record: record["row"],
    lambda record: record["finish_reason"] == "error",
)
