"""The fused steps against separate ops, for any backend. Each of CHECKS is `check(backend, device)`."""

import pytest
import torch
from torch.nn import functional

from specdec_kernels.ops.fusions import (
    WEIGHTINGS,
    add_rms_norm,
    gated,
    norm_rotary,
    qkv_linear,
    rms_norm,
    rotary,
)
from tests.kernels.linear_suite import oracle
from tests.kernels.numerics import DTYPES, assert_same_bits, assert_within, normal


def assert_rounded_alike(actual, expected):
    """An ulp of fp32 seldom changes a 16-bit result, where a rounding elsewhere would change a fifth."""
    actual, expected, info = actual.cpu(), expected.cpu(), torch.finfo(expected.dtype)
    torch.testing.assert_close(actual, expected, rtol=4 * info.eps, atol=1e-6, equal_nan=True)
    assert expected.dtype == torch.float32 or (actual != expected).float().mean() < 0.02


def draws(dtype, device, *shapes):
    draw = normal(len(shapes))
    return [draw(dtype, *shape).to(device) for shape in shapes]


def check_norms(backend, device, large=False):
    for dtype in DTYPES:
        for size in (7, 128, 1100, 16384)[: 3 + large]:
            merged, weight = draws(dtype, device, (3, 3 * size), (size,))
            # Squares of the largest overflow fp16, and the smallest are below epsilon.
            merged *= torch.tensor([[1e-2], [1], [1e3]], device=device)
            x = merged[:, size:].view(1, 3, 2, size)
            unit = x.float() * (x.double().square().mean(-1, keepdim=True) + 1e-3).rsqrt().float()
            expected = weight * unit.to(dtype), unit * weight, unit * (1 + weight.float())
            for weighting, right in zip(WEIGHTINGS, expected, strict=True):
                if large or size == 128 or weighting == "rounded":
                    assert_rounded_alike(rms_norm(x, weight, 1e-3, weighting, backend), right.to(dtype))


def check_a_norm_does_not_depend_on_its_place(backend, device, large=False):
    x, weight = draws(torch.float32, device, (2, 3, 200), (200,))
    whole, shifted = rms_norm(x, weight, 0.0, "rounded", backend), functional.pad(x, (1, 0))[..., 1:]
    for view in (lambda t: t[1, 2], lambda t: t[:, 1], lambda t: t.transpose(0, 1), lambda t: t[:0]):
        for source in (x, shifted):
            assert_same_bits(rms_norm(view(source), weight, 0.0, "rounded", backend), view(whole))


def check_a_sum_is_rounded_before_its_norm(backend, device, large=False):
    sizes = 7, 4096 if large else 128, 1100
    for dtype, size, weighting in zip(DTYPES, sizes, WEIGHTINGS[::-1], strict=True):
        merged, weight = draws(dtype, device, (2, 2, 2 * size + 1), (size,))
        x, residual = merged[..., :size], merged[..., -size:].transpose(0, 1)
        before = merged.clone()
        total, normed = add_rms_norm(x, residual, weight, 1e-3, weighting, backend)
        assert_same_bits(total, residual + x)
        assert_rounded_alike(normed, rms_norm(residual + x, weight, 1e-3, weighting, "reference"))
        _, alone = add_rms_norm(x[1, 0], residual[1, 0], weight, 1e-3, weighting, backend)
        assert_same_bits(alone, normed[1, 0])
        assert_same_bits(merged, before)
    assert add_rms_norm(x[:0], x[:0], weight, 0.0, "wide", backend)[1].shape == (0, 2, size)


def check_heads_are_normed_and_rounded_before_they_turn(backend, device, large=False):
    shapes = [(3, 1, 6, 6), (2, 1, 24, 10), (32, 8, 128, 128) if large else (9, 2, 32, 32)]
    for dtype, weighting, shape in zip(DTYPES, WEIGHTINGS[::-1], shapes, strict=True):
        query_heads, heads, dim, rotated = shape
        sizes = (2, 2, query_heads + heads, dim), (2, 2, 2, rotated), (2, dim)
        merged, angles, weights = draws(dtype, device, *sizes)
        # One token is below epsilon, and the other's squares overflow fp16.
        merged *= torch.tensor([1e-2, 1e3], device=device)[:, None, None]
        inputs = merged.transpose(1, 2).split([query_heads, heads], 1)
        norm = *weights, 1e-3, weighting, backend
        # A turn by no angle leaves the norms, which have the separate op's bits but for the order of a sum.
        normed = norm_rotary(*inputs, torch.ones_like(angles[0]), torch.zeros_like(angles[0]), *norm)
        for actual, x, weight in zip(normed, inputs, weights, strict=True):
            assert_rounded_alike(actual, rms_norm(x, weight, 1e-3, weighting, "reference"))
        whole = norm_rotary(*inputs, *angles, *norm)
        alone = norm_rotary(*(x[1:, :, 1:].contiguous() for x in inputs), *angles[:, 1:, 1:], *norm)
        for actual, lone, expected in zip(whole, alone, rotary(*normed, *angles, "reference"), strict=True):
            assert_same_bits(actual, expected)
            assert_same_bits(lone, expected[1:, :, 1:])


def check_three_products(backend, device, large=False):
    cases = [(2, 7, (1, 3, 2)), (1, 32, (16, 8, 8)), (33, 80, (130, 20, 70))]
    cases += [(rows, 4096, (4096, 1024, 1024)) for rows in (3, 64)] * (large and device != "cpu")
    for dtype, (rows, terms, sizes) in zip((*DTYPES, *DTYPES[1:]), cases, strict=False):
        x, *weights = draws(dtype, device, (rows, 2, terms), *((size, terms) for size in sizes))
        x, biases = x.transpose(0, 1), [weight[:, 0].clone() if rows > 1 else None for weight in weights]
        weights[1] = functional.pad(weights[1].flatten(), (1, 0))[1:].view(-1, terms)  # off its boundary
        for out, weight, bias in zip(qkv_linear(x, weights, biases, backend), weights, biases, strict=True):
            assert_within(out, *oracle(x, weight, bias))
    assert qkv_linear(x[:0], weights, biases, backend)[1].shape == (0, rows, sizes[1])


def check_rotary_has_the_bits_of_separate_ops(backend, device, large=False):
    def rotate(x, cos, sin):
        x, rest = x[..., : cos.shape[2]], x[..., cos.shape[2] :]
        low, high = x.chunk(2, -1)
        return torch.cat([x * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None], rest], -1)

    shapes = [(2, 2, 9, 3, 16, 16), (1, 3, 2, 1, 24, 10), (1, 1, 8, 8, 6, 6), (1, 2, 32, 8, 128, 128)]
    for dtype, shape in zip((*DTYPES[::-1], torch.bfloat16), shapes[: 3 + large], strict=False):
        angle_rows, rows, query_heads, heads, dim, rotated = shape
        merged, angles = draws(
            dtype, device, (rows, 3, query_heads + heads, dim), (angle_rows, 3, 2 * rotated)
        )
        (query, key), (cos, sin) = merged.transpose(1, 2).split([query_heads, heads], 1), angles.chunk(2, -1)
        for inputs in [
            (query, key, cos, sin),
            (query.contiguous(), key.mT.contiguous().mT, cos.clone(), sin),
        ]:
            for actual, x in zip(rotary(*inputs, backend), (query, key), strict=True):
                assert_same_bits(actual, rotate(x, cos, sin))
    assert rotary(query[:, :, :0], key[:, :, :0], cos[:, :0], sin[:, :0], backend)[1].shape[2] == 0


def check_gates(backend, device, large=False):
    functions = {"silu": functional.silu, "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh")}
    for dtype in DTYPES:
        (merged,) = draws(dtype, device, (1, 2, 2 * 1100))
        gate, up = merged.chunk(2, -1)
        gate[0, 0, :6] = torch.tensor([0, -200, 200, 6e4, -6e4, torch.nan])
        for name, function in functions.items():
            assert_rounded_alike(gated(gate, up, name, backend), function(gate) * up)
    assert gated(gate[:, :0], up[:, :0], "silu", backend).shape == (1, 0, 1100)


def check_refusals(backend, device, large=False):
    x, heads, angles = draws(torch.float32, device, (2, 8), (2, 1, 3, 8), (2, 3, 8))
    for error, op, arguments in [
        (TypeError, rms_norm, (x, x[0].half(), 0.0, "wide")),
        (TypeError, gated, (x.double(), x.double(), "silu")),
        (TypeError, rotary, (heads, heads, angles, angles.half())),
        (ValueError, rms_norm, (x, x[0, :4], 0.0, "wide")),
        (ValueError, rms_norm, (x, x[0], 0.0, "other")),
        (TypeError, add_rms_norm, (x, x.half(), x[0], 0.0, "wide")),
        (ValueError, add_rms_norm, (x, x[:1], x[0], 0.0, "wide")),
        (ValueError, add_rms_norm, (x, x, x[0, :4], 0.0, "wide")),
        (TypeError, norm_rotary, (heads, heads, angles, angles, x[0].half(), x[0], 0.0, "wide")),
        (ValueError, norm_rotary, (heads, heads, angles, angles, x[0], x[0, :4], 0.0, "wide")),
        (ValueError, norm_rotary, (heads, heads[:1], angles, angles, x[0], x[0], 0.0, "wide")),
        (TypeError, qkv_linear, (x, [x, x, x.half()], [None] * 3)),
        (ValueError, qkv_linear, (x, [x, x], [None] * 2)),
        (ValueError, qkv_linear, (x[:, :4], [x, x, x], [None] * 3)),
        (ValueError, qkv_linear, (x, [x, x, x[:1, :4]], [None] * 3)),
        (ValueError, qkv_linear, (x, [x, x, angles[:, 0]], [None] * 3)),
        (ValueError, qkv_linear, (x, [x, x, x], [x[0]] * 3)),
        (ValueError, qkv_linear, (x, [x, x, x], [None, None, x[0, :2]])),
        (ValueError, gated, (x, x[:1], "silu")),
        (ValueError, gated, (x, x, "relu")),
        (ValueError, rotary, (heads, heads[:1], angles, angles)),
        (ValueError, rotary, (heads, heads[:, :, :2], angles, angles)),
        (ValueError, rotary, (heads, heads, angles[:, :2], angles[:, :2])),
        (ValueError, rotary, (heads, heads, angles, angles[..., :4])),
        (ValueError, rotary, (heads, heads, angles[..., :3], angles[..., :3])),
        (ValueError, rotary, (heads[..., :4], heads[..., :4], angles, angles)),
    ]:
        with pytest.raises(error, match="must"):
            op(*arguments, backend)


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]
