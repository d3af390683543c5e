"""Chats with images, through the model's own processor."""

import hashlib
import itertools
from bisect import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from transformers import ProcessorMixin

from batchspec.model.vision import Encoding, Images, ModelInputs, See, Vision, generate_positions, image_token
from batchspec.requests.chat import Chat, Message
from batchspec.requests.image_files import ImageFile

if TYPE_CHECKING:
    from PIL.Image import Image

_PROMPTS_WITH_PIXELS = 8  # that wait for their prefill. The images of any others are read again then.
SAMPLE = ImageFile(b"P6 84 56 255 " + bytes(i * i % 251 for i in range(84 * 56 * 3)), "a sample")
_TILING = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches")  # which would make a probe slow


class ImageReader:
    """Reads the images of one call's chats. It keeps what stands for each, and the pixels of only a few.

    Args:
        processor: finds the processor, or raises with the reason that there is none.
        apart: whether an image's embeddings may be shared with a prompt whose later images differ.
    """

    def __init__(self, processor: Callable[[], ProcessorMixin], see: See, apart: bool) -> None:
        self._processor, self.see, self._apart = processor, see, apart
        self._kept: WeakKeyDictionary[_ChatPixels, ModelInputs] = WeakKeyDictionary()

    def __call__(self, chat: Chat) -> tuple[list[int], Images]:
        """The prompt's ids and its media. Any fault of an image shows now."""
        images = [file.read() for file in chat.images]
        vision, processor = self.see(lambda: sample(self._processor())), self._processor()
        inputs, digests = chat.process(processor, images), list(map(_digest, images))
        tokens = inputs["input_ids"][0].tolist()
        if not (count := tokens.count(image_token(vision.module))):
            raise ValueError("the chat template leaves its images out")
        # A run's key stands for its own image and those before it, or else for all, and for their processing.
        ends, how = self._ends(processor, vision, images, chat, count), repr(chat.images_kwargs).encode()
        keys = [run_key(b"".join(digests[:n]) + how) for n in (*range(1, len(ends)), len(images))]
        runs = vision.runs(tokens, lambda _, own: keys[bisect(ends, own[-1])])

        pixels = _ChatPixels(chat, digests, processor, self._kept)
        if len(self._kept) < _PROMPTS_WITH_PIXELS:
            self._kept[pixels] = inputs
        positions = generate_positions(vision.module, inputs)[..., 0, :]
        return tokens, Images.of(Encoding(vision, pixels), runs, positions)

    def _ends(
        self, processor: ProcessorMixin, vision: Vision, images: "list[Image]", chat: Chat, count: int
    ) -> list[int]:
        """How many image tokens there are up to the end of each image, or only of the last."""
        if len(images) == 1 or not self._apart:
            return [count]
        alone = (_with_only(processor, image, chat.images_kwargs)["input_ids"] for image in images)
        ends = list(itertools.accumulate(int((ids == image_token(vision.module)).sum()) for ids in alone))
        return ends if ends[-1] == count else [count]


@dataclass(eq=False)
class _ChatPixels:
    chat: Chat
    digests: list[bytes]
    processor: ProcessorMixin
    kept: "WeakKeyDictionary[_ChatPixels, ModelInputs]"

    def load(self) -> ModelInputs:
        if inputs := self.kept.get(self):
            return inputs
        images = [file.read() for file in self.chat.images]
        for file, image, digest in zip(self.chat.images, images, self.digests, strict=True):
            if _digest(image) != digest:
                raise ValueError(f"{file.name} has changed since its request was added")
        return self.chat.process(self.processor, images)

    def sample(self) -> ModelInputs:
        return sample(self.processor)

    def forget(self) -> None:
        self.kept.pop(self, None)


def sample(processor: ProcessorMixin) -> ModelInputs:
    """The inputs of a chat about a small image, on which to probe a model."""
    untiled = {name: False for name in _TILING if getattr(processor.image_processor, name, False)}
    return _with_only(processor, SAMPLE.read(), untiled)


def _with_only(processor: ProcessorMixin, image: "Image", images_kwargs: Mapping[str, object]) -> ModelInputs:
    """The inputs of a short chat about one image."""
    chat = Chat(processor.tokenizer, about(image), {"images_kwargs": images_kwargs})
    return chat.process(processor, [image])


def about(image: object) -> list[Message]:
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "What is this?"}]
    return [{"role": "user", "content": parts}]


def _digest(image: "Image") -> bytes:
    return hashlib.sha256(repr(image.size).encode() + hashlib.sha256(image.tobytes()).digest()).digest()


def run_key(content: bytes) -> int:
    """A `Run`'s key for this content. It has 256 bits, since equal keys are taken for equal images."""
    return -2 - int.from_bytes(hashlib.sha256(content).digest(), "little")
