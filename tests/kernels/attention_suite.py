"""Accuracy against float64, page writes and bit invariance of ragged attention, for any backend.

Each of CHECKS is called as `check(backend, device)`. The defaults are small enough for an interpreter;
`large=True` adds long rows and more head shapes. Every slot that holds no token holds NaN.
"""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from specdec_kernels import RaggedBatch, ragged_attention
from tests.kernels.numerics import DTYPES, HALVES, assert_same_bits, assert_within, normal, rms_error

PAGE = RaggedBatch.PAGE_SIZE


class Rows:
    """Whole sequences, of which `run` feeds any stretch. `heads` is (Hq, H, D, Dv)."""

    def __init__(self, lengths, dtype, heads=(4, 2, 32, 32), sinks=False, **options):
        draw, (query_heads, kv_heads, dim, value_dim) = normal(sum(lengths)), heads
        self.query = [2 * draw(dtype, length, query_heads, dim) for length in lengths]
        self.key = [draw(dtype, length, kv_heads, dim) for length in lengths]
        self.value = [draw(dtype, length, kv_heads, value_dim) for length in lengths]
        self.sinks = 3 * draw(dtype, query_heads) if sinks else None
        self.options = options
        counts = [-(-length // PAGE) for length in lengths]
        self.num_pages = sum(counts) + 1
        free = random.Random(0).sample(range(self.num_pages), self.num_pages)
        self.pages = [[free.pop() for _ in range(count)] for count in counts]

    def pages_holding(self, lengths):
        """The key and value pages when each row of `lengths` has that many tokens in them."""
        both = []
        for rows in (self.key, self.value):
            pages = rows[0].new_full((self.num_pages, rows[0].shape[1], PAGE, rows[0].shape[2]), torch.nan)
            for row, length in lengths.items():
                for page, tokens in zip(self.pages[row], rows[row][:length].split(PAGE), strict=False):
                    pages[page, :, : len(tokens)] = tokens.transpose(0, 1)
            both.append(pages)
        return both

    def run(self, backend, device, spans, spare=0, view=lambda tensor: tensor):
        """The outputs by row for `spans`, a dict of row to (start, stop). Checks the pages on the way."""
        starts, stops = ({row: span[end] for row, span in spans.items()} for end in (0, 1))
        counts = [stop - start for start, stop in spans.values()]
        batch = RaggedBatch.plan(list(starts.values()), counts, [self.pages[row] for row in spans], device)
        packed = [
            torch.cat([rows[row][start:stop] for row, (start, stop) in spans.items()])
            for rows in (self.query, self.key, self.value)
        ]
        packed = [view(F.pad(t, (0, 0, 0, 0, 0, spare), value=torch.nan).to(device)) for t in packed]
        pages = [tensor.to(device) for tensor in self.pages_holding(starts)]
        sinks = None if self.sinks is None else self.sinks.to(device)
        out = ragged_attention(*packed, *pages, batch, backend, sinks=sinks, **self.options)
        assert (out.dtype, out.device) == (packed[0].dtype, packed[0].device)
        for actual, expected in zip(pages, self.pages_holding(stops), strict=True):
            assert_same_bits(actual, expected)
        *outputs, rest = out.cpu().split([*counts, spare])
        assert not rest.any()
        return dict(zip(spans, outputs, strict=True))

    def oracle(self, row, start, stop):
        """The float64 result, and a bound on the error of fp32 arithmetic with weights in the dtype."""
        query = self.query[row][start:stop].double().transpose(0, 1)
        key, value = (
            rows[row][:stop].double().transpose(0, 1).repeat_interleave(len(query) // rows[row].shape[1], 0)
            for rows in (self.key, self.value)
        )
        scores = query @ key.mT * self.options.get("scale", query.shape[2] ** -0.5)
        relative = torch.finfo(self.query[row].dtype).eps / 2 + 2**-21 * (4 + scores.abs().amax(2, True))
        if cap := self.options.get("softcap"):
            scores = cap * (scores / cap).tanh()
        seen = torch.ones(stop, stop).tril(0 if self.options.get("causal", True) else stop)
        seen = seen.triu(1 - min(stop, self.options.get("window", stop)))[start:]
        scores = scores + seen.log()
        total = scores.logsumexp(2, keepdim=True)
        if self.sinks is not None:
            total = total.logaddexp(self.sinks.double()[:, None, None])
        weights = (scores - total).exp()
        return (weights @ value).transpose(0, 1), (weights @ value.abs() * relative).transpose(0, 1)

    def compare(self, backend, device, spans, **keywords):
        for row, out in self.run(backend, device, spans, **keywords).items():
            assert_within(out, *self.oracle(row, *spans[row]))


def compare_mixed_batch(backend, device, dtype, large, *heads, **options):
    """A prefill, an idle row, a verification across a page's edge, a decode that opens a page."""
    spans = [(0, 19), (5, 5), (PAGE - 2, PAGE + 3), (2 * PAGE, 2 * PAGE + 1)]
    if large:
        spans += [(0, 1), (PAGE - 1, PAGE), (70, 290), (700, 706)]
    rows = Rows([stop for _, stop in spans], dtype, *heads, **options)
    rows.compare(backend, device, dict(enumerate(spans)), spare=2)


def check_matches_float64(backend, device, large=False):
    for dtype in DTYPES:
        compare_mixed_batch(backend, device, dtype, large)


def check_head_shapes(backend, device, large=False):
    shapes = [(1, 1, 64, 64), (3, 1, 24, 40), (2, 2, 7, 3)]
    if large:
        shapes += [(9, 3, 64, 64), (7, 1, 128, 128), (2, 1, 192, 128), (2, 2, 80, 80), (2, 1, 256, 256)]
    for heads, dtype in zip(shapes, itertools.cycle(DTYPES[::-1])):
        compare_mixed_batch(backend, device, dtype, large, heads)
    compare_mixed_batch(backend, device, torch.bfloat16, large, (2, 1, 41, 17))


def check_windows(backend, device, large=False):
    windows = (1, 3, PAGE + 1, PAGE, 150, 10**6) if large else (1, 3, PAGE + 1)
    for window, dtype in zip(windows, itertools.cycle(DTYPES[::-1])):
        compare_mixed_batch(backend, device, dtype, large, (2, 1, 32, 32), window=window)


def check_scale_softcap_and_sinks(backend, device, large=False):
    for dtype, options in [
        (torch.float32, {"scale": 3.0}),  # scores whose exponentials overflow
        (torch.float32, {"scale": -0.2, "sinks": True}),
        (torch.float32, {"softcap": 50.0}),
        (torch.float32, {"softcap": 0.5, "scale": 1.0}),
        (torch.bfloat16, {"softcap": 4.0, "sinks": True, "window": 40}),
    ]:
        compare_mixed_batch(backend, device, dtype, large, **options)


def check_extreme_sinks(backend, device, large=False):
    rows = Rows([PAGE + 4], torch.float32, sinks=True)
    rows.sinks = torch.tensor([-torch.inf, -200, 30, 200])
    rows.compare(backend, device, {0: (PAGE - 3, PAGE + 4)})


def check_without_causality(backend, device, large=False):
    for dtype, window in [(torch.bfloat16, {}), (torch.float32, {"window": 3})]:
        compare_mixed_batch(backend, device, dtype, large, (2, 1, 32, 32), causal=False, **window)


def check_poison_reaches_exactly_the_tokens_that_see_it(backend, device, large=False):
    """A rejected draft follows good tokens in its tile, and a token that left the window precedes them."""
    cases = [("value", torch.nan), ("value", -torch.inf), ("key", torch.nan)]
    for (part, poison), dtype in zip(cases, DTYPES[::-1], strict=True):
        for edge in (PAGE, 4 * PAGE, 8 * PAGE) if large else (PAGE,):
            rows = Rows([edge + 6, 4], dtype, (2, 1, 16, 16), window=9)
            spans = {0: (edge - 5, edge + 6), 1: (1, 4)}
            expected = rows.run(backend, device, spans)
            getattr(rows, part)[0][[edge - 12, edge + 3]] = poison
            actual = rows.run(backend, device, spans)
            assert not actual[0][:2].isfinite().any() and not actual[0][8:].isfinite().any()
            assert_same_bits(actual[0][2:8], expected[0][2:8])
            assert_same_bits(actual[1], expected[1])


def check_rows_that_share_a_prefix(backend, device, large=False):
    rows = Rows([PAGE + 3, PAGE + 2], torch.float16, (2, 1, 16, 16))
    rows.key[1][:PAGE], rows.value[1][:PAGE] = rows.key[0][:PAGE], rows.value[0][:PAGE]
    rows.pages[1][0] = rows.pages[0][0]
    rows.compare(backend, device, {0: (PAGE, PAGE + 3), 1: (PAGE + 1, PAGE + 2)})


def check_strided_inputs(backend, device, large=False):
    views = [
        lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
        lambda t: F.pad(t, (1, 2, 1, 0), value=torch.nan)[:, 1:, 1:-2],
        lambda t: t.mT.contiguous().mT,
    ]
    rows, spans = Rows([9, 70], torch.bfloat16), {0: (0, 9), 1: (66, 70)}
    expected = rows.run(backend, device, spans)
    for view in views:
        for row, out in rows.run(backend, device, spans, view=view).items():
            assert_same_bits(out, expected[row])


def check_no_new_tokens(backend, device, large=False):
    rows = Rows([5], torch.float16)
    for spare in (0, 3):
        assert rows.run(backend, device, {0: (5, 5)}, spare)[0].shape == (0, 4, 32)
    tensors = [t.to(device) for t in (rows.query[0], rows.key[0], rows.value[0], *rows.pages_holding({}))]
    out = ragged_attention(*tensors, RaggedBatch.plan([], [], [], device), backend)
    assert torch.equal(out, torch.zeros_like(tensors[0]))


def check_error_is_no_larger_than_stock(backend, device, large=False):
    length = 600 if large else 100
    for dtype in HALVES:
        rows = Rows([length], dtype, (2, 2, 64, 64))
        ours, (exact, _) = rows.run(backend, device, {0: (0, length)})[0], rows.oracle(0, 0, length)
        inputs = (t[0].transpose(0, 1)[None].to(device) for t in (rows.query, rows.key, rows.value))
        stock = F.scaled_dot_product_attention(*inputs, is_causal=True)[0].transpose(0, 1)
        # Kernels that round their weights to the dtype, as stock does, differ by their tiles and by chance.
        assert rms_error(ours, exact) <= 1.05 * rms_error(stock, exact)


def check_tokens_do_not_depend_on_batch_or_chunks(backend, device, large=False):
    cuts = [0, 1, 7, 62, 64, 65, 130, 133, 390, 391, 397] if large else [0, 1, 62, 67, 68, 75]
    variants = [{}, {"window": 70 if large else 9, "softcap": 5.0, "sinks": True}]
    cases = itertools.product(DTYPES, variants) if large else zip(DTYPES[::2], variants[::-1], strict=True)
    for dtype, options in cases:
        rows = Rows([cuts[-1], 140], dtype, (3, 1, 64, 64), **options)
        whole = rows.run(backend, device, {0: (0, cuts[-1])})[0]
        for turn, (start, stop) in enumerate(itertools.pairwise(cuts)):
            neighbour = [{}, {1: (135, 138)}, {1: (0, 20)}][turn % 3]
            chunk = rows.run(backend, device, {**neighbour, 0: (start, stop)}, spare=turn % 2)[0]
            assert_same_bits(chunk, whole[start:stop])


def check_refusals(backend, device, large=False):
    def call(batch=None, **changes):
        shapes = {"query": (3, 4, 8), "key": (3, 2, 8), "value": (3, 2, 8)}
        shapes |= dict.fromkeys(("key_pages", "value_pages"), (2, 2, PAGE, 8))
        arguments = {name: ones(*shape) for name, shape in shapes.items()} | changes
        ragged_attention(
            batch=batch or RaggedBatch.plan([0], [3], [[1]], device), backend=backend, **arguments
        )

    def ones(*shape):
        return torch.ones(shape, device=device)

    pages = ones(2, 2, PAGE, 8)
    for error, message, changes in [
        (ValueError, "must have shape", {"query": ones(3, 32)}),
        (ValueError, "do not match", {"query": ones(3, 3, 8)}),
        (ValueError, "do not match", {"key": ones(2, 2, 8)}),
        (ValueError, "do not match", {"value_pages": ones(2, 2, 16, 8)}),
        (TypeError, "must all be", {"value": ones(3, 2, 8).half()}),
        (ValueError, "contiguous", {"key_pages": ones(2, 2, 8, PAGE).mT}),
        (ValueError, "share memory", {"key_pages": pages, "value_pages": pages}),
        (ValueError, "share memory", {"key_pages": pages, "key": pages[1, :, :3].transpose(0, 1)}),
        (ValueError, "share memory", {"key_pages": pages, "value": pages[0, 0, 0].expand(3, 2, 8)}),
        (ValueError, "share memory", {"value_pages": pages, "query": pages.view(-1, 4, 8)[-3:]}),
        (ValueError, "share memory", {"value_pages": pages, "sinks": pages[1, 1, :4, 0]}),
        (ValueError, "sinks must", {"sinks": ones(2)}),
        (ValueError, "positive", {"window": 0}),
        (ValueError, "positive", {"softcap": -1.0}),
        (ValueError, "positive", {"softcap": torch.nan}),
        (ValueError, "the batch has", {"batch": RaggedBatch.plan([0], [4], [[1]], device)}),
        (ValueError, "the batch has", {"batch": RaggedBatch.plan([0], [3], [[2]], device)}),
        (ValueError, "int32", {"batch": RaggedBatch(ones(1, 4).long(), 3, 3, 2)}),
    ]:
        with pytest.raises(error, match=message):
            call(**changes)
    assert pages.eq(1).all()


def check_registration(backend, device, large=False):
    draw, batch = normal(0), RaggedBatch.plan([2], [3], [[1]], device)
    shapes = [(3, 2, 16), (3, 1, 16), (3, 1, 32), (2, 1, PAGE, 16), (2, 1, PAGE, 32)]
    tensors = [draw(torch.float16, *shape).to(device) for shape in shapes]
    arguments = (*tensors, batch.table, 3, 0.25, 0, 0.0, None, backend)
    torch.library.opcheck(torch.ops.specdec_kernels.ragged_attention.default, arguments)


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]
