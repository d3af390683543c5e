"""Tells the kinds of head apart by their configs, and loads each for a target."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel

from batchspec.draft_names import MTP
from batchspec.drafters.heads.checkpoint import Checkpoint, HubOptions
from batchspec.drafters.heads.dflash import ASSISTANT, DFlash, is_dflash
from batchspec.drafters.heads.eagle3 import Eagle3, is_eagle3
from batchspec.drafters.heads.head import Head, place_of
from batchspec.drafters.heads.mtp import Mtp
from batchspec.errors import UnsupportedModelError
from batchspec.model.probe.refusal import refusing


def load_head(name: str, target: PreTrainedModel, hub: HubOptions) -> Head | None:
    """The head in a folder or on the Hub, or None if that holds an ordinary model."""
    checkpoint = Checkpoint(name, hub)
    stored = checkpoint.config()
    with _refusing(f"{name} cannot be used as a draft"):
        if (form := stored.get("speculators_model_type", "eagle3")) not in ("eagle3", "dflash"):
            raise UnsupportedModelError(f"speculators' {form!r} form is not implemented")
        head: DFlash | Eagle3
        if is_dflash(stored):
            with refusing(), torch.device("meta"):
                head = DFlash(stored, _depth(target))
        elif is_eagle3(stored):
            with refusing(), torch.device("meta"):
                head = Eagle3(stored, _depth(target))
        elif "medusa_num_heads" in stored:
            raise UnsupportedModelError("it is Medusa, which is not implemented")
        elif stored.get("num_hidden_layers") == 1 and checkpoint.tensors("fc.weight".__eq__):
            raise UnsupportedModelError("it is EAGLE-1 or EAGLE-2, and only EAGLE-3 is implemented")
        else:
            return None
        head.check(target)  # before the weights are fetched
        with refusing():
            extra = head.trained_mask(checkpoint) if isinstance(head, DFlash) else {}
        head.load(checkpoint.tensors() | extra, target)
        return head.to(*place_of(target)).eval()


def load_mtp(target: PreTrainedModel, hub: HubOptions) -> Head:
    """The prediction layer in the target's own checkpoint."""
    with _refusing(f'{type(target).__name__} does not support draft="mtp"'):
        return Mtp(target, Checkpoint(target.name_or_path, hub)).eval()


def as_head(draft: object, target: PreTrainedModel) -> Head | None:
    """`draft` as a head that suits the target, or None if it is another kind of draft."""
    if isinstance(draft, str) and draft == MTP:
        return load_mtp(target, {})
    if isinstance(draft, Head):
        with _refusing("the draft cannot be used"):
            draft.check(target)
        return draft
    if not isinstance(draft, PreTrainedModel) or draft.config.model_type != ASSISTANT:
        return None
    with _refusing(f"{type(draft).__name__} cannot be used as a draft"):
        with torch.device("meta"):
            head = DFlash(draft.config.to_dict())
        head.check(target)
        head.load(draft.state_dict(), target)
        return head.to(*place_of(target)).eval()


def _depth(target: PreTrainedModel) -> int:
    return target.config.get_text_config(decoder=True).num_hidden_layers


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    """Puts `what` before the cause of a refusal."""
    try:
        yield
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{what}: {error}") from error
