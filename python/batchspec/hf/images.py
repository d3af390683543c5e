"""The images of a `generate` call, as its rows' media."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from batchspec import hf_private, signals
from batchspec.model.modes import decoding
from batchspec.model.vision import Encoding, Images, ModelInputs, See, image_token
from batchspec.requests.images import run_key
from batchspec.requests.prompts import Prompt

_NOT_FOR_THE_ENCODER = ("use_cache", "logits_to_keep", "cache_position", "cache", "past_key_values")
_ENCODED = "mm_encoder_outputs"


def has_images(inputs: Mapping[str, Any]) -> bool:
    """Whether `generate` has handed over pixels, or what its encoder made of them."""
    encoded, pixels = (
        inputs.get(_ENCODED),
        () if inputs.get("pixel_values") is None else inputs["pixel_values"],
    )
    return bool(len(pixels)) or (isinstance(encoded, Mapping) and encoded.get("image") is not None)


class ImageBatch:
    """A padded batch, of which every `step`-th row is a prompt and the others are its further samples."""

    def __init__(self, ids: Tensor, live: Tensor, step: int, inputs: Mapping[str, Any]) -> None:
        given = {name: value for name, value in inputs.items() if name not in _NOT_FOR_THE_ENCODER}
        self._repeated: ModelInputs = given | {"input_ids": ids, "attention_mask": live.long()}
        # What the caller gave is not repeated, and still has the pixels, which a draft needs.
        own = {name: x for name, x in hf_private.calling_keywords().items() if isinstance(x, Tensor)}
        self._pixels = _GivenPixels(own | {"input_ids": ids[::step], "attention_mask": live[::step].long()})
        self._step, self._prompts = step, list[Prompt]()

    def prompt(self, index: int, see: See) -> Prompt:
        self._prompts = self._prompts or self._encode(see)
        return self._prompts[index]

    def _encode(self, see: See) -> list[Prompt]:
        """Encodes all the images now, since only their embeddings can tell which are the same."""
        repeated, has_pixels = self._repeated, "pixel_values" in self._pixels.inputs
        inputs, step = (
            (self._pixels.inputs, 1) if has_pixels and not repeated.get(_ENCODED) else (repeated, self._step)
        )
        vision = see(inputs.copy)
        with signals.Held(), decoding():
            counts = (inputs["input_ids"] == image_token(vision.module)).sum(1).tolist()
            parts = vision.encode(inputs).split(counts, dim=1)[::step]
        encoding = Encoding(vision, self._pixels if has_pixels else None, torch.cat(parts, dim=1), lasts=True)

        prompts, first, positions = [], 0, repeated.get("position_ids")
        for row, part in zip(range(0, len(repeated["input_ids"]), self._step), parts, strict=True):
            live, media = repeated["attention_mask"][row].bool(), None
            tokens = repeated["input_ids"][row, live].tolist()
            if part.shape[1]:
                own = None if positions is None else positions[..., row, live]
                media = Images.of(
                    encoding, vision.runs(tokens, functools.partial(_key, part, own)), own, first
                )
            prompts.append(Prompt(tokens, media=media))
            first += part.shape[1]
        return prompts


@dataclass
class _GivenPixels:
    inputs: ModelInputs

    def load(self) -> ModelInputs:
        return dict(self.inputs)

    sample = load

    def forget(self) -> None:
        """They are the caller's."""


def _key(embeddings: Tensor, positions: Tensor | None, places: range, own: range) -> int:
    """That of one run. Equal embeddings may still lie in grids of different shapes."""
    content = embeddings[:, own.start : own.stop].contiguous().view(torch.uint8).cpu().numpy().tobytes()
    grid = None if positions is None else positions[..., places.start : places.stop].tolist()
    return run_key(content + repr(grid).encode())
