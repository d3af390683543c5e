"""The targets that a case may draw. To add a kind, add it to `TARGETS`."""

import atexit
import copy
import functools
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_outputs import CausalLMOutputWithPast

from batchspec import loading
from batchspec.cache.batch import Inputs, Packed
from batchspec.model.model import ModelOptions
from batchspec.runtime.source import ModelSource
from specdec_kernels import RaggedBatch
from tests.decoding import models
from tests.heads import oracles

OVERFLOW = 61  # a token whose embedding is not finite. No probe uses it.


@dataclass(eq=False)
class Target:
    model: torch.nn.Module  # what the decoder gets
    stock: torch.nn.Module  # what the oracle runs
    finite: torch.nn.Module  # the same without the overflow, from which drafts are made
    remembers: bool = True  # every token reaches all later ones, so an overflow never fades
    lacks: dict = field(default_factory=dict)  # options that it cannot have, and what it gets in their place


def new_folder():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
    return Path(folder)


def overflowing(model, value=torch.nan, **more):
    twin = copy.deepcopy(model)
    twin.get_input_embeddings().weight.data[OVERFLOW] = value
    return Target(twin, twin, model, **more)


def with_mtp():
    folder = oracles.save_with_mtp(new_folder(), "glm4_moe", **oracles.EXPERTS, n_routed_experts=4)
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="batched_mm")
    return overflowing(model, lacks={"exact": False})


def packed(quantization, exact, **settings):
    """A last bit can tip a packed layer's input over to the next code, so no other forward gives its tokens.

    The oracle is stock `generate` around our forward on a whole row, which `tests/checkpoints` checks.
    """
    floats = overflowing(models.target(**settings))
    floats.model.save_pretrained(folder := new_folder())
    (model := loading.load_model(folder, "auto", "cpu", quantization)).name_or_path = ""
    prepared = ModelSource(model, ModelOptions("target", "ragged", "auto", exact)).prepare()
    ours = prepared.model.forward() if isinstance(prepared.native, str) else prepared.native

    def forward(input_ids, attention_mask=None, **_):
        places = torch.arange(input_ids.shape[1])
        pages = [heads.block(2, RaggedBatch.PAGE_SIZE).empty() for heads in prepared.model.facts.ragged_heads]
        layout = Packed(pages, RaggedBatch.plan([0], [len(places)], [[0, 1]]), places)
        with torch.no_grad():
            return CausalLMOutputWithPast(logits=ours(Inputs(input_ids, places[None], layout)).logits[None])

    floats.stock.forward, floats.stock.generation_config.use_cache = forward, False
    lacks = {"layout": "ragged", "exact": exact, "cuda_graphs": False}
    return Target(model, floats.stock, floats.finite, lacks=lacks)


TARGETS = {
    "llama": lambda: overflowing(models.target()),
    "gpt2": lambda: overflowing(models.target("gpt2"), torch.inf),
    "windows": lambda: overflowing(models.target("mistral"), remembers=False),
    "hybrid": lambda: overflowing(models.target("lfm2")),
    "mtp": with_mtp,
    "int8": lambda: packed("int8", exact=False),
    "int4 with its own code": lambda: packed("int4", exact=True, hidden_act="gelu"),
}


@functools.cache
def target(name):
    return TARGETS[name]()
