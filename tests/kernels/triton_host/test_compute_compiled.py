"""The kernels that compute, compiled for GPUs through their launchers.

A compilation takes up to seconds, so the rarer variants of a kernel each take a part of the targets.
"""

import re
from unittest import mock

import pytest
import torch

from specdec_kernels import RaggedBatch, backends
from tests.kernels.triton_host.compiler import TARGETS

# sm_89 takes the tiles of sm_80, and has the least shared memory of the GPUs that do.
SHARED_BYTES = {"sm_80": 99 << 10, "sm_90": 227 << 10, "sm_100": 227 << 10, "gfx942": 64 << 10}
MATRIX_INSTRUCTION = {"sm_80": "mma.sync", "sm_90": "wgmma", "sm_100": "tcgen05", "gfx942": "v_mfma"}
QWEN3_HEADS = 32, 8, 128, 128
oldest = pytest.mark.oldest


def launch_attention(dtype, heads, tokens=40, rows=8, pages=4, window=0, extras=False, offset=0):
    query_heads, kv_heads, dim, value_dim = heads
    query = torch.empty(query_heads, tokens, dim, dtype=dtype).transpose(0, 1)
    key = torch.empty(tokens * kv_heads * dim + offset, dtype=dtype)[offset:].view(tokens, kv_heads, dim)
    value = torch.empty(tokens, kv_heads, value_dim, dtype=dtype)
    pools = [torch.empty(pages, kv_heads, RaggedBatch.PAGE_SIZE, size, dtype=dtype) for size in heads[2:]]
    table = torch.empty(rows + offset, 3 + pages, dtype=torch.int32)[offset:]
    softcap, sinks = (50.0, torch.empty(query_heads)) if extras else (0.0, None)
    attend = backends.load("triton", "attention").attend
    attend(query, key, value, *pools, table, tokens, 0.1, window, softcap, sinks)


def launch_linear(dtype, counts, columns=4096, terms=4096, transposed=False, offset=0):
    weight = torch.empty(columns, terms, dtype=dtype)
    weight, bias = (weight.view(terms, columns).T, weight[:, 0].clone()) if transposed else (weight, None)
    for rows in counts:
        x = torch.empty(rows * terms + offset, dtype=dtype)[offset:].view(rows, terms)
        backends.load("triton", "linear").linear(x, weight, bias)


def assert_fits(kernel, target):
    assert not kernel.spills
    assert kernel.shared_bytes <= SHARED_BYTES[target]


def assert_uses_matrix_units(kernel, target):
    assert kernel.wide_loads and not kernel.narrow_loads
    assert {name[: len(MATRIX_INSTRUCTION[target])] for name in kernel.matrix_instructions} == {
        MATRIX_INSTRUCTION[target]
    }


@pytest.mark.parametrize("target", ["sm_80", pytest.param("sm_90", marks=oldest), "gfx942"])
def test_attention_of_a_common_model_uses_wide_accesses_and_matrix_units(compiled, target):
    kernel, finish = compiled(target, launch_attention, torch.bfloat16, QWEN3_HEADS, pages=8)
    assert_fits(kernel, target)
    assert_fits(finish, target)
    assert_uses_matrix_units(kernel, target)
    assert kernel.wide_stores


@pytest.mark.parametrize(
    ("target", "dtype", "heads"),
    [("sm_90", torch.float16, (8, 4, 256, 256)), ("sm_80", torch.float32, (9, 3, 192, 128))],
    ids=["fp16", "fp32"],
)
def test_attention_with_large_heads_a_soft_cap_and_sinks_fits(compiled, target, dtype, heads):
    kernel, finish = compiled(target, launch_attention, dtype, heads, extras=True)
    assert_fits(finish, target)
    assert_fits(kernel, target)
    assert kernel.wide_loads
    assert not re.search("tf32|xf32", kernel.assembly)


@oldest
def test_attention_sums_in_one_kernel_for_any_batch(compiled):
    batches = [{}, {"tokens": 1, "rows": 1, "pages": 1, "window": 1}, {"tokens": 32, "rows": 16, "pages": 13}]
    batches += [{"tokens": 2049, "window": 4096}, {"offset": 1}, {"tokens": 2049, "pages": 99}]
    launch = "sm_90", launch_attention, torch.bfloat16, QWEN3_HEADS
    assert len({compiled(*launch, **batch)[0].hash for batch in batches}) == 1


def test_one_long_prefill_does_not_inflate_the_grid_of_every_row(compiled):
    kernel, _ = compiled("sm_90", launch_attention, torch.bfloat16, QWEN3_HEADS, tokens=2048, rows=200)
    assert kernel.grid[0] <= 8 * (2048 * 4 // 16 + 200 + 1)


@pytest.mark.parametrize(
    ("target", "columns", "variants"),
    [("sm_80", 4096, 1), ("gfx942", 4096, 1), ("sm_90", 4096, 3), ("sm_90", 12288, 3)],
)
def test_linear_uses_wide_loads_and_one_instruction_for_any_row_count(compiled, target, columns, variants):
    counts = [1, 2, 16, 17, 64, 65, 256, 2047, 2048]
    kernels = compiled(target, launch_linear, torch.bfloat16, counts, columns)
    for kernel in kernels:
        assert_fits(kernel, target)
        assert_uses_matrix_units(kernel, target)
    assert len(set().union(*(kernel.matrix_instructions for kernel in kernels))) == 1
    (unaligned,) = compiled(target, launch_linear, torch.bfloat16, [1], columns, offset=1)
    assert len({kernel.hash for kernel in kernels}) == variants
    assert unaligned.hash == kernels[0].hash


@pytest.mark.parametrize(
    ("target", "dtype"), [("sm_90", torch.float16), ("sm_80", torch.float32), ("gfx942", torch.float32)]
)
def test_linear_with_a_transposed_weight_a_bias_and_tails_fits(compiled, target, dtype):
    (kernel,) = compiled(target, launch_linear, dtype, [5], 2320, 784, transposed=True)
    assert_fits(kernel, target)
    assert kernel.wide_loads
    assert not re.search("tf32|xf32", kernel.assembly)


def launch_qkv(counts, dtype=torch.bfloat16, sizes=(4096, 1024, 1024), biased=False, processors=None):
    """As Qwen3-8B would. Given a count of processors, only where one launch is held to be the faster."""
    kernels, weights = backends.load("triton", "linear"), [torch.empty(n, 4096, dtype=dtype) for n in sizes]
    biases = [torch.empty(n, dtype=dtype) if biased else None for n in sizes]
    with mock.patch.object(kernels, "processors", lambda _: processors):
        for rows in counts:
            if processors is None or kernels.is_qkv_faster(rows, weights):
                kernels.qkv_linear(torch.empty(rows, 4096, dtype=dtype), weights, biases)


@pytest.mark.parametrize("target", TARGETS)
def test_three_products_are_one_kernel_with_wide_loads(compiled, target):
    kernels = compiled(target, launch_qkv, [1, 5, 64])
    assert len(kernels) == 3 and len({kernel.hash for kernel in kernels}) == 1
    assert_fits(kernels[0], target)
    assert_uses_matrix_units(kernels[0], target)


@oldest
@pytest.mark.parametrize(
    ("sizes", "biased"),
    [((4096, 1024, 1024), False), ((3584, 512, 512), True), ((4096, 4096, 4096), False)],
    ids=["Qwen3-8B", "Qwen2.5-7B", "Llama 2 7B"],
)
def test_each_tile_that_joins_three_products_fits_hopper(compiled, sizes, biased):
    low, high = compiled("sm_90", launch_qkv, [64, 128], sizes=sizes, biased=biased, processors=132)
    for kernel in (low, high):
        assert_fits(kernel, "sm_90")
        assert_uses_matrix_units(kernel, "sm_90")
        assert kernel.wide_stores


def test_three_products_are_joined_only_where_their_programs_all_run_at_once_on_hopper(compiled):
    assert [kernel.grid for kernel in compiled("sm_90", launch_qkv, [64, 129], processors=132)] == [(96,)]
    assert not compiled("sm_90", launch_qkv, [1], processors=78)  # an H20
    assert not compiled("sm_90", launch_qkv, [1], sizes=[8192] * 3, processors=132)
    assert not compiled("sm_90", launch_qkv, [1], torch.float32, processors=132)
    assert not compiled("sm_80", launch_qkv, [1], processors=132)


def launch_sampling(dtype, shapes):
    for shape in shapes:
        flags = torch.empty(shape[0], 1, dtype=torch.bool).expand(shape)
        tensors = torch.empty(*shape, 151_936, dtype=dtype), torch.empty(shape, dtype=torch.int64), flags
        backends.load("triton", "sampling").gumbel_argmax(*tensors)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_sampling_is_two_kernels_for_any_batch_and_reads_widely(compiled, target):
    kernels = compiled(target, launch_sampling, torch.bfloat16, [(1, 1), (3, 5), (16, 16)])
    assert len({kernel.hash for kernel in kernels}) == 2
    assert kernels[0].wide_loads and not any(kernel.spills for kernel in kernels)


def launch_truncation(counts):
    for rows in counts:
        kernels, scores = backends.load("triton", "sampling"), torch.empty(rows, 151_936)
        kernels.keep_top_k(scores, torch.empty(rows, dtype=torch.int64))
        kernels.drop_tail(scores, torch.empty(rows))


@oldest
def test_top_k_and_top_p_are_two_kernels_each_and_fuse_no_product_into_a_sum(compiled):
    kernels = compiled("sm_100", launch_truncation, [1, 16])
    assert len(kernels) == 2 * (5 + 9) and len({kernel.hash for kernel in kernels}) == 4
    for kernel in kernels:
        assert kernel.wide_loads and not kernel.spills and not kernel.fused_products


def launch_fusions(counts):
    """As Qwen3-8B calls them, alone and from merged projections."""
    kernels = backends.load("triton", "fusions")
    for tokens, offset in counts:
        merged = torch.empty(1, tokens, 3 * 4096 + offset, dtype=torch.bfloat16)
        x, angles = merged[..., offset : offset + 4096], merged.new_empty(1, tokens, 128)
        heads = merged[..., :4096].clone().view(1, tokens, 32, 128).transpose(1, 2)
        kernels.rms_norm(x, merged.new_empty(4096), 1e-6, "rounded")
        kernels.add_rms_norm(x, x, merged.new_empty(4096), 1e-6, "rounded")
        keys, weight = x[..., :1024].view(1, tokens, 8, 128).transpose(1, 2), angles[0, 0]
        kernels.rotary(heads, keys, angles, angles)
        kernels.norm_rotary(heads, keys, angles, angles, weight, weight, 1e-6, "rounded")
        kernels.gated(*merged.new_empty(tokens, 2 * 12288).chunk(2, -1), "silu")


@pytest.mark.parametrize("target", [pytest.param(t, marks=[oldest] * (t == "sm_90")) for t in TARGETS])
def test_each_fused_step_is_one_kernel_for_any_batch_with_wide_accesses(compiled, target):
    kernels = compiled(target, launch_fusions, [(1, 0), (5, 0), (16, 1)])
    assert len(kernels) == 15 and len({kernel.hash for kernel in kernels}) == 5
    for kernel in kernels[:5]:
        assert_fits(kernel, target)
        assert not kernel.narrow_loads, kernel.name
        if target != "gfx942":  # whose wider warps leave a thread 64 bits of half a head
            assert kernel.wide_loads and kernel.wide_stores, kernel.name
