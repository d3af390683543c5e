"""A row, its answer, and the record that output format 1 makes of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchspec.messages import Result
from batchspec.requests.image_files import ImageFile
from batchspec.spelling import Spelling

Record = dict[str, Any]  # a JSON object
Chat = list[dict[str, object]]
Prompt = str | list[int] | Chat


@dataclass
class InputRow:
    """One checked row of a job's input, or the error that it gets in place of an answer."""

    number: int
    own_id: int | str | None = None
    line: int | None = None
    turns: list[Prompt] = field(default_factory=list)  # several are all text, unless they are `separate`
    settings: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    raw: bool = False  # its text never goes through the chat template
    separate: bool = False  # `turns` are prompts that do not see each other
    kept: dict[str, object] = field(default_factory=dict)
    images: list[ImageFile] = field(default_factory=list)  # in the order of their places in the first turn

    @property
    def id(self) -> int | str:
        return self.number if self.own_id is None else self.own_id

    @property
    def located_error(self) -> str:
        return f"line {self.line}: {self.error}" if self.line else str(self.error)


@dataclass
class Answer:
    """What has been decoded for a row."""

    row: InputRow
    results: list[Result] = field(default_factory=list)  # the samples of each turn or prompt, in a row

    @property
    def samples(self) -> list[Result]:
        """The results of the last turn, or of all the separate prompts."""
        return self.results if self.row.separate else self.results[len(self.row.turns) - 1 :]

    @property
    def num_prompt_tokens(self) -> int:
        firsts = self.results[:: len(self.results) // len(self.row.turns)] if self.results else []
        return sum(result.num_prompt_tokens for result in firsts)

    @property
    def num_generated_tokens(self) -> int:
        return sum(len(result.token_ids) for result in self.results)


class RecordFormat(NamedTuple):
    """How records of one kind are written, and what is read back from them."""

    fields: tuple[str, ...]  # those of a record that `--keep` may not replace
    write: Callable[[Answer, str, Spelling], Record]  # the string is the target's name
    row_number: Callable[[Record], int]
    finish_reasons: Callable[[Record], list[str]]  # of each sample


def finite(logprob: float | None) -> float | None:
    """Replaces what JSON lacks: NaN by null, and minus infinity by OpenAI's stand-in."""
    return None if logprob is None or math.isnan(logprob) else max(logprob, -9999.0)


def _record(answer: Answer, target: str, spelling: Spelling) -> Record:
    samples = [_sample(result, spelling) for result in answer.samples]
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
    if answer.row.separate:
        for sample, result in zip(samples, answer.samples, strict=True):
            if result.prompt_logprobs is not None:
                sample["prompt_logprobs"] = list(map(finite, result.prompt_logprobs))
    elif len(answer.row.turns) > 1:
        record["answers"] = [result.text for result in answer.results]
    if len(samples) > 1:
        record["samples"] = samples
    if (logprobs := answer.samples[0].prompt_logprobs) is not None:
        record["prompt_logprobs"] = list(map(finite, logprobs))
    return record | samples[0]


def _sample(result: Result, spelling: Spelling) -> Record:
    sample: Record = {"text": result.text, "finish_reason": result.finish_reason}
    if result.label_probs is not None:
        sample["label_probs"] = result.label_probs
    if result.message is not None:
        sample["message"] = result.message
    if result.logprobs is not None:
        sample["tokens"] = list(map(spelling.text, result.token_ids))
        sample["logprobs"] = list(map(finite, result.logprobs))
    if result.top_logprobs is not None:
        sample["top_logprobs"] = [
            [
                {"token_id": id_, "token": spelling.text(id_), "logprob": finite(value)}
                for id_, value in top.items()
            ]
            for top in result.top_logprobs
        ]
    return sample


JSONL = RecordFormat(
    (
        *("id", "row", "text", "finish_reason", "num_prompt_tokens", "num_generated_tokens", "error"),
        *("answers", "samples", "tokens", "logprobs", "top_logprobs", "prompt_logprobs", "label_probs"),
    ),
    _record,
    lambda record: record["row"],
    lambda record: [sample["finish_reason"] for sample in record.get("samples", [record])],
)
