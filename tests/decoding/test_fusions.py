"""Which parts of a module copy get fused kernels, and that the output stays the model's own."""

import copy
import sys
from collections import Counter

import pytest
import torch
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode

from batchspec.cache.aligned import AlignedCache
from batchspec.cache.ragged import RaggedCache
from batchspec.exact.mode import Invariant
from batchspec.model.forward.packed import RAGGED, Attending
from batchspec.model.model import Model
from batchspec.model.probe import verdict
from batchspec.model.rewrite import fusions, merged
from batchspec.model.rewrite.clone import clone
from batchspec.model.rewrite.fusions import fuse
from batchspec.model.rewrite.passes import Rewrite, rewrite
from batchspec.model.rewrite.taps import Taps
from specdec_kernels import RaggedBatch
from specdec_kernels.reference import fusions as reference
from tests.decoding import models
from tests.decoding.support import PROMPTS, assert_stock, every_layout, make
from tests.stand_in import graphs_on_cpu

CPU, IDS = torch.device("cpu"), torch.tensor([[5, 9, 3, 7], [4, 4, 8, 6]])
OPS = ("rms_norm", "add_rms_norm", "rotary", "norm_rotary", "gated")


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.name()] += 1
        return func(*args, **kwargs or {})

    @property
    def fused(self):
        return [self.calls[f"specdec_kernels::{name}"] for name in OPS]


def fused_copy(model):
    fuse(twin := clone(model), "reference", CPU)
    return twin


@torch.inference_mode()
def fused_calls(model, twin=None):
    """The calls of each of OPS in a forward, whose logits must be the model's own to the bit."""
    twin = twin or fused_copy(model)
    with Counting() as counting:
        logits = twin(IDS).logits
    assert torch.equal(logits, model(IDS).logits)
    assert not any({"forward", "_call_impl"} & vars(module).keys() for module in model.modules())
    return counting.fused


def with_varied_norms(family, **overrides):
    """As they are built, a norm's weights would hide where it rounds, and which norm was taken."""
    model, generator = models.build(family, **overrides), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += torch.rand(len(weight), generator=generator) * 0.8 - 0.4
    return model.bfloat16()


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@pytest.mark.parametrize(
    ("family", "overrides", "calls"),
    [
        ("llama", {}, [1, 4, 2, 0, 2]),
        ("llama", {"hidden_act": "relu"}, [1, 4, 2, 0, 0]),
        ("llama", {"hidden_act": "gelu"}, [1, 4, 2, 0, 0]),
        ("mistral", {}, [1, 4, 2, 0, 2]),
        ("mixtral", {"num_local_experts": 4}, [1, 4, 2, 0, 0]),
        ("qwen2", {}, [1, 4, 2, 0, 2]),
        ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 16}, [1, 4, 2, 0, 2]),
        ("qwen3", {}, [1, 4, 0, 2, 2]),
        ("qwen3_moe", {}, [1, 4, 0, 2, 0]),
        ("qwen3_5_text", {}, [1, 6, 0, 1, 3]),  # it rotates the start of each head
        ("gemma3_text", {}, [5, 4, 0, 2, 2]),
        ("gpt_oss", {}, [1, 4, 0, 0, 0]),
        ("olmo2", {}, [9, 0, 0, 0, 2]),  # no norm follows an add, and its angles stay in fp32
        ("phi3", {"partial_rotary_factor": 0.5}, [1, 4, 2, 0, 0]),
        ("glm4", {}, [5, 4, 0, 0, 0]),  # it rotates neighbouring elements
        ("granite", {"residual_multiplier": 0.5}, [5, 0, 2, 0, 2]),  # it scales a branch before the add
        # Its second layer does not rotate, so the norms of its queries and keys run alone.
        ("exaone4", {"layer_types": ["sliding_attention", "full_attention"]}, [7, 0, 0, 1, 2]),
        ("gpt2", {}, [0, 0, 0, 0, 0]),
    ],
)
def test_parts_are_fused_by_what_they_compute_and_keep_their_bits(family, overrides, calls):
    assert fused_calls(with_varied_norms(family, **overrides)) == calls


class Launches(TorchDispatchMode):
    """Counts the kernels that a GPU would run: one for an op that computes or copies, two for attention."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not (func.is_view or name == "_unsafe_view" or "empty" in name):
            self.count += 2 if name == "ragged_attention" else 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("family", "merges", "kernels"), [("qwen3", False, 13), ("qwen3", True, 10), ("llama", False, 13)]
)
@torch.no_grad()
def test_the_kernels_in_a_layer(family, merges, kernels):
    def launches(depth):
        model = models.build(family, num_hidden_layers=depth, layer_types=["full_attention"] * depth)
        twin = rewrite(model, Rewrite("reference", CPU, RAGGED, fused=True, merged=merges))
        pages = [(*torch.zeros(2, 1, 2, RaggedBatch.PAGE_SIZE, 8), None) for _ in range(depth)]
        step = Attending(pages, {CPU: RaggedBatch.plan([0], [4], [[0]])}, "reference", False)
        with Launches() as mode:
            twin(IDS[:1], use_cache=False, batchspec_step=step)
        return mode.count

    assert launches(2) - launches(1) == kernels


@pytest.mark.parametrize(("family", "ids", "joined"), [("qwen2", IDS[:1], 2), ("qwen3", IDS, 0)])
@torch.no_grad()
def test_three_products_are_one_launch_where_that_is_faster(family, ids, joined, monkeypatch):
    monkeypatch.setattr(reference, "is_qkv_faster", lambda rows, weights: rows <= 4)
    model = with_varied_norms(family)
    twin = rewrite(model, Rewrite("reference", CPU, fused=True))
    with Counting() as counting:
        logits = twin(ids).logits
    assert torch.equal(logits, model(ids).logits)
    assert counting.calls["specdec_kernels::qkv_linear"] == joined
    assert counting.calls["aten::mm"] + counting.calls["aten::addmm"] == 2 * 7 + 1 - 3 * joined


@pytest.mark.parametrize("part", ["weight", "bias"])
@torch.no_grad()
def test_exact_never_joins_products_and_follows_what_pruning_recomputes(part, monkeypatch):
    monkeypatch.setattr(reference, "is_qkv_faster", lambda *_: True)
    model = models.build("qwen2")
    attention = model.model.layers[0].self_attn
    for layer in (attention.q_proj, attention.k_proj, attention.v_proj):
        prune.identity(layer, part)
        getattr(layer, f"{part}_orig").add_(0.5)  # as training would, after the last forward
    twin = rewrite(model, Rewrite("reference", CPU, invariant=Invariant("reference"), fused=True))
    with Counting() as counting:
        logits = twin(IDS).logits
    torch.testing.assert_close(logits, model(IDS).logits, rtol=1e-3, atol=1e-3)
    assert not counting.calls["specdec_kernels::qkv_linear"]


def hook_layers(model, hook):
    for layer in model.model.layers:
        layer._forward_hooks = layer._forward_hooks.copy()  # a copy shares the caller's
        layer.register_forward_hook(hook)


def test_hooks_that_read_layers_get_the_models_own_hidden_states():
    model, seen = with_varied_norms("qwen3"), []
    twin = fused_copy(model)
    for each in (twin, model):
        hook_layers(each, lambda module, args, output: seen.extend([args[0], output]))
    assert fused_calls(model, twin) == [1, 4, 0, 2, 2]
    assert len(seen) == 8 and all(type(state) is torch.Tensor for state in seen)
    assert all(map(torch.equal, seen[:4], seen[4:]))


@torch.inference_mode()
def test_taps_read_the_models_own_hidden_states_and_cost_no_fusion():
    model, taps = with_varied_norms("qwen3"), Taps((0, 1, 2))
    twin = rewrite(model, Rewrite("reference", CPU, fused=True, taps=taps))
    assert fused_calls(model, twin) == [1, 4, 0, 2, 2]
    expected = torch.cat(model(IDS, output_hidden_states=True).hidden_states, 2)
    assert torch.equal(taps.take(IDS.numel(), CPU), expected.flatten(0, 1))


@pytest.mark.parametrize(
    "steer",
    [lambda x: x + 1, lambda x: x.add_(1), lambda x: (x[:, -1].neg_(), x)[1]],
    ids=["anew", "in place", "through a view"],
)
def test_a_sum_that_changes_before_its_norm_is_normed_again(steer):
    model = with_varied_norms("llama")
    twin = fused_copy(model)
    for each in (twin, model):
        hook_layers(each, lambda module, args, output: steer(output))
    assert fused_calls(model, twin) == [3, 4, 2, 0, 2]


@torch.no_grad()
def test_a_branch_can_be_added_to_anything():
    model, x = with_varied_norms("llama"), torch.ones(1, 2, 32, dtype=torch.bfloat16)
    marked, plain = (each.model.layers[0].mlp(x) for each in (fused_copy(model), model))
    for other in (1, x, x[0], x.float()):
        torch.testing.assert_close(other + marked, other + plain, rtol=0, atol=0)


def test_a_model_that_comes_with_hooks_keeps_its_steps_apart():
    model = with_varied_norms("qwen3")
    hook_layers(model, lambda module, args, output: (output.data.add_(1), output)[1])
    assert fused_calls(model) == [9, 0, 2, 0, 2]


def test_queries_that_change_between_their_norm_and_rotation_keep_the_change():
    model = with_varied_norms("qwen3")
    twin = fused_copy(model)
    # The copy shares its hooks with the model.
    model.model.layers[0].self_attn.q_norm.register_forward_hook(lambda _, args, x: (x.mul_(2), x)[1])
    assert fused_calls(model, twin) == [3, 4, 1, 1, 2]


def test_norms_of_queries_and_keys_that_differ_stay_apart():
    model = with_varied_norms("qwen3")
    model.model.layers[0].self_attn.k_norm.variance_epsilon = 0.5
    assert fused_calls(model) == [3, 4, 1, 1, 2]


def test_a_part_that_was_changed_keeps_its_own_code(monkeypatch):
    model = models.build()
    home, first = sys.modules[type(model).__module__], model.model.layers[0]
    monkeypatch.setattr(home, "rotate_half", lambda x: x.flip(-1))
    first.mlp.act_fn.register_forward_hook(lambda module, args, out: out * 2)
    first.input_layernorm.__class__ = type("LlamaRMSNorm", (home.LlamaRMSNorm,), {"forward": lambda _, x: x})
    assert fused_calls(model) == [4, 0, 0, 0, 1]


def test_tensors_that_a_kernel_does_not_take_go_to_the_models_own_code():
    assert fused_calls(models.build().double()) == [0] * len(OPS)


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
    monkeypatch.setattr(reference, "is_qkv_faster", lambda *_: True)
    right = draft.model.layers[0].mlp.up_proj.weight
    with graphs_on_cpu(), torch.no_grad():
        right.neg_()
        decoder = make(target, draft, layout=layout, cuda_graphs=True, draft_quantization=None)
        with Counting() as counting:
            assert_stock(decoder, PROMPTS[:2], max_new_tokens=1)
        assert all(counting.fused[:3]) and counting.calls["specdec_kernels::qkv_linear"]
        assert copied and {id(weight) for weight in copied} <= set(map(id, draft.parameters()))
        right.neg_()  # as training would: now it is the target, unless its copy is stale
        assert_stock(decoder, PROMPTS[:2], max_new_tokens=9)
    assert decoder.stats.num_accepted_draft_tokens == decoder.stats.num_draft_tokens > 0


@every_layout
@pytest.mark.filterwarnings("ignore:.*slow PyTorch path")
def test_a_graph_replays_deferred_norms_and_marked_branches(layout, monkeypatch):
    monkeypatch.setattr(fusions, "has_fused_kernels", lambda *_: True)
    with graphs_on_cpu():
        decoder = make(models.target("qwen3"), "ngram", layout=layout, cuda_graphs=True)
        with Counting() as counting:
            assert_stock(decoder, PROMPTS[:2], max_new_tokens=6)
    assert counting.calls["specdec_kernels::norm_rotary"] and counting.calls["specdec_kernels::add_rms_norm"]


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
    norms, sums, rotations, normed_rotations, _ = counting.fused
    assert norms and sums and rotations + normed_rotations
