"""What every form of a model's forward is."""

from typing import NamedTuple, Protocol

from torch import Tensor

from batchspec.cache.batch import Inputs


class Output(NamedTuple):
    logits: Tensor
    hidden: Tensor | None = None  # [T, len(taps) * D], in which a batch's spans lie; None if no head reads it


class Forward(Protocol):
    """Runs a model on one batch's inputs. It knows no request, and reads no value on the host."""

    def __call__(self, inputs: Inputs) -> Output:
        """Caches the tokens, given as ids or as embeddings, and returns `[num_logits, V]` logits."""

    def embed(self, ids: Tensor) -> Tensor:
        """The embeddings that mean the same as these ids."""
