"""Rows to records, through one decoder."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .errors import JobError
from .output import Record
from .rows import Row
from .settings import combine, derive_seed

if TYPE_CHECKING:
    from batchspec import Decoder, Request, Result


@dataclass
class Conversation:
    """A row and the answers to its turns so far."""

    row: Row
    results: list[Result] = field(default_factory=list)

    def prompt(self, chat: bool) -> Any:
        turns = self.row.turns
        if not isinstance(turns[0], str):
            return turns[0]
        texts = [turns[0]]
        for result, turn in zip(self.results, turns[1:], strict=False):
            texts += [result.text or "", turn]
        if not chat:
            return "\n".join(texts)
        return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]

    def record(self) -> Record:
        results = self.results
        record: Record = {
            "id": self.row.id,
            "row": self.row.number,
            "text": results[-1].text,
            "finish_reason": results[-1].finish_reason,
            "num_prompt_tokens": sum(result.num_prompt_tokens for result in results),
            "num_generated_tokens": sum(len(result.token_ids) for result in results),
        }
        if len(results) > 1:
            record["answers"] = [result.text for result in results]
        return record


def error_record(row: Row, reason: object) -> Record:
    return {
        "id": row.id,
        "row": row.number,
        "text": None,
        "finish_reason": "error",
        "num_prompt_tokens": 0,
        "num_generated_tokens": 0,
        "error": f"line {row.line}: {reason}" if row.line else str(reason),
    }


def uses_chat_template(decoder: Decoder, raw: bool) -> bool:
    return not raw and bool(getattr(decoder.tokenizer, "chat_template", None))


class Answerer:
    def __init__(self, decoder: Decoder, settings: Mapping[str, Any], raw: bool) -> None:
        self.decoder = decoder
        self._settings = settings
        self._chat = uses_chat_template(decoder, raw)
        try:
            # Otherwise a bad flag would be reported as a fault of every row.
            decoder.engine(**combine(settings, {})).close()
        except (ValueError, TypeError) as error:
            raise JobError(str(error)) from error

    def answer(self, rows: Iterable[Row], emit: Callable[[Record], None]) -> None:
        """Calls `emit` once for each row, as it finishes. Only the rows being decoded are held."""
        running: dict[int, Conversation] = {}

        def add(conversation: Conversation) -> None:
            try:
                running[engine.add(self._request(conversation))] = conversation
            except (ValueError, TypeError) as error:
                emit(error_record(conversation.row, f"the decoder refused the prompt: {error.__cause__}"))

        def step() -> None:
            for update in engine.step():
                if update.result:
                    conversation = running.pop(update.index)
                    conversation.results.append(update.result)
                    if len(conversation.results) < len(conversation.row.turns):
                        add(conversation)
                    else:
                        emit(conversation.record())

        with self.decoder.engine() as engine:
            for row in rows:
                emit(error_record(row, row.error)) if row.error else add(Conversation(row))
                while not engine._has_room:
                    step()
            while engine.num_unfinished:
                step()

    def _request(self, conversation: Conversation) -> Request:
        from batchspec import Request

        row, turn = conversation.row, len(conversation.results)
        settings = combine(self._settings, row.settings)
        if "seed" not in row.settings:
            settings["seed"] = derive_seed(settings.get("seed", 0), row.id)
        if turn:
            settings["seed"] = derive_seed(settings["seed"], turn)
        return Request(conversation.prompt(self._chat), **settings)
