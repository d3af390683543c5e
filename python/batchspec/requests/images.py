"""Chats with images, through the model's own processor."""

import hashlib
import itertools
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from transformers import ProcessorMixin

from batchspec.model.vision import Encoding, Images, ModelInputs, See, Vision, generate_positions, image_token
from batchspec.requests.chat import Chat
from batchspec.requests.image_files import ImageFile

if TYPE_CHECKING:
    from PIL.Image import Image

_PROMPTS_WITH_PIXELS = 8  # that wait for their prefill. The images of any others are read again then.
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
        # A run's key stands for its own image and those before it, or else for all.
        ends = self._ends(processor, vision, images, count)
        keys = [_key(digests[: n + 1]) for n in range(len(ends) - 1)] + [_key(digests)]
        runs = vision.runs(tokens, lambda _, own: keys[bisect(ends, own[-1])])

        pixels = _ChatPixels(chat, digests, processor, self._kept)
        if len(self._kept) < _PROMPTS_WITH_PIXELS:
            self._kept[pixels] = inputs
        positions = generate_positions(vision.module, inputs)[..., 0, :]
        return tokens, Images.of(Encoding(vision, pixels), runs, positions)

    def _ends(
        self, processor: ProcessorMixin, vision: Vision, images: "list[Image]", count: int
    ) -> list[int]:
        """How many image tokens there are up to the end of each image, or only of the last."""
        if len(images) == 1 or not self._apart:
            return [count]
        alone = (_with_only(processor, image)["input_ids"] == image_token(vision.module) for image in images)
        ends = list(itertools.accumulate(int(is_image.sum()) for is_image in alone))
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
    """A chat with a small image that is nowhere the same."""
    image = ImageFile(b"P6 84 56 255 " + bytes(i * i % 251 for i in range(84 * 56 * 3)), "a sample").read()
    untiled = {name: False for name in _TILING if getattr(processor.image_processor, name, False)}
    return _with_only(processor, image, **untiled)


def _with_only(processor: ProcessorMixin, image: "Image", **keywords: bool) -> ModelInputs:
    """The inputs of a short chat about one image."""
    parts = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    return dict(processor(text=[text], images=[[image]], return_tensors="pt", **keywords))


def _digest(image: "Image") -> bytes:
    return hashlib.sha256(repr(image.size).encode() + hashlib.sha256(image.tobytes()).digest()).digest()


def _key(digests: list[bytes]) -> int:
    return run_key(b"".join(digests))


def run_key(content: bytes) -> int:
    """A `Run`'s key for this content. It has 256 bits, since equal keys are taken for equal images."""
    return -2 - int.from_bytes(hashlib.sha256(content).digest(), "little")
