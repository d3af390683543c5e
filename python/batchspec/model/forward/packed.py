"""A model's forward on packed tokens, whose keys and values live in pages."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from batchspec.cache.batch import Inputs, Packed
from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import ModelFacts
from batchspec.model.forward.module import ModuleForward
from batchspec.model.forward.protocol import Output
from batchspec.model.rewrite.passes import Rewrite
from specdec_kernels import RaggedBatch, ragged_attention

RAGGED = "batchspec_ragged"


@dataclass
class Attending:
    """The state of one packed forward. It reaches the attention function as the keyword `batchspec_step`."""

    layers: list[tuple[Tensor, Tensor, int | None]]  # key pages, value pages and window, in calling order
    batches: dict[torch.device, RaggedBatch]
    backend: str
    drops_softcap: bool
    causal: bool = True
    calls: int = 0

    def check_done(self) -> None:
        if self.calls != len(self.layers):
            raise UnsupportedModelError(f"it attended {self.calls} times instead of {len(self.layers)}")


class PackedForward(ModuleForward):
    def __init__(self, facts: ModelFacts, model: PreTrainedModel, how: Rewrite) -> None:
        super().__init__(facts, model, replace(how, attention=RAGGED))

    def __call__(self, inputs: Inputs) -> Output:
        assert isinstance(inputs.layout, Packed)
        pages, batch, logits_indices = inputs.layout
        windows = (layer.window for layer in self._facts.attention)
        layers = list(zip(pages[::2], pages[1::2], windows, strict=True))
        batches = {device: batch.to(device) for device in {tensor.device for tensor in pages}}
        state = Attending(layers, batches, self._backend, self._facts.drops_softcap, not inputs.bidirectional)
        logits, hidden = self._run(inputs, logits_to_keep=logits_indices, batchspec_step=state)
        state.check_done()
        return Output(logits[0], hidden)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    batchspec_step: Attending,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    step = batchspec_step
    key_pages, value_pages, window = step.layers[step.calls]
    step.calls += 1
    out = ragged_attention(
        query[0].transpose(0, 1),
        key[0].transpose(0, 1),
        value[0].transpose(0, 1),
        key_pages,
        value_pages,
        step.batches[query.device],
        step.backend,
        scale=scaling,
        window=window,
        softcap=None if step.drops_softcap else softcap,
        sinks=s_aux,
        causal=step.causal,
    )
    return out[None], None


AttentionInterface.register(RAGGED, _attend)  # with no mask function, so that no mask is built
