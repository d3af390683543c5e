"""A forward through the model's own code, on a rewritten copy of its modules."""

from contextlib import nullcontext
from dataclasses import replace

from torch import Tensor
from transformers import Cache, PreTrainedModel

from batchspec.cache.batch import Inputs
from batchspec.model.facts import ModelFacts
from batchspec.model.forward.protocol import Output
from batchspec.model.rewrite.passes import Rewrite, rewrite
from batchspec.model.rewrite.state import KernelMixers
from batchspec.model.rewrite.taps import Taps

# The keywords by which a text model takes `Residuals`, as Qwen3-VL's does.
RESIDUALS = ("visual_pos_masks", "deepstack_visual_embeds")


class ModuleForward:
    """What both layouts share. It holds the running forward's state, so it serves one engine at a time."""

    def __init__(self, facts: ModelFacts, model: PreTrainedModel, how: Rewrite) -> None:
        self._facts, self._backend = facts, how.backend
        self._mixers = KernelMixers(how.backend) if facts.states else None
        self._text_keywords: dict[str, object] = {}
        self._taps = Taps(facts.taps) if facts.taps else None
        self.module: PreTrainedModel = rewrite(
            model, replace(how, mixers=self._mixers, taps=self._taps, text_keywords=self._text_keywords)
        )

    def embed(self, ids: Tensor) -> Tensor:
        embeddings: Tensor = self.module.get_input_embeddings()(ids)
        return embeddings

    def _run(self, inputs: Inputs, cache: Cache | None = None, **keywords: object) -> Output:
        """Calls the model with a layout's keywords. The logits have the model's own shape."""
        if inputs.embeddings is None:
            keywords["input_ids"] = inputs.ids
        else:
            keywords["inputs_embeds"] = inputs.embeddings
        if inputs.residuals:
            mask, values = inputs.residuals
            self._text_keywords.update(zip(RESIDUALS, (mask, list(values)), strict=True))
        with self._mixers.using(inputs.states) if self._mixers and inputs.states else nullcontext():
            logits = self._facts.logits(self.module, cache, position_ids=inputs.positions, **keywords)
        return Output(logits, self._taps.take(inputs.ids.numel(), logits.device) if self._taps else None)
