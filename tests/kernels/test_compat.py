"""The replacements for the paper's functions, against oracles written over Python lists and single rows."""

import inspect
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

from specdec_kernels import compat
from tests.kernels.realign_cases import Cases, raw

PAD = 3
TOKENIZER = SimpleNamespace(pad_token_id=PAD)
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class OldCache:
    """The state of transformers 4.51's DynamicCache."""

    def __init__(self, kv=()):
        self.key_cache, self.value_cache = list(kv[::2]), list(kv[1::2])
        self._seen_tokens = kv[0].shape[2] if kv else 0


def random_kv(cases, rows, slots, device="cpu"):
    return [cases.bits((rows, 2, slots, size)).to(device) for size in (8, 4, 8, 4)]


def random_row(cases, padding, length):
    """Pads may also appear after the first token, where they are content."""
    return [PAD] * padding + [9, *cases.integers(0, 6, length - 1).tolist()]


def left_padded(rows):
    return [[PAD] * (max(map(len, rows)) - len(row)) + row for row in rows]


def assert_cache_holds(cache, rows, width):
    """`rows[i][t]` is the `[H, n, D]` content of row i in tensor t."""
    tensors = [tensor for pair in zip(cache.key_cache, cache.value_cache, strict=True) for tensor in pair]
    assert type(cache) is OldCache and cache._seen_tokens == width
    for tensor, contents in zip(tensors, zip(*rows, strict=True), strict=True):
        bits = [content.view(torch.int16) for content in contents]
        expected = torch.stack(
            [torch.nn.functional.pad(row, (0, 0, width - row.shape[1], 0)) for row in bits]
        )
        assert tensor.dtype == torch.bfloat16 and torch.equal(tensor.view(torch.int16), expected)


@each_device
@pytest.mark.parametrize("seed", range(20))
def test_a_round_of_a_fixed_batch(device, seed):
    cases = Cases(seed)
    rows, width, drafts = cases.between(1, 5), cases.between(1, 12), cases.between(0, 4)
    old = cases.integers(0, width, rows).tolist()
    ids = [random_row(cases, padding, width - padding) for padding in old]
    gained = cases.integers(0, drafts + 2, rows).to(device)
    accepted = [cases.integers(0, 6, count).to(device) for count in gained.tolist()]
    contents = [row[padding:] + new.tolist() for row, padding, new in zip(ids, old, accepted, strict=True)]
    longest = max(map(len, contents))

    ids = torch.tensor(ids, device=device)
    result = compat.pad_sequences_for_alignment_fixed(ids, accepted, None, TOKENIZER, device)
    assert {(tensor.dtype, tensor.device.type) for tensor in result} == {(torch.int64, device)}
    assert [tensor.tolist() for tensor in result] == [
        left_padded(contents),
        [width - padding for padding in old],
        [longest - len(content) for content in contents],
        old,
    ]

    kv = random_kv(cases, rows, width + drafts, device)
    expected = [[t[i, :, old[i] : old[i] + len(contents[i]) - 1].clone() for t in kv] for i in range(rows)]
    assert_cache_holds(
        compat.realign_kv_cache(None, OldCache(kv), *result[1:], gained), expected, longest - 1
    )


def test_a_row_of_pads_alone_is_not_stripped():
    ids, nothing = torch.tensor([[PAD, PAD], [PAD, 5]]), torch.zeros(0, dtype=torch.int64)
    result = compat.pad_sequences_for_alignment_fixed(ids, [nothing, nothing], None, TOKENIZER, "cpu")
    assert [tensor.tolist() for tensor in result] == [ids.tolist(), [2, 1], [0, 1], [0, 1]]


@each_device
@pytest.mark.parametrize("seed", range(10))
def test_batching_rows_of_a_pool(device, seed):
    cases = Cases(seed)
    shapes = [(cases.between(0, 4), cases.between(1, 9)) for _ in range(cases.between(1, 5))]
    rows = [random_row(cases, *shape) for shape in shapes]
    pool = random_kv(cases, len(rows), 15, device)
    before = [raw(tensor).clone() for tensor in pool]
    caches = [OldCache([t[i : i + 1, :, : len(row) - 1 + i % 2] for t in pool]) for i, row in enumerate(rows)]
    sequences = [torch.tensor(row, device=device) for row in rows]

    ids, mask, cache = compat.lazy_align_sequences_and_kv_cache(sequences, caches, PAD, device)
    assert ids.tolist() == left_padded([row[shape[0] :] for row, shape in zip(rows, shapes, strict=True)])
    assert mask.dtype == torch.int64 and torch.equal(mask.bool(), ids != PAD)
    expected = [[t[i, :, old : old + length - 1] for t in pool] for i, (old, length) in enumerate(shapes)]
    assert_cache_holds(cache, expected, ids.shape[1] - 1)
    for tensor in cache.key_cache + cache.value_cache:
        tensor.zero_()
    assert all(torch.equal(raw(tensor), bits) for tensor, bits in zip(pool, before, strict=True))


def test_missing_and_empty_caches():
    ones, empty = torch.ones(1, dtype=torch.int64), OldCache()
    assert compat.realign_kv_cache(None, None, ones, ones, ones, ones) is None
    assert compat.realign_kv_cache(None, empty, ones, ones, ones, ones).key_cache == []
    for caches in ([], [OldCache(random_kv(Cases(0), 1, 1)), None]):
        ids, _, cache = compat.lazy_align_sequences_and_kv_cache([ones, ones.repeat(2)], caches, PAD, "cpu")
        assert ids.tolist() == [[PAD, 1], [1, 1]] and cache is None


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([[5, 4], [0, 1], [0, 1], [3, 3]], "a cache with 6 slots"),
        ([[5, 4], [0, 1], [0, -1], [1, 1]], "a cache with 6 slots"),
        ([[5, 4], [0, 0], [0, 1], [1, 1]], r"new_padding_lengths must be \[0, 1\]"),
    ],
)
def test_lengths_that_do_not_fit_leave_the_cache_alone(lengths, message):
    kv = random_kv(Cases(0), 2, 6)
    before = raw(kv[0]).clone()
    with pytest.raises(ValueError, match=message):
        compat.realign_kv_cache(None, OldCache(kv), *torch.tensor(lengths))
    assert torch.equal(raw(kv[0]), before)


def test_other_bad_arguments():
    tokens, cache = torch.tensor([7, 8, 9]), OldCache(random_kv(Cases(0), 1, 1))
    with pytest.raises(ValueError, match="2 entries for 1 rows"):
        compat.pad_sequences_for_alignment_fixed(tokens[None], [tokens] * 2, None, TOKENIZER, "cpu")
    with pytest.raises(TypeError, match=r"batchspec\.realign_cache"):
        compat.realign_kv_cache(None, object(), tokens, tokens, tokens, tokens)
    for sequences, message in [
        ([tokens], "cache 0 is too short"),
        ([tokens, tokens], "1 caches for 2 sequences"),
        ([torch.tensor([PAD])], "nothing but padding"),
    ]:
        with pytest.raises(ValueError, match=message):
            compat.lazy_align_sequences_and_kv_cache(sequences, [cache], PAD, "cpu")


def test_parameter_names_are_the_originals():
    assert {
        name: " ".join(inspect.signature(getattr(compat, name)).parameters) for name in compat.__all__
    } == {
        "install": "",
        "pad_sequences_for_alignment_fixed": "generated_ids accepted_tokens matched_tokens tokenizer device",
        "realign_kv_cache": "model past_key_values original_content_lengths new_padding_lengths "
        "old_padding_lengths accepted_token_lengths",
        "lazy_align_sequences_and_kv_cache": "sequences individual_kv_caches pad_token_id device",
    }


@pytest.fixture
def checkout(monkeypatch):
    """Modules with the names that the paper's code has, and the functions that each should gain."""
    fixed_batch = ["pad_sequences_for_alignment_fixed", "realign_kv_cache"]
    modules = {}
    for name, functions in [
        ("verification", fixed_batch),
        ("batch_speculative", fixed_batch),
        ("cross_batch_speculative", ["lazy_align_sequences_and_kv_cache"]),
    ]:
        module = ModuleType(f"src.custom.{name}")
        vars(module).update(dict.fromkeys(functions))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        modules[module] = functions
    return modules


def test_install_replaces_every_binding(checkout):
    compat.install()
    for module, functions in checkout.items():
        assert all(getattr(module, name) is getattr(compat, name) for name in functions)


def test_install_replaces_all_or_nothing(checkout, monkeypatch):
    first, _, last = checkout
    del last.lazy_align_sequences_and_kv_cache
    with pytest.raises(ImportError, match="has no lazy_align"):
        compat.install()
    monkeypatch.setitem(sys.modules, last.__name__, None)
    with pytest.raises(ImportError, match="checkout of eBay/spec_dec"):
        compat.install()
    assert first.realign_kv_cache is None
