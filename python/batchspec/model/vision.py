"""Images as a prompt's media. The model's own code encodes them, up to the call of its text model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol
from weakref import WeakSet

import torch
from torch import Tensor
from transformers import PreTrainedModel

from batchspec import hf_private
from batchspec.cache.row import Row, Run, UnreadableMedia
from batchspec.model.forward.module import RESIDUALS
from batchspec.model.modes import without_cudnn_attention
from batchspec.model.rewrite.clone import clone
from batchspec.model.rewrite.intercept import intercepted
from batchspec.model.rewrite.linears import use_linear_op

ModelInputs = dict[str, Any]  # what a processor gives for a batch: `input_ids`, pixels and their sizes


class _Reached(Exception):
    """Ends a forward at the text model, with that call's keywords."""


@dataclass(frozen=True)
class Vision:
    """How a model takes images, as a probe has found."""

    module: PreTrainedModel
    bidirectional: bool  # an image's tokens see each other in both directions
    cost: float  # the encoder's arithmetic for each token that it gives, over the text model's for one
    backend: str | None = None  # of the linear op, which takes the products that it is faster at

    def encode(self, inputs: ModelInputs) -> Tensor:
        """The embeddings of all the image tokens of a batch, as `Media.embeddings` gives them."""

        def stop(call: object, **keywords: object) -> NoReturn:
            raise _Reached(keywords)

        copy = intercepted(self.module, stop)
        if self.backend:
            use_linear_op(copy, self.backend, always=False)
        try:
            with without_cudnn_attention:
                copy(**on_device(inputs, self.module), use_cache=False)
        except _Reached as reached:
            return image_embeddings(reached.args[0], inputs["input_ids"] == image_token(self.module))
        raise RuntimeError("the model did not call its text model")

    def runs(self, tokens: Sequence[int], key: Callable[[range, range], int]) -> list[Run]:
        """The runs of a prompt's image tokens. `key` gets each one's places, and its part of those tokens."""
        token = image_token(self.module)
        is_image = torch.tensor([False, *(each == token for each in tokens), False], device="cpu")
        runs, count = [], 0
        for start, stop in (is_image[1:] != is_image[:-1]).nonzero().view(-1, 2).tolist():
            places, own = range(start, stop), range(count, count + stop - start)
            runs.append(Run(places, key(places, own), self.bidirectional))
            count = own.stop
        return runs


# Tells how a model takes images, given what makes a sample to probe it on. Raises if it does not.
See = Callable[[Callable[[], ModelInputs]], Vision]


class Pixels(Protocol):
    """Where the images of a batch come from."""

    def load(self) -> ModelInputs:
        """The batch, as the encoder takes it. Raises `ValueError` if its images can no longer be had."""

    def sample(self) -> ModelInputs:
        """A batch on which to probe a model."""

    def forget(self) -> None:
        """Frees what can be loaded again."""


@dataclass(eq=False)
class Encoding:
    """One model's embeddings of a batch's images, from their first use until all rows have read them."""

    vision: Vision
    pixels: Pixels | None  # None if there are only the embeddings
    held: Tensor | None = None
    lasts: bool = False  # the embeddings could not be made again
    is_drafts: bool = False

    def __post_init__(self) -> None:
        self.readers: WeakSet[Row] = WeakSet()
        self._drafts: Encoding | None = None

    def for_draft(self, vision: Vision) -> "Encoding":
        """The same images in a draft's embeddings."""
        if self._drafts is None or self._drafts.vision is not vision:
            self._drafts = Encoding(vision, self.pixels, is_drafts=True)
        return self._drafts


@dataclass(frozen=True, eq=False)
class Images:
    """The `Media` of one prompt, whose image tokens are those of its encoding from `first` on."""

    encoding: Encoding
    runs: Sequence[Run]
    first: int = 0
    positions: Tensor | None = None
    shift: int = 0

    @classmethod
    def of(
        cls, encoding: Encoding, runs: Sequence[Run], positions: Tensor | None, first: int = 0
    ) -> "Images":
        """`positions` are those of the whole prompt, as `generate` would give them."""
        end = runs[-1].places.stop
        if positions is None or positions.dim() == 1:
            return cls(encoding, runs, first)
        return cls(
            encoding, runs, first, positions[:, :end].cpu(), int(positions[-1, -1]) + 1 - positions.shape[1]
        )

    @property
    def num_tokens(self) -> int:
        return sum(len(run.places) for run in self.runs)

    def embeddings(self) -> Tensor:
        encoding = self.encoding
        if encoding.held is None:
            assert encoding.pixels
            try:
                encoding.held = encoding.vision.encode(encoding.pixels.load())
            except (torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except (ValueError, RuntimeError, IndexError) as error:  # as when the text spells a placeholder
                if not encoding.is_drafts:
                    raise UnreadableMedia(f"its images cannot be encoded: {error}", self) from error
                table = encoding.vision.module.get_input_embeddings().weight  # a draft must fail no row
                return table.new_zeros(1, self.num_tokens, table.shape[1])
        return encoding.held[:, self.first : self.first + self.num_tokens]

    def hold(self, row: Row) -> None:
        self.encoding.readers.add(row)

    def release(self, row: Row) -> None:
        encoding = self.encoding
        encoding.readers.discard(row)
        if not (encoding.readers or encoding.lasts):
            encoding.held = None
            if encoding.pixels and not encoding.is_drafts:
                encoding.pixels.forget()


def image_token(module: PreTrainedModel) -> int | None:
    """The id that stands for an image's embeddings in a prompt; None for a model that has none."""
    return getattr(module.config, "image_token_id", None)


def generate_positions(module: PreTrainedModel, inputs: ModelInputs) -> Tensor:
    """`[B, P]` or `[axes, B, P]`: what `generate` gives this batch. A copy makes them, as it keeps a part."""
    others = {name: value for name, value in inputs.items() if name != "input_ids"}
    return hf_private.prompt_positions(clone(module), inputs["input_ids"], others)


def on_device(inputs: ModelInputs, module: PreTrainedModel) -> ModelInputs:
    """The inputs where the model takes them, with pixels in its dtype."""
    device = module.device if module.device.type != "meta" else None

    def place(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        return value.to(device, module.dtype if value.is_floating_point() else None)

    return {name: place(value) for name, value in inputs.items()}


def image_embeddings(keywords: Mapping[str, Any], is_image: Tensor) -> Tensor:
    """What a call of the text model holds for the image tokens."""
    embeddings = keywords["inputs_embeds"]
    added = [part.to(embeddings) for part in keywords.get(RESIDUALS[1]) or ()]
    return torch.stack([embeddings[is_image.to(embeddings.device)], *added])
