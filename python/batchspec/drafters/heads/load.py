"""Tells the kinds of head apart by their configs, and loads each for a target."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from batchspec.drafters.heads.checkpoint import Checkpoint
from batchspec.drafters.heads.dflash import ASSISTANT, DFlash, is_dflash
from batchspec.drafters.heads.eagle3 import Eagle3, is_eagle3
from batchspec.drafters.heads.head import Head, place_of
from batchspec.drafters.heads.mtp import Mtp
from batchspec.errors import UnsupportedModelError
from batchspec.model.probe.refusal import refusing


def load_head(name: str, target: Any, hub: Mapping[str, Any]) -> Head | None:
    """The head in a folder or on the Hub, or None if that holds an ordinary model."""
    checkpoint = Checkpoint(name, hub)
    stored = checkpoint.config()
    with _refusing(f"{name} cannot be used as a draft"):
        if (form := stored.get("speculators_model_type", "eagle3")) != "eagle3":
            raise UnsupportedModelError(f"speculators' {form!r} form is not implemented, only its 'eagle3'")
        head: DFlash | Eagle3
        if is_dflash(stored):
            with refusing(), torch.device("meta"):
                head = DFlash(stored)
        elif is_eagle3(stored):
            with refusing(), torch.device("meta"):
                head = Eagle3(stored, target.config.get_text_config(decoder=True).num_hidden_layers)
        elif "medusa_num_heads" in stored:
            raise UnsupportedModelError("it is Medusa, which is not implemented")
        elif stored.get("num_hidden_layers") == 1 and checkpoint.tensors("fc.weight".__eq__):
            raise UnsupportedModelError("it is EAGLE-1 or EAGLE-2, and only EAGLE-3 is implemented")
        else:
            return None
        head.check(target)  # before the weights are fetched
        head.load(checkpoint.tensors(), target)
        return head.to(*place_of(target)).eval()


def load_mtp(target: Any, hub: Mapping[str, Any]) -> Head:
    with _refusing(f'{type(target).__name__} does not support draft="mtp"'):
        return Mtp(target, Checkpoint(target.name_or_path, hub)).eval()


def as_head(draft: Any, target: Any) -> Head | None:
    """`draft` as a head that suits the target, or None if it is another kind of draft."""
    if isinstance(draft, str) and draft == "mtp":
        return load_mtp(target, {})
    if isinstance(draft, Head):
        with _refusing("the draft cannot be used"):
            draft.check(target)
            place_of(target)
        return draft
    if getattr(getattr(draft, "config", None), "model_type", None) != ASSISTANT:
        return None
    with _refusing(f"{type(draft).__name__} cannot be used as a draft"):
        with torch.device("meta"):
            head = DFlash(draft.config.to_dict())
        head.check(target)
        head.load(draft.state_dict(), target)
        return head.to(*place_of(target)).eval()


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{what}: {error}") from error
