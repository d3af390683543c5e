"""The attention and linear kernels, compiled for GPUs through their launchers."""

import re

import pytest
import torch

from specdec_kernels import RaggedBatch, backends
from tests.kernels.triton_host.compiler import TARGETS

# sm_89 takes the tiles of sm_80, and has the least shared memory of the GPUs that do.
SHARED_BYTES = {"sm_80": 99 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}
MATRIX_INSTRUCTION = {"sm_80": "HMMA", "sm_90": "HGMMA", "gfx942": "v_mfma"}
each_target = pytest.mark.parametrize("target", TARGETS)


def forget_the_target():
    """Every target here has the same device, the CPU."""
    backends.load("triton", "products").architecture.cache_clear()


def launch_attention(dtype, heads, tokens=40, rows=8, pages=4, window=0, extras=False, offset=0):
    forget_the_target()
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
    forget_the_target()
    weight = torch.empty(columns, terms, dtype=dtype)
    weight, bias = (weight.view(terms, columns).T, weight[:, 0].clone()) if transposed else (weight, None)
    for rows in counts:
        x = torch.empty(rows * terms + offset, dtype=dtype)[offset:].view(rows, terms)
        backends.load("triton", "linear").linear(x, weight, bias)


def assert_fits(kernel, target):
    assert not kernel.spills
    assert kernel.shared_bytes <= SHARED_BYTES[target]


def matrix_instructions(kernel):
    return set(re.findall(r"\b(?:HG?MMA|v_mfma)\S*", kernel.assembly))


@each_target
def test_attention_of_a_common_model_uses_wide_accesses_and_matrix_units(compiled, target):
    kernel, finish = compiled(target, launch_attention, torch.bfloat16, (32, 8, 128, 128), pages=8)
    assert_fits(kernel, target)
    assert_fits(finish, target)
    assert kernel.wide_loads and kernel.wide_stores
    assert not re.search(r"LDG\S*\.U16|_load_(?:ushort|short)", kernel.assembly)
    assert MATRIX_INSTRUCTION[target] in kernel.assembly


@each_target
@pytest.mark.parametrize(
    ("dtype", "heads"),
    [(torch.float16, (8, 4, 256, 256)), (torch.float32, (9, 3, 192, 128))],
    ids=["fp16", "fp32"],
)
def test_attention_with_large_heads_a_soft_cap_and_sinks_fits(compiled, target, dtype, heads):
    kernel, finish = compiled(target, launch_attention, dtype, heads, extras=True)
    assert_fits(finish, target)
    assert_fits(kernel, target)
    assert kernel.wide_loads
    assert not re.search("TF32|xf32", kernel.assembly)


def test_attention_sums_in_one_kernel_for_any_batch(compiled):
    batches = [{}, {"tokens": 1, "rows": 1, "pages": 1, "window": 1}, {"tokens": 32, "rows": 16, "pages": 13}]
    batches += [{"tokens": 2049, "window": 4096}, {"offset": 1}, {"tokens": 2049, "pages": 99}]
    launch = "sm_90", launch_attention, torch.bfloat16, (32, 8, 128, 128)
    assert len({compiled(*launch, **batch)[0].hash for batch in batches}) == 1


def test_one_long_prefill_does_not_inflate_the_grid_of_every_row(compiled):
    kernel, _ = compiled("sm_90", launch_attention, torch.bfloat16, (32, 8, 128, 128), tokens=2048, rows=200)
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
        assert kernel.wide_loads and not re.search(r"LDG\S*\.U16|_load_(?:ushort|short)", kernel.assembly)
    (instruction,) = set().union(*map(matrix_instructions, kernels))
    assert instruction.startswith(MATRIX_INSTRUCTION[target])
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
    assert not re.search("TF32|xf32", kernel.assembly)


def launch_sampling(dtype, shapes):
    for shape in shapes:
        flags = torch.empty(shape[0], 1, dtype=torch.bool).expand(shape)
        tensors = torch.empty(*shape, 151_936, dtype=dtype), torch.empty(shape, dtype=torch.int64), flags
        backends.load("triton", "sampling").gumbel_argmax(*tensors)


@each_target
def test_sampling_is_two_kernels_for_any_batch_and_reads_widely(compiled, target):
    kernels = compiled(target, launch_sampling, torch.bfloat16, [(1, 1), (3, 5), (16, 16)])
    assert len({kernel.hash for kernel in kernels}) == 2
    assert kernels[0].wide_loads and not any(kernel.spills for kernel in kernels)


def launch_truncation(counts):
    for rows in counts:
        kernels, scores = backends.load("triton", "sampling"), torch.empty(rows, 151_936)
        kernels.keep_top_k(scores, torch.empty(rows, dtype=torch.int64))
        kernels.drop_tail(scores, torch.empty(rows))


@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
def test_top_k_and_top_p_are_two_kernels_each_and_fuse_no_product_into_a_sum(compiled, target):
    kernels = compiled(target, launch_truncation, [1, 16])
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
        kernels.rotary(heads, heads[:, :8], angles, angles)
        kernels.gated(*merged.new_empty(tokens, 2 * 12288).chunk(2, -1), "silu")


@each_target
def test_norm_rotary_and_gate_are_one_kernel_each_with_wide_accesses(compiled, target):
    kernels = compiled(target, launch_fusions, [(1, 0), (5, 0), (16, 1)])
    assert len(kernels) == 9 and len({kernel.hash for kernel in kernels}) == 3
    for kernel in kernels[:3]:
        assert_fits(kernel, target)
        assert not re.search(r"LDG\S*\.U16|_load_(?:ushort|short)", kernel.assembly)
