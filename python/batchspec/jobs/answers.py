"""Rows to records, through one decoder's engine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from batchspec.messages import Request, Result

from .errors import JobError
from .records import JSONL, Answer, Record, RecordFormat, Row
from .settings import combine, derive_seed

if TYPE_CHECKING:
    from batchspec.decoder import Decoder

_FOR_CHATS = ("tools", "chat_template_kwargs")


@dataclass
class Answerer:
    decoder: Decoder
    settings: Mapping[str, Any]
    raw: bool
    system: str | None = None
    format: RecordFormat = JSONL
    target_name: str = ""

    def __post_init__(self) -> None:
        tokenizer = self.decoder.tokenizer
        # Mistral's tokenizers encode chats without a template, and have no such attribute.
        self._chat = not self.raw and bool(getattr(tokenizer, "chat_template", True))
        if self.system is not None and not self._chat:
            raise JobError("--system needs a chat template, and cannot be combined with --raw")
        # Some tokenizers drop the leading space of a token that is decoded alone.
        before = tokenizer.encode("a", add_special_tokens=False)
        skip = len(tokenizer.decode(before))
        self._text_of = functools.cache(lambda token: tokenizer.decode([*before, token])[skip:])
        try:
            # Otherwise a bad flag would be reported as a fault of every row.
            self.decoder.engine(**combine(self.settings, {})).close()
        except (ValueError, TypeError) as error:
            raise JobError(str(error)) from error

    def answer(
        self, rows: Iterable[Row], emit: Callable[[Record], None], ready: Callable[[], bool] = lambda: True
    ) -> None:
        """Calls `emit` once for each row, as it ends. `ready` says if the next row can be had at once."""
        # For each request: its answer so far, and a place for each sample of the turn being decoded.
        running: dict[int, tuple[Answer, list[Any]]] = {}

        def finish(answer: Answer) -> None:
            emit(self.format.write(answer, self.target_name, self._text_of) | answer.row.kept)

        def fail(answer: Answer, reason: str | None) -> None:
            finish(Answer(replace(answer.row, error=reason)))

        def advance(answer: Answer) -> None:
            if answer.row.error or len(answer.results) >= len(answer.row.turns):
                return finish(answer)
            try:
                request = self._request(answer)
                running[engine.add(request)] = answer, [None] * request.settings["num_return_sequences"]
            except (ValueError, TypeError) as error:
                fail(answer, f"the decoder refused the prompt: {error.__cause__ or error}")

        def step() -> None:
            for update in engine.step():
                if update.result is None or update.index not in running:
                    continue
                answer, samples = running[update.index]
                samples[update.sample] = update.result
                if update.result.finish_reason == "error":
                    engine.abort(update.index)  # its other samples
                    fail(running.pop(update.index)[0], update.result.error)
                elif all(samples):
                    answer.results += running.pop(update.index)[1]
                    advance(answer)

        from batchspec.engine.engine import has_room  # which imports torch

        with self.decoder.engine() as engine:
            for row in rows:
                advance(Answer(row))
                while engine.num_unfinished and not (has_room(engine) and ready()):
                    step()
            while engine.num_unfinished:
                step()

    def prompt(self, row: Row, earlier: Iterable[Result] = ()) -> Any:
        """The prompt of the turn that follows the `earlier` answers."""
        prompt = row.turns[0]
        if isinstance(prompt, str):
            texts = [prompt]
            for result, turn in zip(earlier, row.turns[1:], strict=False):
                texts += [result.text or "", turn]
            if row.raw or not self._chat:
                return "\n".join(texts)
            prompt = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
        if self.system is not None and isinstance(prompt[0], dict) and prompt[0]["role"] != "system":
            return [{"role": "system", "content": self.system}, *prompt]
        return prompt

    def _request(self, answer: Answer) -> Request:
        row, turn = answer.row, len(answer.results)
        prompt, settings = self.prompt(row, answer.results), combine(self.settings, row.settings)
        if settings.setdefault("num_return_sequences", 1) > 1 and len(row.turns) > 1:
            raise ValueError("n above 1 cannot be combined with several turns")
        if not isinstance(prompt[0], dict) and (given := [name for name in _FOR_CHATS if settings.get(name)]):
            raise ValueError(f"{given[0]} is for the chat template, which this prompt does not go through")
        if "seed" not in row.settings:
            settings["seed"] = derive_seed(settings.get("seed", 0), row.id)
        if turn:
            settings["seed"] = derive_seed(settings["seed"], turn)
        return Request(prompt, **settings)
