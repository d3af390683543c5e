"""A row, its answer, and the record that output format 1 makes of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchspec.messages import Result

Record = dict[str, Any]
Spell = Callable[[int], str]  # a token's text


@dataclass
class Row:
    number: int
    id: int | str
    line: int | None = None
    # One string per turn, or a single list of chat messages or token ids.
    turns: list[Any] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    raw: bool = False  # its text never goes through the chat template
    kept: dict[str, Any] = field(default_factory=dict)


@dataclass
class Answer:
    row: Row
    results: list[Result] = field(default_factory=list)  # of each turn, or of each sample of the only turn
    error: str | None = None

    @classmethod
    def failure(cls, row: Row, reason: object) -> "Answer":
        return cls(row, error=f"line {row.line}: {reason}" if row.line else str(reason))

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
    write: Callable[[Answer, str, Spell], Record]  # the string is the target's name
    outcome: Callable[[Record], tuple[int, bool]]  # the row's number, and whether it failed


def finite(logprob: float | None) -> float | None:
    """JSON has no infinity. This is OpenAI's stand-in."""
    return logprob and max(logprob, -9999.0)


def _record(answer: Answer, target: str, spell: Spell) -> Record:
    samples = [_sample(result, spell) for result in answer.samples]
    record: Record = {
        "id": answer.row.id,
        "row": answer.row.number,
        "text": None,
        "finish_reason": "error",
        "num_prompt_tokens": answer.num_prompt_tokens,
        "num_generated_tokens": answer.num_generated_tokens,
    }
    if answer.error:
        return record | {"error": answer.error}
    if len(answer.row.turns) > 1:
        record["answers"] = [result.text for result in answer.results]
    if len(samples) > 1:
        record["samples"] = samples
    if (logprobs := answer.samples[0].prompt_logprobs) is not None:
        record["prompt_logprobs"] = list(map(finite, logprobs))
    return record | samples[0]


def _sample(result: Result, spell: Spell) -> Record:
    sample: Record = {"text": result.text, "finish_reason": result.finish_reason}
    if result.logprobs is not None:
        sample["tokens"] = list(map(spell, result.token_ids))
        sample["logprobs"] = list(map(finite, result.logprobs))
    if result.top_logprobs is not None:
        sample["top_logprobs"] = [
            [{"token_id": id_, "token": spell(id_), "logprob": finite(value)} for id_, value in top.items()]
            for top in result.top_logprobs
        ]
    return sample


JSONL = RecordFormat(
    (
        *("id", "row", "text", "finish_reason", "num_prompt_tokens", "num_generated_tokens", "error"),
        *("answers", "samples", "tokens", "logprobs", "top_logprobs", "prompt_logprobs"),
    ),
    _record,
    lambda record: (record["row"], record["finish_reason"] == "error"),
)
