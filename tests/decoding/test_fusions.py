"""Which parts of a module copy get fused kernels, and that the output stays the model's own."""

import copy
import sys
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from batchspec.cache.aligned import AlignedCache
from batchspec.cache.ragged import RaggedCache
from batchspec.model.model import Model
from batchspec.model.probe import verdict
from batchspec.model.rewrite import fusions, merged
from batchspec.model.rewrite.clone import clone
from batchspec.model.rewrite.fusions import fuse
from tests.decoding import models
from tests.decoding.support import PROMPTS, assert_stock, every_layout, make
from tests.stand_in import graphs_on_cpu

CPU, IDS = torch.device("cpu"), torch.tensor([[5, 9, 3, 7], [4, 4, 8, 6]])


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.name()] += 1
        return func(*args, **kwargs or {})

    @property
    def fused(self):
        return [self.calls[f"specdec_kernels::{name}"] for name in ("rms_norm", "rotary", "gated")]


@torch.no_grad()
def fused_calls(model):
    """The calls of each kernel in a forward, whose logits must be the model's own to the bit."""
    fuse(twin := clone(model), "reference", CPU)
    with Counting() as counting:
        logits = twin(IDS).logits
    assert torch.equal(logits, model(IDS).logits)
    assert not any("forward" in vars(module) for module in model.modules())
    return counting.fused


@pytest.mark.parametrize(
    ("family", "overrides", "calls"),
    [
        ("llama", {}, [5, 2, 2]),
        ("llama", {"hidden_act": "relu"}, [5, 2, 0]),
        ("llama", {"hidden_act": "gelu"}, [5, 2, 0]),
        ("qwen3", {}, [9, 2, 2]),
        ("gemma3_text", {}, [13, 2, 2]),
        ("olmo2", {}, [9, 0, 2]),  # its angles stay in fp32
        ("phi3", {"partial_rotary_factor": 0.5}, [5, 2, 0]),
        ("glm4", {}, [9, 0, 0]),  # it rotates neighbouring elements
        ("gpt2", {}, [0, 0, 0]),
    ],
)
def test_parts_are_fused_by_what_they_compute_and_keep_their_bits(family, overrides, calls):
    model = models.build(family, **overrides)
    for weight in model.parameters():
        if weight.dim() == 1:  # as they are built, a norm's weights would hide where it rounds
            weight.data += torch.linspace(-0.4, 0.4, len(weight))
    assert fused_calls(model.bfloat16()) == calls


def test_a_part_that_was_changed_keeps_its_own_code(monkeypatch):
    model = models.build()
    home, first = sys.modules[type(model).__module__], model.model.layers[0]
    monkeypatch.setattr(home, "rotate_half", lambda x: x.flip(-1))
    first.mlp.act_fn.register_forward_hook(lambda module, args, out: out * 2)
    first.input_layernorm.__class__ = type("LlamaRMSNorm", (home.LlamaRMSNorm,), {"forward": lambda _, x: x})
    assert fused_calls(model) == [4, 0, 1]


def test_tensors_that_a_kernel_does_not_take_go_to_the_models_own_code():
    assert fused_calls(models.build().double()) == [0, 0, 0]


@torch.no_grad()
def test_merged_projections_take_three_fewer_products_a_layer_up_to_a_size(monkeypatch):
    model = models.build(attention_bias=True)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias += 1

    def products():
        merged.merge_projections(fuse(twin := clone(model), "reference", CPU))
        with Counting() as counting:
            torch.testing.assert_close(twin(IDS).logits, model(IDS).logits, rtol=1e-4, atol=1e-4)
        return counting.calls["aten::mm"] + counting.calls["aten::addmm"]

    fewer = products()
    monkeypatch.setattr(merged, "MOST_BYTES", 1000)
    assert products() - fewer == 2 * 3


@every_layout
@pytest.mark.filterwarnings("ignore:.*slow PyTorch path")
def test_graphs_get_the_kernels_and_only_a_draft_is_merged(layout, monkeypatch):
    copied, target, draft = [], models.target(), copy.deepcopy(models.target())
    merge = merged._Merged.__init__
    monkeypatch.setattr(
        merged._Merged, "__init__", lambda *args: copied.append(args[1][0].weight) or merge(*args)
    )
    monkeypatch.setattr(fusions, "has_fused_kernels", lambda *_: True)  # a CPU then gets their references
    right = draft.model.layers[0].mlp.up_proj.weight
    with graphs_on_cpu(), torch.no_grad():
        right.neg_()
        decoder = make(target, draft, layout=layout, cuda_graphs=True, draft_quantization=None)
        with Counting() as counting:
            assert_stock(decoder, PROMPTS[:2], max_new_tokens=1)
        assert all(counting.fused)
        assert copied and {id(weight) for weight in copied} <= set(map(id, draft.parameters()))
        right.neg_()  # as training would: now it is the target, unless its copy is stale
        assert_stock(decoder, PROMPTS[:2], max_new_tokens=9)
    assert decoder.stats.num_accepted_draft_tokens == decoder.stats.num_draft_tokens > 0


def test_below_sm_80_the_aligned_layout_is_preferred_and_the_ragged_one_can_be_asked_for(monkeypatch):
    monkeypatch.setattr(verdict, "is_before_ampere", lambda device: True)
    opened, original = [], Model.cache
    monkeypatch.setattr(Model, "cache", lambda *args: opened.append(original(*args)) or opened[-1])
    for layout, kind in [("auto", AlignedCache), ("ragged", RaggedCache)]:
        assert_stock(make(drafter=None, layout=layout), PROMPTS[:1], max_new_tokens=2)
        assert type(opened[-1]) is kind


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "phi3"])
@torch.no_grad()
def test_the_triton_kernels_give_the_models_logits(family):
    model, ids = models.build(family).cuda(), IDS.cuda()
    fuse(twin := clone(model), "triton", ids.device)
    with Counting() as counting:
        torch.testing.assert_close(twin(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-4)
    assert all(counting.fused[:2])
