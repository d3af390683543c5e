"""What every head is: a small network, and the states of the target that it reads."""

from typing import Any

import torch
from torch import Tensor, nn

from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import Attention
from batchspec.model.rewrite.clone import clone


class Head(nn.Module):
    """It holds its own weights only, so it can be checked against any target and shared between decoders."""

    kind: str  # for messages
    taps: tuple[int, ...]  # indices into the target's `hidden_states`
    target_width: int
    target_depth: int | None = None  # None where the checkpoint does not say
    target_vocab_size: int | None = None

    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens: Any = None  # None where the target's is borrowed
        self.lm_head: Any = None

    @property
    def attention(self) -> tuple[Attention, ...]:
        """What each of its layers caches."""
        raise NotImplementedError

    def check(self, target: Any) -> None:
        """Refuses a target that the head was plainly not made for."""
        config = target.config.get_text_config(decoder=True)
        sizes = {
            "a hidden size of {}": (self.target_width, config.hidden_size),
            "{} layers": (self.target_depth, config.num_hidden_layers),
            "a vocabulary of {}": (self.target_vocab_size, vocab_size(target)),
        }
        for size, (ours, theirs) in sizes.items():
            if ours not in (None, theirs):
                raise self._other_target(f"it expects {size.format(ours)}, and the target has {theirs}")
        if not 0 <= min(self.taps) <= max(self.taps) <= config.num_hidden_layers:
            raise self._other_target(
                f"it reads hidden states {list(self.taps)}, of 0 to {config.num_hidden_layers}"
            )

    def borrowing(self, target: Any, attention: str | None = None) -> Any:
        """A private copy that has the target's embedding and output layer where the head has none."""
        twin: Any = clone(self, attention)
        if self.embed_tokens is None:
            twin.embed_tokens = self._embedding(target.get_input_embeddings())
        if self.lm_head is None:
            twin.lm_head = clone(target.get_output_embeddings())
        return twin

    def _embedding(self, theirs: Any) -> nn.Module:
        """The bare table. Heads are trained without the scale or norm that some embeddings apply."""
        return nn.Embedding.from_pretrained(theirs.weight)

    def _other_target(self, cause: str) -> UnsupportedModelError:
        return UnsupportedModelError(f"this {self.kind} head was made for another target: {cause}")


def vocab_size(target: Any) -> int:
    size: int = target.get_input_embeddings().weight.shape[0]
    return size


def place_of(target: Any) -> tuple[torch.device, torch.dtype]:
    """Where a head runs: beside the target's output layer, and in its dtype."""
    device = target.get_output_embeddings().weight.device
    if "meta" in (device.type, target.get_input_embeddings().weight.device.type):
        raise UnsupportedModelError("it needs the target's embedding and output layer, which are offloaded")
    return device, target.dtype


def embed(table: Any, ids: Tensor, like: Tensor) -> Tensor:
    """A borrowed table may be on another device."""
    embedded: Tensor = table(ids.to(table.weight.device))
    return embedded.to(like)
