"""A row's images: where they may lie, and their places in its chat. Nothing here decodes one."""

import os
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

from batchspec.requests.image_files import PART_TYPES, ImageFile, names_an_image

from .errors import JobError
from .formats.jsonl import decoded
from .records import Chat, InputRow

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jp2"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
)
_OUTPUTS = (".jsonl", ".job")


class ImageFolders(NamedTuple):
    """The folders under which a job may read images. A relative path starts in the first."""

    paths: tuple[str, ...] = ()

    @classmethod
    def of(cls, input: str | None, root: str | None) -> "ImageFolders":
        if root is not None and not os.path.isdir(root):
            raise JobError(f"--image-root {root} is not a folder")
        folders = [] if root is None else [root]
        if input is not None and is_folder(input):
            folders.insert(0, input)
        elif input is not None and input not in ("-", "/dev/stdin") and os.path.isfile(input):
            folders.append(os.path.dirname(input))
        return cls(tuple(map(os.path.realpath, folders)))

    def find(self, given: object, number: int) -> ImageFile:
        """Gives a row's `number`-th image, and refuses a path or a link that leads out of the folders."""
        file = ImageFile.of(given.strip() if isinstance(given, str) else given, number, *self.paths[:1])
        if not isinstance(file.source, str):
            return file
        path = os.path.realpath(file.source)
        if not any(map(Path(path).is_relative_to, self.paths)):
            raise ValueError(f"{file.name} is not under the input's folder or --image-root")
        return replace(file, source=path)


def is_folder(input: str | None) -> bool:
    return input not in (None, "-") and os.path.isdir(str(input))


def list_images(folder: str) -> list[str]:
    """Lists the images in a folder and below it, by relative path. Warns of the rest, unless it is hidden."""

    def refuse(error: OSError) -> None:
        raise JobError(f"cannot read {error.filename}: {error.strerror}")

    found, skipped = [], Counter[str]()
    for parent, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        skipped.update("links to folders" for name in folders if Path(parent, name).is_symlink())
        for path in (Path(parent, name) for name in files if not name.startswith(".")):
            if (suffix := path.suffix.lower()) in _SUFFIXES:
                found.append(os.path.relpath(path, folder))
            elif suffix not in _OUTPUTS:
                skipped[suffix or "no extension"] += 1
    if kinds := ", ".join(f"{kind} ({count:,})" for kind, count in skipped.most_common(10)):
        warnings.warn(f"these are skipped in {folder}: {kinds}", stacklevel=2)
    return sorted(found)


def take_images(row: InputRow, column: list[object], folders: ImageFolders) -> None:
    """Lists a row's images, from its column and its chat, whose parts then only mark their places.

    So no path reaches the decoder unchecked. The column's images go to the parts that name none.
    """
    parts: list[dict[str, object]] = []
    row.turns = [
        _with_parts(cast(Chat, turn), parts.append) if isinstance(turn[0], dict) else turn
        for turn in row.turns
    ]
    if column and isinstance(row.turns[0][0], int):
        raise ValueError("token ids have no place for an image")
    if column and parts and (places := sum(not names_an_image(part) for part in parts)) != len(column):
        raise ValueError(f"the row has {len(column)} images, and its messages have places for {places}")
    given = [column.pop(0) if column and not names_an_image(part) else part for part in parts] or column
    row.images = [folders.find(each, number) for number, each in enumerate(given, 1)]


def with_images(chat: Chat, images: list[ImageFile]) -> Chat:
    """Puts images in their places in a chat. If it has none, they open the user's first message."""
    unplaced = list(images)
    chat = _with_parts(chat, lambda _: unplaced.pop(0))
    if not unplaced:
        return chat
    if not (first := next((message for message in chat if message["role"] == "user"), None)):
        raise ValueError("it has no message of the user's to hold its images")
    text = first.get("content")
    rest = text if isinstance(text, list) else [{"type": "text", "text": text}]
    first["content"] = [*({"type": "image", "image": image} for image in unplaced), *rest]
    return chat


def _with_parts(chat: Chat, image_of: Callable[[dict[str, object]], ImageFile | None]) -> Chat:
    """Copies a chat, with each image part holding nothing but what `image_of` makes of it."""

    def copy(part: object) -> object:
        is_image = isinstance(part, dict) and part.get("type") in PART_TYPES
        return {"type": "image", "image": image_of(cast(dict, part))} if is_image else part

    copies = [dict(message) for message in chat]
    for message in copies:
        if isinstance(parts := message.get("content"), list):
            message["content"] = list(map(copy, parts))
    return copies


def images_in(cell: object) -> list[object]:
    """Reads a cell as its images. A table holds a list of them as JSON."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and cell.rstrip().endswith("]"):
        cell = decoded(cell)
    if isinstance(cell, ValueError):
        raise cell
    is_blank = cell is None or (isinstance(cell, str) and not cell.strip())
    return list(cell) if isinstance(cell, list) else [] if is_blank else [cell]
