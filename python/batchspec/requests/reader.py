"""Reads requests under the settings of one call."""

from transformers import GenerationConfig

from batchspec.messages import Request, ScoreRequest
from batchspec.model.facts import ModelFacts
from batchspec.requests.continuations import ContinuationReader
from batchspec.requests.images import ImageReader
from batchspec.requests.intake import Intake
from batchspec.requests.prompts import Prompt, PromptEncoder
from batchspec.requests.settings import Settings, check_integer, override, resolve
from batchspec.sampling.noise import derive
from batchspec.sampling.sequence import Sequence

# A row that only scores draws no random number, and is as long as what it scores.
_NO_DECODING = {
    "do_sample": False,
    "max_new_tokens": 1,
    "num_return_sequences": 1,
    "response_template": False,
}


class Reader:
    """Checks a call's settings at once, and then turns each of its requests into sequences."""

    def __init__(
        self,
        intake: Intake,
        facts: ModelFacts,
        model_config: GenerationConfig,
        given: Settings,
        images: ImageReader,
    ) -> None:
        self._encode = PromptEncoder(intake.tokenizer, facts, images)
        self._intake, self._facts, self._model_config, self._given = intake, facts, model_config, dict(given)
        seed = self._given.pop("seed", None)
        seed = seed.tolist() if hasattr(seed, "tolist") else seed
        self.seeds = seed if seed is None or isinstance(seed, list | tuple) else check_integer("seed", seed)
        self._settings = resolve(model_config, self._given)
        # Refuses what only the processors' own constructors check, before any prompt is blamed for it.
        harmless = {"seed": 0, "max_new_tokens": 1, "stopping_criteria": None}
        intake.sequences(0, Prompt([0]), self._settings | harmless | {"tool_choice": None}, facts)
        if self._settings.get("tools") and self._settings.get("tool_choice"):
            intake.sequences(0, Prompt([0], True, True), self._settings | harmless, facts)

    def __call__(self, index: int, request: Request) -> list[Sequence]:
        """The request's sequences. A `ValueError` or `TypeError` concerns this request alone."""
        own = dict(request.settings)
        if (seed := own.pop("seed", None)) is None:
            seed = self._seed(index)
        settings = resolve(self._model_config, override(self._given, own)) if own else self._settings
        prompt = self._encode(request.prompt, settings)
        if not (isinstance(request, ScoreRequest) or settings.get("labels")):
            return self._intake.sequences(index, prompt, settings | {"seed": seed}, self._facts)
        (row,) = self._intake.sequences(index, prompt, settings | _NO_DECODING, self._facts)
        reader = ContinuationReader(self._intake.tokenizer, self._facts)
        if isinstance(request, ScoreRequest):
            reader.add_continuations(row, request.continuations)
        else:
            reader.add_labels(row, settings["labels"])
        return [row]

    def _seed(self, index: int) -> int | None:
        if self.seeds is None or isinstance(self.seeds, int):
            return None if self.seeds is None else derive(self.seeds, index)
        if index >= len(self.seeds):
            raise ValueError(f"seed has only {len(self.seeds)} entries")
        seed: int | None = self.seeds[index]
        return seed
