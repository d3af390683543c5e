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


TARGETS = {
    "llama": lambda: overflowing(models.target()),
    "gpt2": lambda: overflowing(models.target("gpt2"), torch.inf),
    "windows": lambda: overflowing(models.target("mistral"), remembers=False),
    "hybrid": lambda: overflowing(models.target("lfm2")),
    "mtp": with_mtp,
}


@functools.cache
def target(name):
    return TARGETS[name]()
