"""The combinations of test_combinations.py, on vision-language models whose rows may have images."""

import contextlib
import functools
import random
from dataclasses import dataclass, replace

import pytest
import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from batchspec import Decoder, load_draft
from tests.combinations import asks, drafts, targets
from tests.combinations.test_combinations import WAYS, draw_options, through_hook
from tests.decoding import models
from tests.decoding.support import poison_new_memory
from tests.heads import oracles
from tests.images import tiny
from tests.stand_in import graphs_on_cpu

pytestmark = [pytest.mark.eager, pytest.mark.filterwarnings("error:.*without CUDA graphs")]

FAMILIES = ["llava", "qwen3_vl", "gemma3", "qwen3_5"]
STEM = "".join(random.Random(0).choices("DEFGHIJKLM", k=60))
TEMPLATE = (  # which writes only what the models have tokens for
    "<s>{% for p in messages[0].content if messages[0].content is not string %}"
    "{{ p.text | upper | replace(' ', '') if p.text else 'IMAGE' }}"
    "{% else %}{{ messages[0].content }}{% endfor %}:"
)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--combinations") // 4))


def words(**named):
    """The other cases' tokenizer, with its first bytes given up for the images' special tokens."""
    symbols = [*tiny.SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())[len(tiny.SPECIAL) - 3 :]]
    symbols.insert(models.VOCAB - 1, symbols.pop(symbols.index("Ċ")))  # the line break around Gemma's images
    core = Tokenizer(BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tiny.tokenizer(core, **named)


@functools.cache
def target(family):
    """It never writes a placeholder, for which a plain forward would want one more image."""
    model = tiny.build(family)
    model.lm_head.bias = torch.nn.Parameter(-30.0 * (torch.arange(models.VOCAB) == tiny.IMAGE))
    return targets.Target(model, model, model)


@functools.cache
def dflash(target):
    return load_draft(oracles.assistant(targets.new_folder(), models.target()).draft, target.model)


DRAFTS = {name: drafts.DRAFTS[name] for name in drafts.DRAFTS if name not in ("mtp", "translated")}
DRAFTS["dflash"] = lambda target, answers, rng: (dflash(target), {})
DRAFTS["text"] = lambda target, answers, rng: (models.draft(), {})
DRAFTS["translated"] = lambda target, answers, rng: drafts.translated(targets.target("llama"))


@dataclass
class Shown:
    """A stock model that is also given one prompt's images."""

    model: torch.nn.Module
    inputs: dict

    def __call__(self, ids):
        return self.model(**tiny.continued(self.inputs, ids[0, self.inputs["input_ids"].shape[1] :].tolist()))

    def generate(self, **keywords):
        return self.model.generate(**{**self.inputs, **keywords})


def draw(rng, target, processor):
    """Prompts often begin alike, and some have an image across a page's end."""
    pictures = rng.choice([[], *[[tiny.FIRST]] * 3, [tiny.SECOND], [tiny.FIRST, "A", tiny.TALL]])
    chat = tiny.chat(STEM[: rng.choice([1, 12, 12, 56])], *pictures, rng.choice(["B", "CDE"]))
    inputs = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
    budget, shown = {"max_new_tokens": rng.choice([1, 4, 7, 7])}, Shown(target.model, inputs)
    ask = asks.Ask(chat, inputs["input_ids"][0].tolist(), budget | {"eos_token_id": None}, budget)
    asks.complete(ask, rng, own := replace(target, stock=shown))
    return ask, own


def test_every_row_gets_what_stock_gives_it_alone(seed, monkeypatch):
    rng, kind, answers = random.Random(seed), list(DRAFTS)[seed % len(DRAFTS)], []
    family, way = rng.choice(FAMILIES), rng.choice([way for way in WAYS if way is not through_hook])
    model, processor = target(family), tiny.processor(family, words, TEMPLATE)
    draft, options = DRAFTS[kind](model, answers, rng)
    options = draw_options(rng) | options
    with torch.no_grad():
        rows, shown = zip(*(draw(rng, model, processor) for _ in range(5)), strict=True)
    answers += [ask.answer for ask in rows]
    print(family, kind, way.__name__, options, *rows, sep="\n")

    poison_new_memory(monkeypatch)
    with graphs_on_cpu() if options["cuda_graphs"] else contextlib.nullcontext():
        results = way(Decoder(model.model, draft, processor, **options), rows, draft, rng)
    for ask, own, result in zip(rows, shown, results, strict=True):
        assert result.token_ids[: None if ask.whole else len(ask.answer)] == ask.answer
        for check in ask.checks:
            check(result, own)
