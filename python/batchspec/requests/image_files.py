"""From an image as a message or a table names it, to its pixels. Jobs use this before they import torch."""

import base64
import io
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 89_478_485  # from which Pillow takes a file for a decompression bomb
PART_TYPES = ("image", "image_url")  # of a message, in transformers' form and in OpenAI's
_KEYS = (*PART_TYPES, "bytes", "path", "url", "base64")  # of such a part, or of a cell that `datasets` wrote
# Of Pillow's other formats, some would run another program on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")


@dataclass(frozen=True)
class ImageFile:
    """An image that can be read again, so that its pixels need not be kept."""

    source: "str | bytes | Image" = field(repr=False)  # an absolute path, a file's content, or an object
    name: str

    @classmethod
    def of(cls, given: object, number: int, folder: str = "") -> "ImageFile":
        """A prompt's `number`-th image, from a message's part or what it holds. Paths start in `folder`."""
        name, key = f"image {number}", ""
        while isinstance(given, Mapping):
            name = f"the image {given['path']!s:.200}" if given.get("path") else name
            key = next((key for key in _KEYS if given.get(key) is not None), "")
            given = given.get(key)
        if isinstance(given, cls):
            return given
        if isinstance(given, bytes) or hasattr(given, "getexif"):
            return cls(cast("bytes | Image", given), name)
        if isinstance(given, str) and re.match(r"\s*[a-z][a-z0-9+.-]+://", given, re.IGNORECASE):
            raise ValueError(
                f"{name} is a URL, and batchspec fetches none: give a path or a data URL for {given:.80}"
            )
        if isinstance(given, str) and (key == "base64" or given.startswith("data:")):
            try:
                return cls(base64.b64decode(given.rpartition(",")[2]), f"image {number}")
            except ValueError as error:
                raise ValueError(f"image {number} is not valid base64: {error}") from None
        if not isinstance(given, str | os.PathLike):
            raise ValueError(f"{name} must be a PIL image, a path or a data URL, not {type(given).__name__}")
        path = os.fsdecode(given)
        return cls(os.path.join(os.path.abspath(folder), path), f"the image {path:.200}")

    def read(self) -> "Image":
        """Decodes it to RGB: upright, and on white where it is transparent."""
        try:
            from PIL import Image
        except ImportError:
            raise ValueError('images need Pillow: pip install "batchspec[images]"') from None
        source = self.source
        try:
            if isinstance(source, Image.Image):
                return _as_seen(source)
            if isinstance(source, str) and os.path.exists(source) and not os.path.isfile(source):
                raise ValueError("it is not a file")  # a pipe would never end
            with Image.open(
                io.BytesIO(source) if isinstance(source, bytes) else source, "r", _FORMATS
            ) as image:
                if image.format == "TIFF" and (pages := getattr(image, "n_frames", 1)) > 1:
                    raise ValueError(f"it has {pages} pages; give each as an image of its own")
                return _as_seen(image)
        except Image.UnidentifiedImageError:
            raise self.unreadable(f"it is not one of {', '.join(_FORMATS)}") from None
        except Exception as error:  # each format's decoder fails in ways of its own
            raise self.unreadable(getattr(error, "strerror", None) or error) from None

    def unreadable(self, cause: object) -> ValueError:
        return ValueError(f"{self.name} cannot be read: {cause}")


def names_an_image(part: Mapping[str, object]) -> bool:
    """Whether an image part does more than mark a place."""
    return any(part.get(key) is not None for key in _KEYS)


def _as_seen(image: "Image") -> "Image":
    """The image as a viewer shows it. A plain conversion would put transparent ink on black."""
    from PIL import Image, ImageOps

    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(
            f"it has {image.width:,} by {image.height:,} pixels, and the limit is {MAX_PIXELS:,}"
        )
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # a scanner's 16 bits, which would be clipped to white
        image = image.convert("I").point(lambda value: value / 256)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
