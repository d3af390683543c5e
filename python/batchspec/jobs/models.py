"""Finding and loading models, with short messages for what users get wrong."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchspec.checkpoints.names import gguf_parts, is_local, locate_gguf
from batchspec.draft_names import DRAFT_NAMES

from .errors import JobError, first_line

if TYPE_CHECKING:
    from batchspec.decoder import Decoder

_MODEL_FILES = (
    *("*config.json", "*.safetensors", "*.bin"),
    *("tokenizer*", "vocab.*", "merges.txt", "*tokens*.json", "*.model", "chat_template.*"),
)
_BLOCK_BYTES = 2**14
_BLOCKS = 2**12


def find(target: str, drafts: Iterable[str | None], options: Mapping[str, Any]) -> str:
    """Fails early if any model cannot be found, and returns the target's version."""
    version = _version(target, options)
    for draft in drafts:
        if draft is not None and draft not in (*DRAFT_NAMES, target):
            _version(draft, {**options, "revision": None, "gguf_file": None})
    return version


def _version(name: str, options: Mapping[str, Any]) -> str:
    """Identifies a model's version: by a digest of its files, or by its commit on the Hub."""
    if place := _locate(name, options.get("gguf_file")):
        return _gguf_version(*place, options)
    folder = Path(name)
    if folder.is_dir():
        if not any(folder.glob("*config.json")):
            hint = "; name its GGUF file" * any(folder.glob("*.gguf"))
            raise JobError(f"{name} is not a model's folder: it has no config.json{hint}")
        return _digest(files(name))
    if is_local(name):
        raise JobError(f"{name} is not a folder")
    return _commit(name, options, ("config.json", "adapter_config.json"))


def _gguf_version(name: str, file: str, options: Mapping[str, Any]) -> str:
    if not is_local(name):
        return f"{_commit(name, options, [file])}/{gguf_parts(file)[0]}"
    paths = [Path(name, part) for part in gguf_parts(file)]
    if absent := [path for path in paths if not path.is_file()]:
        raise JobError(f"{absent[0]} is not a file")
    return _digest(paths)


def _locate(name: str, gguf_file: str | None) -> tuple[str, str] | None:
    try:
        return locate_gguf(name, gguf_file)
    except ValueError as error:
        raise JobError(str(error)) from error


def load(target: str, draft: str | None, options: Mapping[str, Any]) -> Decoder:
    """Loads a decoder. Any failure becomes a `JobError` of one line."""
    from transformers.utils import logging

    from batchspec.decoder import Decoder

    logging.disable_progress_bar()
    try:
        return Decoder.from_pretrained(target, draft, **options)
    # The libraries below raise many types for damaged files, absent devices and missing packages.
    except Exception as error:
        raise JobError(f"cannot load the decoder: {first_line(error)}") from error


def files(name: str, gguf_file: str | None = None) -> list[Path]:
    """Lists the local files that a model is loaded from."""
    if place := _locate(name, gguf_file):
        return [path for part in gguf_parts(place[1]) if (path := Path(place[0], part)).is_file()]
    folder = Path(name)
    return sorted({path for pattern in _MODEL_FILES for path in folder.glob(pattern) if path.is_file()})


def _digest(paths: Iterable[Path]) -> str:
    """Hashes a model's files. Of one that is over 64 MiB, that much is sampled, evenly."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(f"{path.name!a} {size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                file.seek(offset)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16]


def _commit(name: str, options: Mapping[str, Any], wanted: Sequence[str]) -> str:
    """The commit of a repository that has one of the wanted files."""
    from huggingface_hub import errors, hf_hub_download, logging, try_to_load_from_cache

    place: dict[str, Any] = {option: options.get(option) for option in ("revision", "cache_dir")}
    offline = options.get("local_files_only", False)
    # Without a network the library retries for a while, with two warnings each time.
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        for file in wanted:
            try:
                path = Path(hf_hub_download(name, file, local_files_only=offline, **place))
                return path.parents[file.count("/")].name
            except errors.RemoteEntryNotFoundError:
                continue
        reason = f"has no {wanted[0]}, so transformers cannot load it"
    except errors.RevisionNotFoundError:
        reason = f"has no revision {place['revision']}"
    except errors.GatedRepoError:
        reason = "is gated; ask for access on its Hub page, then run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "is neither a folder nor a model on the Hub; if it is private, run `hf auth login`"
    # Network faults arrive as the types of whichever HTTP client this release of the library uses.
    except Exception:
        if isinstance(cached := try_to_load_from_cache(name, wanted[-1], **place), str):
            return Path(cached).parents[wanted[-1].count("/")].name
        reason = "is not a folder or in the local cache"
        reason += "" if offline else ", and the Hub cannot be reached"
    finally:
        logging.set_verbosity(verbosity)
    raise JobError(f"{name} {reason}")
