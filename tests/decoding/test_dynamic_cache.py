"""`realign_cache`, and the example loop built on it, against the stock model."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, StaticCache, cache_utils

from batchspec import UnsupportedModelError, realign_cache

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "hand_rolled_loop.py"))
forward = EXAMPLE["forward"]
WINDOW = 6
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma3_text": {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
}
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def tiny(family, device="cpu"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "vocab_size": 40}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, **sizes, **counts, **FAMILIES[family], initializer_range=0.3)
    return AutoModelForCausalLM.from_config(config).to(device).eval().requires_grad_(False)


def left_pad(rows, device="cpu"):
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
    return ids, torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)


def filled(layers, slots=5):
    cache = DynamicCache()
    cache.layers = list(layers)
    for layer in layers:
        layer.update(torch.randn(2, 1, slots, 4), torch.randn(2, 1, slots, 2))
    return cache


def assert_refused(cache, keep, error, message, **options):
    layers = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    before = copy.deepcopy([(layer.keys, layer.values, layer.get_seq_length()) for layer in layers])
    with pytest.raises(error, match=message):
        realign_cache(cache, keep, **options)
    after = [(layer.keys, layer.values, layer.get_seq_length()) for layer in layers]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@each_device
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("windows", ["kept whole", "recorded"])
def test_rounds_of_rollback_give_the_logits_of_each_row_alone(device, family, windows):
    model = tiny(family, device)
    cache = DynamicCache(config=model.config if windows == "recorded" else None)
    cache.activate_past_recording()
    rows = [[5, 6], [7, 8, 9, 10, 11, 12, 13, 14], [15]]
    for rejected in ([3, 0, 1], [0, 3, 3], [2, 2, 2], [0, 3, 0], [0, 0, 0], [1, 3, 0]):
        rows = [row + torch.randint(40, (4,)).tolist() for row in rows]
        ids, keep = left_pad(rows, device)
        logits = forward(model, cache, ids, keep, 4)
        for row, ours in zip(rows, logits, strict=True):
            alone = model(torch.tensor([row], device=device), use_cache=False).logits[0, -4:]
            torch.testing.assert_close(ours, alone, rtol=1e-4, atol=1e-4)
        for i, count in enumerate(rejected):
            keep[i, keep.shape[1] - count :] = 0
            rows[i] = rows[i][: len(rows[i]) - count]
        same, mask, positions = realign_cache(cache, keep)
        assert same is cache and cache.get_seq_length() == mask.shape[1]
        assert torch.equal(mask, left_pad(rows, device)[1])
        assert torch.equal(positions, (mask.cumsum(1) - 1).clamp(min=0))


def test_entries_move_in_place_and_layers_without_any_are_skipped():
    cache = filled([cache_utils.DynamicLayer(), cache_utils.DynamicSlidingWindowLayer(sliding_window=9)])
    before = copy.deepcopy(cache.layers)
    storage = cache.layers[0].keys.untyped_storage().data_ptr()
    cache.layers += [
        cache_utils.DynamicLayer(),
        getattr(cache_utils, "DummyLayer", cache_utils.DynamicLayer)(),
    ]
    realign_cache(cache, torch.tensor([[1, 0, 1, 1, 0], [0, 1, 0, 0, 0]]))
    assert cache.layers[0].keys.untyped_storage().data_ptr() == storage
    for old, new in zip(before, cache.layers[:2], strict=True):
        assert new.get_seq_length() == 3
        for was, now in [(old.keys, new.keys), (old.values, new.values)]:
            assert torch.equal(now[0], was[0, :, [0, 2, 3]]) and torch.equal(now[1, :, 2], was[1, :, 1])
            assert not now[1, :, :2].any()


def test_a_cache_filled_in_inference_mode_is_realigned_outside_it():
    with torch.inference_mode():
        cache = filled([cache_utils.DynamicLayer()])
    expected = cache.layers[0].keys[0, :, :4].clone()
    realign_cache(cache, torch.tensor([[1, 1, 1, 1, 0], [1] * 5]))
    assert torch.equal(cache.layers[0].keys[0, :, 1:], expected)


def test_a_window_that_lost_needed_entries_is_refused():
    cache = filled([cache_utils.DynamicLayer(), cache_utils.DynamicSlidingWindowLayer(sliding_window=4)])
    assert_refused(cache, torch.tensor([[1, 1, 1, 1, 0], [1] * 5]), ValueError, "activate_past_recording")
    expected = cache.layers[1].keys.clone()
    realign_cache(cache, torch.tensor([[0, 1, 1, 1, 1], [1, 0, 1, 1, 1]]))  # these lie before the window
    assert cache.layers[1].get_seq_length() == 4 and torch.equal(cache.layers[1].keys, expected)


def test_other_layers_and_caches_are_refused():
    keep = torch.tensor([[1, 1, 1, 1, 0], [1] * 5])
    cache = filled([cache_utils.DynamicLayer()])
    cache.layers.append(cache_utils.LinearAttentionLayer())
    assert_refused(cache, keep, UnsupportedModelError, "layer 1 is a LinearAttentionLayer")
    subclass = type("IndexedLayer", (cache_utils.DynamicLayer,), {})
    assert_refused(filled([cache_utils.DynamicLayer(), subclass()]), keep, ValueError, "IndexedLayer")
    assert_refused(StaticCache(tiny("llama").config, max_cache_len=5), keep, TypeError, "not StaticCache")
    cache = filled([cache_utils.DynamicLayer()])
    cache.offloading = True
    assert_refused(cache, keep, ValueError, "offloading")


def test_bad_arguments_are_refused():
    keep = torch.tensor([[1, 1, 1, 1, 0], [1] * 5])
    cache = filled([cache_utils.DynamicLayer(), cache_utils.DynamicLayer()])
    assert_refused(cache, keep[:, 1:], ValueError, r"\[2, 5\] of layer 0")
    assert_refused(cache, keep[:1], ValueError, r"\[2, 5\] of layer 0")
    assert_refused(cache, keep.tolist(), TypeError, "keep must be a tensor")
    assert_refused(cache, keep, ValueError, "backend", backend="fast")
    assert_refused(DynamicCache(), keep, ValueError, "the cache is empty")
    cache.layers[1].keys = cache.layers[0].keys
    assert_refused(cache, keep, ValueError, "share memory")
    cache = filled([cache_utils.DynamicLayer(), cache_utils.DynamicSlidingWindowLayer(sliding_window=4)])
    cache.layers[1].keys = cache.layers[0].keys[:, :, -3:]
    assert_refused(cache, torch.tensor([[1, 0, 1, 1, 1], [1] * 5]), ValueError, "share memory")


@each_device
@pytest.mark.parametrize("family", FAMILIES)
def test_the_example_loop_matches_generate(device, family):
    target = tiny(family, device)
    draft = copy.deepcopy(target)
    for weight in draft.parameters():  # so that rows accept different numbers of drafts
        weight += 0.02 * torch.randn_like(weight)
    prompts = [[5, 6], [7, 8, 9, 10, 11, 12, 13, 14], [15], [16, 17, 18]]

    def stock(prompt, eos):
        ids, mask = left_pad([prompt], device)
        settings = {"max_new_tokens": 20, "do_sample": False, "eos_token_id": eos, "pad_token_id": 0}
        return target.generate(ids, attention_mask=mask, **settings)[0, len(prompt) :].tolist()

    eos = stock(prompts[1], None)[7]
    expected = [stock(prompt, eos) for prompt in prompts]
    assert len(set(map(len, expected))) > 1
    assert EXAMPLE["generate"](target, draft, *left_pad(prompts, device), 20, eos, k=3) == expected
