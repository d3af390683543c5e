"""Finding and loading models, with short messages for what users get wrong."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
            _version(draft, {**options, "revision": None})
    return version


def _version(name: str, options: Mapping[str, Any]) -> str:
    """Identifies a model's version: by a digest of its folder, or by its commit on the Hub."""
    folder = Path(name)
    if folder.is_dir():
        if not any(folder.glob("*config.json")):
            raise JobError(f"{name} is not a model's folder: it has no config.json")
        return _digest(folder)
    if folder.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise JobError(f"{name} is not a folder")
    return _commit(name, options)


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


def files(folder: Path) -> list[Path]:
    """Lists the files of a folder that a model is loaded from."""
    return sorted({path for pattern in _MODEL_FILES for path in folder.glob(pattern) if path.is_file()})


def _digest(folder: Path) -> str:
    """Hashes a model's files. Of one that is over 64 MiB, that much is sampled, evenly."""
    digest = hashlib.sha256()
    for path in files(folder):
        size = path.stat().st_size
        digest.update(f"{path.name!a} {size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                file.seek(offset)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16]


def _commit(name: str, options: Mapping[str, Any]) -> str:
    from huggingface_hub import errors, hf_hub_download, logging, try_to_load_from_cache

    place: dict[str, Any] = {option: options.get(option) for option in ("revision", "cache_dir")}
    offline = options.get("local_files_only", False)
    # Without a network the library retries for a while, with two warnings each time.
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        for file in ("config.json", "adapter_config.json"):
            try:
                return Path(hf_hub_download(name, file, local_files_only=offline, **place)).parent.name
            except errors.RemoteEntryNotFoundError:
                continue
        reason = "has no config.json, so transformers cannot load it"
    except errors.RevisionNotFoundError:
        reason = f"has no revision {place['revision']}"
    except errors.GatedRepoError:
        reason = "is gated; ask for access on its Hub page, then run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "is neither a folder nor a model on the Hub; if it is private, run `hf auth login`"
    # Network faults arrive as the types of whichever HTTP client this release of the library uses.
    except Exception:
        if isinstance(cached := try_to_load_from_cache(name, "adapter_config.json", **place), str):
            return Path(cached).parent.name
        reason = "is not a folder or in the local cache"
        reason += "" if offline else ", and the Hub cannot be reached"
    finally:
        logging.set_verbosity(verbosity)
    raise JobError(f"{name} {reason}")
