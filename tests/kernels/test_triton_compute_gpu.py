"""What only a GPU can show of the Triton kernels that compute: graphs and real sizes."""

from dataclasses import replace

import pytest
import torch

from specdec_kernels import RaggedBatch, backends, linear, ragged_attention
from specdec_kernels.ops import fusions

pytestmark = pytest.mark.gpu
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


def random(dtype, *shapes):
    generator = torch.Generator("cuda").manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype, device="cuda") for shape in shapes]


def attention_inputs(dtype, tokens, pages, query_heads, heads, dim):
    page = (pages, heads, RaggedBatch.PAGE_SIZE, dim)
    return random(dtype, (tokens, query_heads, dim), *[(tokens, heads, dim)] * 2, page, page)


@pytest.mark.parametrize("family", ["attention", "linear", "sampling", "fusions"])
def test_self_check(family):
    assert backends.self_check("triton", family, torch.device("cuda", 0)) is None


def test_a_graph_of_attention_follows_its_table():
    *packed, key_pages, value_pages = attention_inputs(torch.bfloat16, 24, 12, 32, 8, 128)
    pages = [[0, 1, 2], [5, 4, 3], [6, 7, 8], [11, 9, 10]]
    captured = replace(RaggedBatch.plan([0] * 4, [1] * 4, pages, "cuda"), most_new_tokens=20)
    ragged_attention(*packed, key_pages, value_pages, captured, "triton")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ragged_attention(*packed, key_pages, value_pages, captured, "triton")

    for cached, new in [
        ([62, 0, 127, 180], [6, 6, 6, 6]),
        ([5, 64, 0, 170], [0, 20, 0, 1]),
        ([1, 2, 3, 4], [0, 0, 0, 0]),
        ([191, 63, 64, 0], [1, 1, 17, 0]),
    ]:
        pages = pages[1:] + pages[:1]
        batch = RaggedBatch.plan(cached, new, pages, "cuda")
        expected_pages = key_pages.clone(), value_pages.clone()
        eager = ragged_attention(*packed, key_pages.clone(), value_pages.clone(), batch, "triton")
        expected = ragged_attention(*packed, *expected_pages, batch, "reference")
        captured.table.copy_(batch.table)
        out.fill_(torch.nan)
        graph.replay()
        assert torch.equal(out, eager)
        torch.testing.assert_close(out, expected, rtol=2**-6, atol=2**-6)
        assert all(map(torch.equal, (key_pages, value_pages), expected_pages))


@pytest.mark.parametrize("rows", [1, 40, 128])
def test_a_graph_of_the_fused_steps_follows_its_input(rows):
    """At the sizes of Qwen3-8B, from a layer's residual add to its rotated queries and keys."""
    shapes = [(1, rows, 4096)] * 3 + [(4096,), (128,), (1, rows, 128), (6144, 4096)]
    x, other, residual, weight, head_weight, angles, matrix = random(torch.bfloat16, *shapes)
    weights = list((matrix / 64).split([4096, 1024, 1024]))

    def steps(x, backend):
        total, normed = fusions.add_rms_norm(x, residual, weight, 1e-6, "rounded", backend)
        *products, value = fusions.qkv_linear(normed, weights, [None] * 3, backend)
        heads = [each.view(1, rows, -1, 128).transpose(1, 2) for each in products]
        norms = head_weight, head_weight, 1e-6, "rounded"
        return total, value, *fusions.norm_rotary(*heads, angles.cos(), angles.sin(), *norms, backend)

    expected = steps(other, "triton")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = steps(x, "triton")
    x.copy_(other)
    graph.replay()
    assert all(map(torch.equal, outputs, expected))
    torch.testing.assert_close(outputs, steps(other, "reference"), rtol=2**-4, atol=2**-3)


def test_a_graph_of_linear_follows_its_input():
    x, other, weight = random(torch.bfloat16, (8, 1024), (8, 1024), (3072, 1024))
    expected = linear(other, weight, backend="triton")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = linear(x, weight, backend="triton")
    x.copy_(other)
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("dtype", "query_heads", "heads", "dim", "options"),
    [
        (torch.bfloat16, 32, 8, 128, {}),
        (torch.float16, 28, 4, 128, {}),
        (torch.bfloat16, 64, 8, 64, {"window": 128}),
        (torch.bfloat16, 8, 4, 256, {"window": 1000, "softcap": 50.0}),
        (torch.float32, 9, 3, 64, {}),
    ],
    ids=["Qwen3-8B", "Qwen2.5-7B", "gpt-oss", "Gemma 2", "SmolLM2"],
)
def test_attention_of_a_long_row_is_the_same_in_chunks_and_in_company(
    dtype, query_heads, heads, dim, options
):
    chunks = [1, 700, 1, 1, 5, 60, 16, 17, 1024, 1, 6, 216]
    length, own = sum(chunks), list(range(32))
    *packed, key_pages, value_pages = attention_inputs(dtype, length, 32 + 200, query_heads, heads, dim)
    batch = RaggedBatch.plan([0], [length], [own], "cuda")
    whole = ragged_attention(*packed, key_pages.clone(), value_pages.clone(), batch, "triton", **options)
    expected = ragged_attention(*packed, key_pages, value_pages, batch, "reference", **options)
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(whole, expected, rtol=tolerance, atol=tolerance)

    key_pages[:32] = value_pages[:32] = torch.nan
    cached = 0
    for step, new in enumerate(chunks):
        others = [0, 7, 200][step % 3]  # of 3 tokens each
        pages = [[32 + row] for row in range(others)] + [own[::-1]]
        batch = RaggedBatch.plan([20] * others + [cached], [3] * others + [new], pages, "cuda")
        inputs = [torch.cat([tensor[: 3 * others], tensor[cached : cached + new]]) for tensor in packed]
        out = ragged_attention(*inputs, key_pages, value_pages, batch, "triton", **options)
        assert torch.equal(out[3 * others :], whole[cached : cached + new]), f"{cached} + {new} tokens"
        cached += new


@pytest.mark.parametrize("window", [None, 5000])
def test_a_row_of_16000_is_the_same_whichever_launch_merges_its_splits(window):
    *packed, key_pages, value_pages = attention_inputs(torch.bfloat16, 512, 250, 32, 8, 128)

    def attend(new, backend):
        batch = RaggedBatch.plan([16_000 - new], [new], [range(250)], "cuda")
        inputs = [tensor[-new:] for tensor in packed]
        return ragged_attention(*inputs, key_pages, value_pages, batch, backend, window=window)

    prefill = attend(512, "triton")  # too many tokens to keep many splits' sums apart
    torch.testing.assert_close(prefill[-6:], attend(6, "reference"), rtol=2**-6, atol=2**-9)
    for new in (1, 6):
        assert torch.equal(attend(new, "triton"), prefill[-new:])


@pytest.mark.parametrize(("rows", "others"), [(8, 600), (32, 600), (64, 600), (64, 4000)])
def test_a_row_of_16000_is_the_same_among_shorter_rows(rows, others):
    *packed, key_pages, value_pages = attention_inputs(torch.bfloat16, 5 * rows, 250 + 63 * rows, 32, 8, 128)
    pages = [range(250), *(range(250 + 63 * row, 313 + 63 * row) for row in range(rows - 1))]

    def attend(count, backend):
        batch = RaggedBatch.plan([15_995] + [others] * (count - 1), [5] * count, pages[:count], "cuda")
        return ragged_attention(*(x[: 5 * count] for x in packed), key_pages, value_pages, batch, backend)

    together = attend(rows, "triton")
    assert torch.equal(together[:5], attend(1, "triton"))
    torch.testing.assert_close(together, attend(rows, "reference"), rtol=2**-6, atol=2**-8)


@each_dtype
@pytest.mark.parametrize(
    ("columns", "terms", "transposed"),
    [
        (1024, 4096, False),
        (4096, 12288, False),
        (12288, 4096, False),
        (151936, 1024, False),
        (2304, 768, True),
        (4096, 96, False),
        (8200, 131, True),
    ],
)
def test_a_row_of_a_real_layer_is_the_same_in_any_batch(dtype, columns, terms, transposed):
    x, weight, bias = random(dtype, (2100, terms), (columns, terms), (columns,))
    weight *= terms**-0.5
    weight = weight.T.contiguous().T if transposed else weight
    whole = linear(x, weight, bias, "triton")
    exact = torch.nn.functional.linear(x[::50].double(), weight.double(), bias.double())
    torch.testing.assert_close(whole[::50].double(), exact, rtol=torch.finfo(dtype).eps, atol=2e-4)
    for rows in (1, 2, 15, 16, 17, 64, 65, 128, 129, 256, 300, 512, 1025):
        assert torch.equal(linear(x[37 : 37 + rows], weight, bias, "triton"), whole[37 : 37 + rows]), rows
