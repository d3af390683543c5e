"""The sampling ops against their definitions, for any backend. Each of CHECKS is `check(backend, device)`."""

import random

import pytest
import torch

from specdec_kernels import gumbel_argmax
from specdec_kernels.ops.sampling import drop_tail, keep_top_k
from specdec_kernels.reference.sampling import gumbel
from tests.kernels.numerics import normal

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def random_keys(*shape):
    return torch.randint(-(2**63), 2**63 - 1, shape, generator=torch.Generator().manual_seed(1))


def run(backend, device, scores, keys, greedy=False):
    greedy = torch.as_tensor(greedy).expand(keys.shape)
    return gumbel_argmax(scores.to(device), keys.to(device), greedy.to(device), backend).cpu()


def noise(keys, size, device):
    return gumbel(keys.to(device), size).cpu()


def check_a_token_is_the_argmax_under_the_noise(backend, device, large=False):
    sizes = [1, 7, 300, 2049, 70_001] + [151_936] * large
    for n, size in enumerate(sizes):
        keys = random_keys(8 if large else 1, 3)
        added = noise(keys, size, device)
        for dtype in DTYPES if large else DTYPES[n % 4 :][:1]:
            scores = normal(size)(dtype, len(keys), 3, size) * torch.tensor([[0.01], [3], [50]], dtype=dtype)
            scores[0, 1, 1::2] = -torch.inf
            expected = (scores.float() + added).argmax(-1)
            assert torch.equal(run(backend, device, scores, keys), expected)


def check_seeded_tokens_never_change(backend, device, large=False):
    """These are the tokens of the first release."""
    scores = torch.arange(5000.0).remainder(7).expand(4, -1)
    keys = torch.tensor([0, 1, -(2**63), 0x0123456789ABCDEF])
    assert run(backend, device, scores, keys).tolist() == [0, 2146, 328, 4374]


def check_rounding_decides_as_in_the_definition(backend, device, large=False):
    """Scores that cancel the noise leave totals within an ulp, and huge ones swallow it."""
    keys = random_keys(6)
    added = noise(keys, 3000, device)
    scores = torch.tensor([[0], [0.1], [1.3], [-77.7], [3e6], [1e30]]) - added
    scores[0, :5] -= 1
    assert torch.equal(run(backend, device, scores, keys), (scores + added).argmax(-1))


def check_greedy_rows_follow_torch(backend, device, large=False):
    for dtype in DTYPES:
        scores, keys = normal(0)(dtype, 6, 4500).clamp(max=2), random_keys(6)
        scores[1, [4400, 2100]], scores[2], scores[3], scores[3, 0] = torch.nan, -torch.inf, 0, -0.0
        scores[4, 4499] = 2 + 2 * torch.finfo(dtype).eps
        expected = scores.argmax(-1)
        expected[5] = (scores[5].float() + noise(keys[5], 4500, device)).argmax()
        assert torch.equal(run(backend, device, scores, keys, [True] * 5 + [False]), expected)


def check_a_row_that_cannot_be_sampled_gets_minus_one(backend, device, large=False):
    for dtype in DTYPES:
        scores = normal(0)(dtype, 6, 4500)
        scores[0, 0] = scores[1, -1] = scores[2, 3000] = -torch.nan
        scores[2, 5] = scores[5, 2500] = scores[5, 4400] = torch.inf
        scores[3:5], scores[4, 4321] = -torch.inf, -60000
        assert run(backend, device, scores, random_keys(6)).tolist() == [-1, -1, -1, -1, 4321, 2500]


def check_shapes_and_strides(backend, device, large=False):
    scores, keys = normal(0)(torch.bfloat16, 2, 4, 101).to(device), random_keys(2, 4).to(device)
    greedy = torch.tensor([[False], [True]], device=device).expand(2, 4)
    expected = run("reference", device, scores, keys, greedy)
    for index in [(), (0,), (0, 1), (slice(None), slice(1, 3)), (None,), (slice(0),), (0, slice(0))]:
        for view in (scores, scores.mT.contiguous().mT):
            assert torch.equal(run(backend, device, view[index], keys[index], greedy[index]), expected[index])


def check_refusals(backend, device, large=False):
    scores, keys, greedy = (t.to(device) for t in (torch.ones(2, 5), random_keys(2), torch.ones(2).bool()))
    for error, arguments in [
        (TypeError, (scores.long(), keys, greedy)),
        (TypeError, (scores, keys.tolist(), greedy)),
        (TypeError, (scores, keys.int(), greedy)),
        (TypeError, (scores, keys, greedy.long())),
        (ValueError, (scores, keys[:1], greedy)),
        (ValueError, (scores, keys, greedy[:1])),
        (ValueError, (scores[:, :0], keys, greedy)),
        (ValueError, (scores[0, 0], keys[0], greedy[0])),
    ]:
        with pytest.raises(error, match="scores must"):
            gumbel_argmax(*arguments, backend)


def check_registration(backend, device, large=False):
    tensors = normal(0)(torch.float16, 3, 40), random_keys(3), torch.tensor([False, True, False])
    arguments = (*(tensor.to(device) for tensor in tensors), backend)
    torch.library.opcheck(torch.ops.specdec_kernels.gumbel_argmax.default, arguments)


def truncated(op, backend, device, scores, limits):
    scores = scores.to(device, copy=True)
    op(scores, torch.as_tensor(limits).to(device), backend)
    return scores.cpu()


def assert_same(found, expected):
    assert torch.equal(found.view(torch.int32), expected.view(torch.int32))


def varied_scores(size):
    """Rows that are flat, peaked, tied as in bf16, mostly tied, around zero, huge, and mostly banned."""
    scores = (
        normal(size)(torch.float32, 8, size) * torch.tensor([0.01, 30, 3, 1, 1e-42, 1e30, 3, 40])[:, None]
    )
    scores[2], scores[3], scores[7] = scores[2].bfloat16(), scores[3].round(), scores[7] + 1e9
    scores[6, 1:][torch.arange(size - 1) % 97 > 0] = -torch.inf
    return scores


def check_top_k_keeps_what_reaches_the_kth_best(backend, device, large=False):
    for size in [1, 7, 1024, 32_768, 151_936] if large else [1100]:
        scores = varied_scores(size)[:: 1 if large else 2]
        for counts in [1, 50, 1000, 1025, size - 1, size] if large else [[1, 50, 600, 50]]:
            counts = torch.tensor(counts).expand(len(scores)).clamp(min=1)
            cuts = [row.topk(min(k, size)).values[-1] for row, k in zip(scores, counts.tolist(), strict=True)]
            expected = scores.masked_fill(scores < torch.stack(cuts)[:, None], -torch.inf)
            assert_same(truncated(keep_top_k, backend, device, scores, counts), expected)


def check_top_p_drops_its_share_with_the_bits_of_the_reference(backend, device, large=False):
    for size in [1, 7, 1024, 32_768, 151_936] if large else [1100]:
        scores = varied_scores(size)[slice(None) if large else [0, 2, 4, 7]]
        every = [1e-6, 0.05, 0.687, 1.0]
        sample = [random.Random(size).sample(every * 2, 8)]  # long rows take one each
        for shares in (every if size < 2000 else sample) if large else [[0.05, 0.2, 0.687, 0.5]]:
            shares = torch.tensor(shares).expand(len(scores))
            found = truncated(drop_tail, backend, device, scores, shares)
            assert_same(found, truncated(drop_tail, "reference", "cpu", scores, shares))
            rising, order = scores.sort(stable=True)
            sums, banned = rising.double().softmax(-1).cumsum(-1), found.gather(1, order).isneginf()
            assert banned[:, :-1][sums[:, :-1] < shares[:, None] * (1 - 1e-6)].all()
            assert not banned[sums > shares[:, None] * (1 + 1e-6) + 1e-8].any() and not banned[:, -1].any()


def check_top_p_cuts_a_tie_at_its_low_ids(backend, device, large=False):
    """Ten equal tokens, whose shares are round, in several blocks of a kernel."""
    size = 300_000 if large else 2100
    tied, scores = torch.linspace(0, size - 1, 10).long(), torch.full((3, size), -torch.inf)
    scores[:, tied] = torch.tensor([0.0, -0.0] * 5)
    found = truncated(drop_tail, backend, device, scores, [1 - 0.9, 1 - 0.3, 7.0])
    for row, dropped in zip(found, (1, 7, 9), strict=True):
        assert torch.equal(row.isfinite().nonzero()[:, 0], tied[dropped:])


def check_rows_that_are_not_truncated(backend, device, large=False):
    scores = normal(0)(torch.float32, 6, 40)
    scores[0, [3, 30]], scores[1, 39], scores[2], scores[3:, 5] = -torch.nan, torch.inf, -torch.inf, -1e4
    assert_same(truncated(drop_tail, backend, device, scores, [0.5, 0.5, 0.5, 0, -1, torch.nan]), scores)
    assert_same(truncated(keep_top_k, backend, device, scores, [2, 40, 1, 0, -1, 2**40]), scores)
    found = truncated(keep_top_k, backend, device, scores[:2], [3, 1])
    assert (~found.isneginf()).sum(1).tolist() == [3, 1] and found[0, 3].isnan() and found[1, 39] > 0
    assert truncated(drop_tail, backend, device, scores[:0], []).shape == (0, 40)


def check_truncation_is_registered_and_refuses_what_it_cannot_write(backend, device, large=False):
    scores = normal(0)(torch.float32, 2, 5).to(device)
    for op, limits in ((keep_top_k, torch.tensor([2, 0])), (drop_tail, torch.tensor([0.5, 0]))):
        limits = limits.to(device)
        for error, arguments in [
            (TypeError, (scores.half(), limits)),
            (TypeError, (scores, limits.double())),
            (TypeError, (scores, limits.tolist())),
            (ValueError, (scores, limits[:1])),
            (ValueError, (scores[:, :0], limits)),
            (ValueError, (scores[None], limits[:1])),
            (ValueError, (scores[:, :3], limits)),
            (ValueError, (scores[:1].expand(2, 5), limits)),
        ]:
            with pytest.raises(error, match="scores must"):
                op(*arguments, backend)
        if large:
            registered = getattr(torch.ops.specdec_kernels, op.__name__).default
            torch.library.opcheck(registered, (scores, limits, backend))


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]
