"""Where a GGUF file lies. The command line reads this before torch is imported."""

import os
import re

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def locate_gguf(name: str | os.PathLike[str], gguf_file: str | None = None) -> tuple[str, str] | None:
    """The folder or repository, and the file in it. None if a name and `gguf_file` mean no GGUF file.

    A name may be the file's path, or `owner/repository/file.gguf` on the Hub.
    """
    name = os.fspath(name)
    if os.path.isdir(name) or not name.lower().endswith(".gguf"):
        return (name, os.fspath(gguf_file)) if gguf_file else None
    folder, file = os.path.split(name)
    parts = name.split("/", 2)
    if len(parts) == 2 and gguf_file and not os.path.exists(name):  # a repository's name ends so
        return name, os.fspath(gguf_file)
    if gguf_file:
        raise ValueError(f"{name} is a GGUF file already, so gguf_file cannot name another")
    if len(parts) < 3 or name.startswith(("/", ".", "~")) or os.path.isdir(parts[0]):
        return folder or ".", file
    return "/".join(parts[:2]), parts[2]


def is_local(name: str) -> bool:
    """Whether a name can only be a path, and so no repository's."""
    return os.path.exists(name) or name.startswith(("/", ".", "~")) or name.count("/") > 1


def gguf_parts(file: str) -> list[str]:
    """The files of a model that may be split, as llama.cpp names them, given any one."""
    if not (match := _PART.fullmatch(file)):
        return [file]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)] or [file]
