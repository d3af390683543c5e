"""What every head is: a small network, and the states of the target that it reads."""

from collections.abc import Mapping, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from batchspec.drafters.heads.checkpoint import fill
from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import Attention
from batchspec.model.rewrite.clone import clone
from specdec_kernels.ops.linear import DTYPES

# The tap for the last layer's output. transformers' last `hidden_states` has been through the final norm.
BEFORE_FINAL_NORM = -1

_TRAINING_ONLY = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")

AnyHead = TypeVar("AnyHead", bound="Head")


class Head(nn.Module):
    """A network that drafts from the target's hidden states.

    It holds its own weights only, so it can be checked against any target and shared between decoders.
    """

    kind: str  # for messages
    taps: tuple[int, ...]  # indices into the target's `hidden_states`, or BEFORE_FINAL_NORM
    target_width: int
    target_depth: int | None = None  # None where the checkpoint does not say
    target_vocab_size: int | None = None
    token_ids: Tensor | None  # the target's id for each output of `lm_head`, unless they are the same

    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens: nn.Module | None = None  # None where the target's is borrowed
        self.lm_head: nn.Module | None = None
        self.register_buffer("token_ids", None)
        self._logit_scale = 1.0
        self._softcap: float | None = None

    @property
    def attention(self) -> tuple[Attention, ...]:
        """What each of its layers caches."""
        raise NotImplementedError

    def check(self, target: PreTrainedModel) -> None:
        """Refuses a target that the head was plainly not made for, or cannot run beside."""
        config = target.config.get_text_config(decoder=True)
        sizes = {
            "a hidden size of {}": (self.target_width, config.hidden_size),
            "{} layers": (self.target_depth, config.num_hidden_layers),
            "a vocabulary of {}": (self.target_vocab_size, vocab_size(target)),
        }
        for size, (ours, theirs) in sizes.items():
            if ours not in (None, theirs):
                raise self._other_target(f"it expects {size.format(ours)}, and the target has {theirs}")
        if max(self.taps) > config.num_hidden_layers:
            raise self._other_target(
                f"it reads hidden states {list(self.taps)}, of 0 to {config.num_hidden_layers}"
            )
        place_of(target)

    def borrowing(self: AnyHead, target: PreTrainedModel, attention: str | None = None) -> AnyHead:
        """A private copy that has the target's embedding and output layer where the head has none."""
        copied = cast(AnyHead, clone(self, attention))
        if self.embed_tokens is None:
            copied.embed_tokens = self._embedding(target.get_input_embeddings())
        if self.lm_head is None:
            copied.lm_head = clone(target.get_output_embeddings())
        return copied

    def _embedding(self, theirs: nn.Embedding) -> nn.Module:
        """The target's bare table, without the scale or norm that some embeddings apply."""
        return nn.Embedding.from_pretrained(theirs.weight)

    def _embed(self, ids: Tensor, like: Tensor) -> Tensor:
        """The ids' embeddings, with the device and dtype of `like`. A borrowed table may be elsewhere."""
        table = cast(nn.Embedding, self.embed_tokens)
        return table(ids.to(table.weight.device)).to(like)

    def _score(self, normed: Tensor) -> Tensor:
        """`[B, V]` logits over the target's vocabulary, so that a sampled draft gets the target's noise."""
        own = cast(nn.Module, self.lm_head)(normed)
        if self._logit_scale != 1.0:
            own = own * self._logit_scale
        if self._softcap:
            own = torch.tanh(own / self._softcap) * self._softcap
        if self.token_ids is None:
            return own
        return own.new_full((len(own), self.target_vocab_size), -torch.inf).index_copy_(
            1, self.token_ids, own
        )

    def _reduce_vocabulary(self, width: int, size: int | None) -> None:
        """Gives the head an output layer of `size` tokens, if that is not the target's number."""
        if size and size != self.target_vocab_size:
            self.lm_head = nn.Linear(width, size, bias=False)
            self.token_ids = torch.empty(size, dtype=torch.int64)

    def _fill(self, tensors: Mapping[str, Tensor], target: PreTrainedModel, width: int) -> None:
        """Takes a checkpoint's weights, among them the embedding and output layer if it has its own."""
        found = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
        found = {name: tensor for name, tensor in found.items() if name not in _TRAINING_ONLY}
        size = self.target_vocab_size = vocab_size(target)
        table, own = target.get_input_embeddings().weight, found.get("embed_tokens.weight")
        if own is not None and own.shape == table.shape and torch.equal(own.to(table), table):
            del found["embed_tokens.weight"]
        can_borrow = width == self.target_width
        if "embed_tokens.weight" in found or not can_borrow:
            self.embed_tokens = nn.Embedding(size, width, device="meta")
        if self.lm_head is None and ("lm_head.weight" in found or not can_borrow):
            self.lm_head = nn.Linear(width, size, bias=False, device="meta")
        if self.token_ids is not None and "d2t" not in found:
            raise UnsupportedModelError("it has a smaller vocabulary than the target, but no d2t tensor")
        if (offsets := found.pop("d2t", None)) is not None and (self.token_ids is not None or offsets.any()):
            ids = found["token_ids"] = offsets + torch.arange(len(offsets))
            if ids.min() < 0 or ids.max() >= size or len(ids.unique()) < len(ids):
                raise UnsupportedModelError("its d2t does not give each of its tokens an id of the target's")
            if self.token_ids is None:
                self.token_ids = torch.empty(size, dtype=torch.int64, device="meta")
        fill(self, found)

    def _read_states(self, states: Sequence[int], unnormed_at: int | None = None) -> None:
        """Sets the taps. State `unnormed_at`, the target's depth, is read before the final norm."""
        if not all(isinstance(state, int) and state >= 0 for state in states):
            raise self._other_target(f"it reads hidden states {list(states)}, and they count from 0")
        self.taps = tuple(BEFORE_FINAL_NORM if state == unnormed_at else state for state in states)
        if BEFORE_FINAL_NORM in self.taps:
            self.target_depth = self.target_depth or unnormed_at

    def _other_target(self, cause: str) -> UnsupportedModelError:
        return UnsupportedModelError(f"this {self.kind} head was made for another target: {cause}")


def vocab_size(target: PreTrainedModel) -> int:
    size: int = target.get_input_embeddings().weight.shape[0]
    return size


def place_of(target: PreTrainedModel) -> tuple[torch.device, torch.dtype]:
    """Where a head runs: beside the target's output layer, and in its dtype."""
    device = target.get_output_embeddings().weight.device
    if "meta" in (device.type, target.get_input_embeddings().weight.device.type):
        raise UnsupportedModelError("it needs the target's embedding and output layer, which are offloaded")
    if target.dtype not in DTYPES:
        raise UnsupportedModelError(
            f"a head runs in the target's dtype, and its attention has no kernel for {target.dtype}"
        )
    return device, target.dtype
