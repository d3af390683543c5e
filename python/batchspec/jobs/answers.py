"""Rows to records, through one decoder's engine."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, cast

from batchspec.messages import Request, Result
from batchspec.spelling import Spelling

from .errors import JobError
from .images import with_images
from .records import JSONL, Answer, Chat, InputRow, Prompt, Record, RecordFormat
from .settings import combine, derive_seed

if TYPE_CHECKING:
    from batchspec.decoder import Decoder

_ROLES = ("user", "assistant")
_FOR_CHATS = ("tools", "chat_template_kwargs")


@dataclass
class _Turn:
    """The requests that run for a row at one time: that of a turn, or those of its separate prompts."""

    answer: Answer
    indices: list[int] = field(default_factory=list)
    num_samples: int = 0
    has_message: bool = False  # one that would only repeat the text is left out
    results: dict[tuple[int, int], Result] = field(default_factory=dict)  # by request and sample


@dataclass
class Answerer:
    """Answers rows under a job's settings."""

    decoder: Decoder
    settings: Mapping[str, Any]
    raw: bool
    system: str | None = None
    format: RecordFormat = JSONL
    target_name: str = ""
    parses: bool = True  # False finishes a job that began before answers were parsed

    def __post_init__(self) -> None:
        tokenizer = self.decoder.tokenizer
        # Mistral's tokenizers encode chats without a template, and have no such attribute.
        self._chat = not self.raw and bool(getattr(tokenizer, "chat_template", True))
        if self.system is not None and not self._chat:
            raise JobError("--system needs a chat template, and cannot be combined with --raw")
        self._spelling = Spelling(tokenizer)

        from batchspec.requests.responses import default_template  # which imports torch

        self.has_template = default_template(tokenizer, self.decoder.target.config) is not None
        try:
            # Otherwise a bad flag would be reported as a fault of every row.
            self.decoder.engine(**combine(self.settings, {})).close()
        except (ValueError, TypeError) as error:
            raise JobError(str(error)) from error

    def check_images(self) -> None:
        """Stops a job of images whose decoder can take none, or every row would get that as its error."""
        from batchspec.requests.images import SAMPLE, about  # which imports torch

        if self.raw:
            raise JobError("images go through the chat template, and cannot be combined with --raw")
        try:
            with self.decoder.engine(
                max_new_tokens=1, images_kwargs=self.settings.get("images_kwargs")
            ) as engine:
                engine.add(about(SAMPLE))
        except ValueError as error:
            raise JobError(str(error.__cause__ or error)) from error

    def answer(
        self,
        rows: Iterable[InputRow],
        emit: Callable[[Record], None],
        ready: Callable[[], bool] = lambda: True,
    ) -> None:
        """Calls `emit` once for each row, as it ends. `ready` says if the next row can be had at once."""
        running: dict[int, _Turn] = {}  # by the index of each of its requests

        def finish(answer: Answer) -> None:
            emit(self.format.write(answer, self.target_name, self._spelling) | answer.row.kept)

        def fail(turn: _Turn, reason: str | None) -> None:
            for index in turn.indices:
                engine.abort(index)
                del running[index]
            finish(Answer(replace(turn.answer.row, error=reason)))

        def advance(answer: Answer) -> None:
            row, turn = answer.row, _Turn(answer)
            if row.error or len(answer.results) >= len(row.turns):
                return finish(answer)
            try:
                for place in range(len(row.turns)) if row.separate else [len(answer.results)]:
                    request = self._request(answer, place)
                    turn.indices.append(index := engine.add(request))
                    turn.num_samples += request.settings["num_return_sequences"]
                    turn.has_message = self._has_message(request.settings)
                    running[index] = turn
            except (ValueError, TypeError) as error:
                fail(turn, f"the decoder refused the prompt: {error.__cause__ or error}")

        def step() -> None:
            for update in engine.step():
                if update.result is None or update.index not in running:
                    continue
                turn = running[update.index]
                result = update.result if turn.has_message else replace(update.result, message=None)
                turn.results[update.index, update.sample] = result
                if update.result.finish_reason == "error":
                    fail(turn, update.result.error)
                elif len(turn.results) == turn.num_samples:
                    for index in turn.indices:
                        del running[index]
                    turn.answer.results += [turn.results[key] for key in sorted(turn.results)]
                    advance(turn.answer)

        from batchspec.engine.engine import has_room  # which imports torch

        with self.decoder.engine() as engine:
            for row in rows:
                advance(Answer(row))
                while engine.num_unfinished and not (has_room(engine) and ready()):
                    step()
            while engine.num_unfinished:
                step()

    def prompt(self, row: InputRow, earlier: Iterable[Result] = ()) -> Prompt:
        """Builds the prompt of the turn that follows the `earlier` answers."""
        prompt = row.turns[0]
        if isinstance(prompt, str):
            texts = [prompt]
            for result, turn in zip(earlier, row.turns[1:], strict=False):
                texts += [result.text or "", str(turn)]
            if (row.raw or not self._chat) and not row.images:
                return "\n".join(texts)
            chat: Chat = [{"role": _ROLES[i % 2], "content": text} for i, text in enumerate(texts)]
        elif isinstance(prompt[0], dict):
            chat = cast(Chat, prompt)
        else:
            return prompt
        if self.system is not None and chat[0]["role"] != "system":
            chat = [{"role": "system", "content": self.system}, *chat]
        return with_images(chat, row.images) if row.images else chat

    def _has_message(self, settings: Mapping[str, object]) -> bool:
        template = settings.get("response_template", self.has_template)
        return self.parses and bool(template or settings.get("tools"))

    def _request(self, answer: Answer, place: int) -> Request:
        """Builds the request for `turns[place]` of the answer's row."""
        row, settings = answer.row, combine(self.settings, answer.row.settings)
        prompt = row.turns[place] if row.separate else self.prompt(row, answer.results)
        if settings.setdefault("num_return_sequences", 1) > 1 and len(row.turns) > 1 and not row.separate:
            raise ValueError("n above 1 cannot be combined with several turns")
        if not isinstance(prompt[0], dict) and (given := [name for name in _FOR_CHATS if settings.get(name)]):
            raise ValueError(f"{given[0]} is for the chat template, which this prompt does not go through")
        if not self.parses:
            settings["response_template"] = False
        if "seed" not in row.settings:
            settings["seed"] = derive_seed(settings.get("seed", 0), row.id)
        if place and not (row.separate and "seed" in row.settings):
            settings["seed"] = derive_seed(settings["seed"], place)
        return Request(prompt, **settings)
