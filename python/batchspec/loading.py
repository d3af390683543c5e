"""Loading by name, and telling whether two models speak the same tokens."""

import os
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def is_name(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def load_tokenizer(name: str) -> Any:
    return AutoTokenizer.from_pretrained(name)


def load_model(name: str, dtype: torch.dtype | str, device: torch.device | str | None) -> Any:
    if (
        isinstance(dtype, str)
        and dtype != "auto"
        and not isinstance(getattr(torch, dtype, None), torch.dtype)
    ):
        raise ValueError(f'dtype must be "auto" or the name of a torch dtype, not {dtype!r}')
    if device == "auto":
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map="auto")
    try:
        device = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {device!r} cannot be used: {error}") from error
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)


def tokenizer_difference(target: Any, draft: Any, tokenizer: Any) -> str | None:
    """A plain sign that the draft's token ids mean something else, from files that are already on disk."""
    ours = _local_tokenizer(target) if tokenizer is None else tokenizer
    if ours is not None and (theirs := _local_tokenizer(draft)) is not None:
        first, second = ours.get_vocab(), theirs.get_vocab()
        shared = sum(second.get(token) == id_ for token, id_ in first.items())
        differ = shared < 0.9 * min(len(first), len(second))
        return f"the tokenizers differ, and give only {shared} tokens the same id" if differ else None
    sizes = [model.get_input_embeddings().weight.shape[0] for model in (target, draft)]
    if min(sizes) < 0.8 * max(sizes):  # more than padding or added tokens explain
        return f"the tokenizers seem to differ, with vocabularies of {sizes[0]} and {sizes[1]}"
    return None


def _local_tokenizer(model: Any) -> Any:
    if not model.name_or_path:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            model.name_or_path, local_files_only=True, trust_remote_code=False
        )
    except Exception:  # this only serves a warning, and a model need not come with a tokenizer
        return None
    # Without its files, a tokenizer may load with its special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 2 else None
