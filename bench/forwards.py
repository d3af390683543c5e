"""Whole forwards of a 16-bit model for `bench.compute`, against the limits of the processor."""

import functools
from typing import Any

import torch
from torch import nn

from batchspec import Decoder
from batchspec.cache.batch import Inputs, Packed
from batchspec.decoder import assembly_of
from bench.limits import FLOAT_LOOPS, Limits, Work
from specdec_kernels import RaggedBatch
from specdec_kernels.cpu.paths import BEST_PATH, PATHS

CONTEXT = 64


def measure(name: str, counts: list[int], limits: Limits, repeats: int) -> dict[str, Any]:
    """Each forward adds tokens to a row of `CONTEXT`, and gives logits for all, as a verification does."""
    decoder = Decoder.from_pretrained(name, dtype="bfloat16", device="cpu", layout="ragged")
    model = assembly_of(decoder).target.prepare().model
    weights = sum(part.weight.numel() for part in decoder.target.modules() if isinstance(part, nn.Linear))
    forward, size = model.forward(), -(-(CONTEXT + max(counts)) // RaggedBatch.PAGE_SIZE)
    pages = [heads.block(size, RaggedBatch.PAGE_SIZE).empty().zero_() for heads in model.facts.ragged_heads]

    def work(tokens: int) -> Work:
        steps = torch.arange(tokens)
        layout = Packed(pages, RaggedBatch.plan([CONTEXT], [tokens], [range(size)]), steps)
        inputs = Inputs(steps[None], CONTEXT + steps[None], layout)
        return Work(functools.partial(forward, inputs), 2 * weights, 2 * weights * tokens)

    print(f"{name}, on {(path := PATHS[BEST_PATH])}")
    forwards = limits.measure({tokens: work(tokens) for tokens in counts}, FLOAT_LOOPS[path], repeats)
    return {"weights": name.rpartition("/")[2], "bytes": 2 * weights, "path": path, "forwards": forwards}
