"""From an image as a message names it, to its pixels."""

import base64
import binascii
import io
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 89_478_485  # from which Pillow takes a file for a decompression bomb
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_KEYS = ("image", "image_url", "path", "url", "base64")  # of a part, in transformers' form and in OpenAI's


@dataclass(frozen=True)
class ImageFile:
    """An image that can be read again, so that its pixels need not be kept."""

    source: "str | bytes | Image"  # a path, a file's content, or the caller's own object
    name: str

    @classmethod
    def of(cls, part: Mapping[str, object], number: int) -> "ImageFile":
        """The image of a message's part, which is the prompt's `number`-th."""
        key = next((key for key in _KEYS if part.get(key) is not None), None)
        source, name = part.get(key or ""), f"image {number}"
        source = source.get("url") if isinstance(source, Mapping) else source
        if not isinstance(source, str | os.PathLike):
            if not (isinstance(source, bytes) or type(source).__module__.startswith("PIL.")):
                raise ValueError(
                    f"{name} must be a PIL image, a path or a data URL, not {type(source).__name__}"
                )
            return cls(source, name)  # type: ignore[arg-type]
        text = os.fsdecode(source)
        if re.match(r"\s*[a-z][a-z0-9+.-]+://", text, re.IGNORECASE):
            raise ValueError(
                f"{name} is a URL, and batchspec fetches none: give a path or a data URL for {text:.80}"
            )
        if key != "base64" and not text.startswith("data:"):
            return cls(os.path.abspath(text), f"the image {text:.200}")
        try:
            return cls(base64.b64decode(text.rpartition(",")[2]), name)
        except (binascii.Error, ValueError) as error:
            raise ValueError(f"{name} is not valid base64: {error}") from None

    def read(self) -> "Image":
        """It in RGB: upright, and on white where it is transparent."""
        try:
            from PIL import Image, ImageOps
        except ImportError:
            raise ValueError('images need Pillow: pip install "batchspec[images]"') from None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", Image.DecompressionBombWarning)
                if isinstance(self.source, Image.Image):
                    return _flattened(ImageOps.exif_transpose(_checked(self.source)))
                with _open(self.source) as file:
                    image = Image.open(file, formats=[name for name in _FORMATS if _is_known(name)])
                    if image.format == "TIFF" and (pages := getattr(image, "n_frames", 1)) > 1:
                        raise ValueError(f"it has {pages} pages; give each as an image of its own")
                    return _flattened(ImageOps.exif_transpose(_checked(image)))
        except Image.UnidentifiedImageError:
            raise ValueError(f"{self.name} cannot be read: it is not one of {', '.join(_FORMATS)}") from None
        except Exception as error:  # each format's decoder fails in ways of its own
            raise ValueError(
                f"{self.name} cannot be read: {getattr(error, 'strerror', None) or error}"
            ) from None


def _is_known(format: str) -> bool:
    from PIL import Image

    return format in Image.registered_extensions().values()


def _open(source: str | bytes) -> IO[bytes]:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if os.path.exists(source) and not os.path.isfile(source):  # a pipe would never end
        raise ValueError("it is not a file")
    return open(source, "rb")


def _checked(image: "Image") -> "Image":
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(
            f"it has {image.width:,} by {image.height:,} pixels, and the limit is {MAX_PIXELS:,}"
        )
    return image


def _flattened(image: "Image") -> "Image":
    from PIL import Image

    if image.mode.startswith("I;16"):  # a conversion would clip a scanner's 16 bits to white
        image = image.convert("I").point(lambda value: value / 256)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
