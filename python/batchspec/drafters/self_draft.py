"""Drafts from the target's own quantised copy, which reads the target's keys and values where it can."""

from dataclasses import replace

from transformers import PreTrainedModel

from batchspec.drafters.model import ModelDraft, ModelProposer
from batchspec.drafters.proposer import Lent, Proposer
from batchspec.model.weights.copy import packed_of, weight_of
from batchspec.runtime.runner import Runner
from batchspec.sampling.draft import Draft
from batchspec.sampling.sampler import Sampler
from batchspec.sampling.sequence import Sequence


def why_not_self(target: PreTrainedModel, quantization: str | None) -> str | None:
    """Why the target cannot draft for itself from a copy in this format, if it cannot."""
    if (device := target.get_input_embeddings().weight.device).type != "cpu":
        return f"its int4 kernels need a CPU, and the target is on {device}"
    # Our quantised layers tell their bits, as do most libraries' layers or else their settings.
    parts = [*target.modules(), getattr(target.config, "quantization_config", None)]
    if any(
        getattr(part, "load_in_4bit", False) or getattr(part, "bits", None) in (2, 3, 4) for part in parts
    ):
        return "the target is already 4-bit or less, so its copy would be no faster"
    output = target.get_output_embeddings()
    if all(
        weight_of(part) is None and not packed_of(part) for part in target.modules() if part is not output
    ):
        return "the target has no linear layers in fp32, fp16 or bf16"
    return "with draft_quantization=None the draft would be the target itself" if not quantization else None


class SelfDraft(ModelDraft):
    def open(self, lent: Lent) -> Proposer:
        """A proposer that works in the target's cache, or in its own where that could not undo its steps."""
        draft, target, cache = self.source.prepare(), lent.target, lent.cache
        runner, alike = (
            draft.open(lent.workspace, lent.meter),
            draft.model.facts.attention == target.attention,
        )
        if alike and cache.packs_tightly and runner.cache.packs_tightly and not target.states:
            return _InPlaceProposer(replace(runner, cache=cache), lent.sampler, target.vocab_size)
        return self._with_own_cache(draft, runner, lent)


class _InPlaceProposer(ModelProposer):
    """It reads no prompts and takes no memory. What it writes, the target writes again as it verifies.

    A row gets no draft in its first round, in which the target has yet to read its prompt.
    """

    def __init__(self, runner: Runner, sampler: Sampler, vocab_size: int) -> None:
        super().__init__(runner, sampler, vocab_size)
        self.caches = ()

    def propose(self, rows: list[Sequence], counts: list[int]) -> Draft:
        lacking = map(super().backlog, rows)
        draft = super().propose(rows, [count * (n == 1) for count, n in zip(counts, lacking, strict=True)])
        self._cache.roll_back(rows)
        return draft

    def backlog(self, row: Sequence) -> int:
        return 0
