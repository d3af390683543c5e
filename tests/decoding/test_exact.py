"""`exact=True`: the same logit bits however a request is batched, drafted, chunked or threaded."""

import contextlib
import copy
import ctypes
import functools

import pytest
import torch
from torch import nn

from batchspec import Decoder, UnsupportedModelError
from batchspec.cache.base import KVCache
from batchspec.sampling.sampler import Sampler
from specdec_kernels import backends
from tests.decoding import models
from tests.decoding.support import sampled

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
VOCAB = 67
PROMPTS = models.prompts((3, 21, 1, 9), VOCAB)
# No width is a multiple of a vector's, so that every loop has a tail.
ODD = {"vocab_size": VOCAB, "hidden_size": 36, "intermediate_size": 53}
EXPERTS = ("qwen3_moe", "gpt_oss", "deepseek_v3")
SAMPLED = {"do_sample": True, "temperature": 1.3, "top_k": 40, "top_p": 0.9}
each_device = pytest.mark.parametrize("device", DEVICES)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def tiny(family="llama", dtype=torch.float32, device="cpu", **overrides):
    extra = {
        "gpt2": {"n_inner": 53},
        "opt": {"ffn_dim": 53, "word_embed_proj_dim": 36},
        "gpt_neox": {"rotary_pct": 0.5, "hidden_size": 48},
    }
    model = models.build(family, **ODD | extra.get(family, {}) | overrides)
    if family in EXPERTS:
        model.set_experts_implementation("eager")
    return model.to(device, dtype)


@contextlib.contextmanager
def conditions(threads, chunk):
    before, original = torch.get_num_threads(), KVCache.__post_init__

    def with_chunk(self, *args):
        original(self, *args)
        self._chunk = chunk or self._chunk

    torch.set_num_threads(threads)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(KVCache, "__post_init__", with_chunk)
            yield
    finally:
        torch.set_num_threads(before)


def run(model, draft=None, prompts=PROMPTS, threads=1, chunk=None, settings=(), **options):
    """For each prompt: its tokens, their log-probabilities, and the logits that each was chosen from."""
    seen, commit = {}, Sampler.commit

    def spy(self, rows, logits, draft):
        before = [len(row.tokens) for row in rows]
        accepted = commit(self, rows, logits, draft)
        for row, length, own in zip(rows, before, logits, strict=True):
            seen.setdefault(row.index, []).append(own[: len(row.tokens) - length].cpu().clone())
        return accepted

    with conditions(threads, chunk), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sampler, "commit", spy)
        decoder = Decoder(model, draft, **{"exact": True} | options)
        seeds = [sum(prompt) for prompt in prompts]
        results = decoder.generate(
            prompts, seed=seeds, logprobs=True, **{"max_new_tokens": 5} | dict(settings)
        )
    return {
        tuple(prompt): (result.token_ids, result.logprobs, torch.cat(seen[i]))
        for i, (prompt, result) in enumerate(zip(prompts, results, strict=True))
    }


def differences(found, expected):
    """The prompts of both runs for which any bit differs."""
    shared = found.keys() & expected.keys()
    assert shared and all(found[prompt][2].isfinite().all() for prompt in shared)
    return [
        prompt
        for prompt in shared
        if found[prompt][:2] != expected[prompt][:2]
        or not torch.equal(found[prompt][2].view(torch.uint8), expected[prompt][2].view(torch.uint8))
    ]


def assert_invariant(model, draft, **common):
    """Plain decoding of each prompt alone, against a run that differs on every axis."""
    alone = run(model, batch_size=1, **common)
    assert not differences(run(model, draft, threads=3, chunk=17, num_draft_tokens=3, **common), alone)


@each_device
@sampled(family=models.RAGGED_FAMILIES, dtype=DTYPES)
def test_families(family, dtype, device):
    model = tiny(family, dtype, device)
    assert_invariant(model, model)


@functools.cache
def baseline(dtype, device):
    model, settings = tiny("llama", dtype, device), {} if dtype == torch.float16 else SAMPLED
    return model, settings, run(model, batch_size=1, settings=settings)


@each_device
@sampled(
    dtype=DTYPES,
    change=[
        {"batch_size": 3},
        {"prompts": [*models.prompts((70, 2), VOCAB, seed=1), *PROMPTS[::-1]]},
        {"draft": "ngram", "num_draft_tokens": 2},
        {"draft": "near", "num_draft_tokens": 1, "batch_size": 1},
        {"draft": "near", "num_draft_tokens": "auto"},
        {"draft": "near", "num_draft_tokens": 4, "schedule": "eqspec", "batch_size": 3},
        {"batch_size": 2, "window": 4, "sort_by_length": True},
        {"chunk": 1},
        {"threads": 2},
        {"compile": True, "draft": "ngram", "num_draft_tokens": 2},
    ],
)
def test_each_axis(change, dtype, device):
    model, settings, alone = baseline(dtype, device)
    if change.get("draft") == "near":
        change = change | {"draft": models.perturbed(model)}
    assert not differences(run(model, settings=settings, **change), alone)


@each_device
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("llama", torch.float32),
        ("gemma2", torch.float32),
        ("gpt_neox", torch.float16),
        ("qwen3", torch.bfloat16),
    ],
    ids=str,
)
def test_widths_that_threads_divide(family, dtype, device):
    model = tiny(family, dtype, device, intermediate_size=4099, num_hidden_layers=2)
    assert_invariant(model, "ngram")


@each_device
def test_a_vocabulary_that_threads_divide(device):
    model = tiny(device=device, vocab_size=40_001)
    assert_invariant(model, model, prompts=PROMPTS[:2], settings=SAMPLED | {"top_k": 0, "max_new_tokens": 4})


@pytest.mark.gpu
@each_dtype
def test_a_realistic_width(dtype):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "head_dim": 128}
    config = models.target().config.to_dict() | sizes | {"num_key_value_heads": 8, "vocab_size": 32_001}
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = type(models.target())(type(models.target().config)(**config)).to(dtype).eval()
    prompts = models.prompts((3, 150, 1, 64, 33, 9, 65, 17), 32_001)
    common = {"prompts": prompts, "settings": SAMPLED | {"top_k": 0, "max_new_tokens": 12}}
    alone = run(model, batch_size=1, **common)
    assert not differences(run(model, model, num_draft_tokens=5, **common), alone)
    assert not differences(run(model, "ngram", batch_size=3, chunk=50, **common), alone)
    stock = {"exact": False, **common}
    assert differences(run(model, model, num_draft_tokens=5, **stock), run(model, batch_size=1, **stock))


@each_device
@pytest.mark.parametrize("layout", ["aligned", "ragged"])
def test_without_exact_the_bits_differ(layout, device):
    model, options = tiny(device=device, hidden_size=516), {"exact": False, "layout": layout}
    assert differences(run(model, model, num_draft_tokens=3, **options), run(model, batch_size=1, **options))


@each_device
def test_near_tied_bf16_logits_at_k_0_and_k_1(device):
    model = tiny(dtype=torch.bfloat16, device=device)
    with torch.no_grad():
        head = model.lm_head.weight
        head.copy_(head[:1] + head / 64)
    common = {"batch_size": 1, "settings": {"max_new_tokens": 16}}
    plain = run(model, model, num_draft_tokens=0, **common)
    best = torch.cat([logits for _, _, logits in plain.values()]).float().topk(2).values
    assert (best[:, 0] - best[:, 1] <= best[:, 0].abs() * 2**-7).float().mean() > 0.25  # within one ulp
    assert not differences(run(model, model, num_draft_tokens=1, **common), plain)


@each_device
@sampled(family=["llama", "gpt2"], dtype=DTYPES)
def test_the_error_against_float64_is_no_larger_than_stock(family, dtype, device):
    model = tiny(family, dtype, device, hidden_size=128)
    wide, errors = copy.deepcopy(model).double(), []
    found = run(
        model, prompts=models.prompts((20,) * 16, VOCAB), batch_size=16, settings={"max_new_tokens": 24}
    )
    with torch.no_grad():
        for prompt, (tokens, _, logits) in found.items():
            ids = torch.tensor([[*prompt, *tokens[:-1]]], device=device)
            truth, stock = (each(ids).logits[0, -len(tokens) :].cpu() for each in (wide, model))
            errors.append(torch.stack([logits - truth, stock - truth]).abs().mean(-1))
    ours, stock = torch.cat(errors, dim=1).log().mean(1).exp()
    # Where both round at the same places they are two samples of one error, hence the margin.
    assert 0 < ours <= 1.1 * stock


@each_device
def test_lora(device):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(tiny(dtype=torch.bfloat16, device=device), config)
    assert_invariant(model, "ngram")


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.randn(36, 36, generator=torch.Generator().manual_seed(0)) / 6)

    def forward(self, x):
        return self.function(x, self.weight)


def with_mlp(function, device="cpu"):
    model = tiny()
    model.model.layers[1].mlp = Layer(function)
    return model.to(device)


@each_device
def test_products_and_norms_outside_the_usual_layers(device):
    def function(x, weight):
        x = nn.functional.rms_norm(nn.functional.linear(x, weight), (36,)) @ weight
        return torch.add(x.sigmoid(), x.softmax(-1), alpha=0.3) / x.var(-1, keepdim=True)

    assert_invariant(with_mlp(function, device), "ngram")


def foreign_kernel(x, weight):
    out = torch.empty_like(x)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: torch.einsum("btk,nk->btn", x, w), r"model.layers.1.mlp \(Layer\) calls aten::bmm"),
        (lambda x, w: x.sinh(), "calls aten::sinh, which is not known to be batch-invariant"),
        (lambda x, w: x + 0 * x.sum(), "calls aten::sum"),
        (lambda x, w: x + 0 * torch.rand_like(x), "calls aten::rand_like"),
        (foreign_kernel, "runs a kernel of its own"),
        (lambda x, w: x + 1e-6 * x.abs().max(), "depend on the other tokens"),
    ],
)
def test_an_op_that_is_not_invariant_is_refused(function, reason):
    model = with_mlp(function)
    Decoder(model)
    with pytest.raises(UnsupportedModelError, match=f"does not support exact=True: .*{reason}"):
        Decoder(model, exact=True)
    Decoder(tiny(), model, exact=True)


@pytest.mark.parametrize(("family", "kind"), [("qwen3_moe", "grouped_mm"), ("gpt_oss", "batched_mm")])
def test_experts_that_bypass_the_op_are_refused(family, kind):
    model = models.build(family)
    model.set_experts_implementation(kind)
    with pytest.raises(UnsupportedModelError, match=r"exact=True: .*Experts\) calls .*eager"):
        Decoder(model, exact=True)


class Int8Linear(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.scales = layer.weight.detach().abs().amax(1) / 127
        self.codes = (layer.weight.detach() / self.scales[:, None]).round().to(torch.int8)

    def forward(self, x):
        return torch._weight_int8pack_mm(x.flatten(0, 1), self.codes, self.scales).unflatten(0, x.shape[:2])


def test_a_quantised_layer_is_refused_even_if_it_comes_later():
    model = models.build()
    decoder = Decoder(model, exact=True)
    model.lm_head = Int8Linear(model.lm_head)
    for attempt in (lambda: Decoder(model, exact=True), lambda: decoder.generate([[3]], max_new_tokens=1)):
        with pytest.raises(
            UnsupportedModelError, match=r"lm_head \(Int8Linear\) calls aten::_weight_int8pack"
        ):
            attempt()


def test_a_model_without_the_ragged_layout_is_refused():
    with pytest.raises(UnsupportedModelError, match="does not support exact=True"):
        Decoder(models.target("bloom"), exact=True)


def test_a_missing_native_backend_is_refused(monkeypatch):
    monkeypatch.setattr(backends, "_best", lambda family, *_, check: backends.load("reference", family))
    with pytest.raises(UnsupportedModelError, match="no native attention kernel works on cpu"):
        Decoder(models.target(), exact=True)


def test_neither_the_model_nor_torch_is_changed():
    model, ids = tiny(), torch.tensor(PROMPTS[1:2])
    before, attributes = model(ids).logits, [set(vars(module)) for module in model.modules()]
    for _ in Decoder(model, exact=True).stream(PROMPTS[:1], max_new_tokens=2, **SAMPLED):
        assert not torch.overrides.has_torch_function((ids,))
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert torch.equal(model(ids).logits, before)
