"""The small steps of a transformer layer, each as one launch that rounds wherever the separate ops would.

They serve the decoder's private copy of a model, and are not part of the public interface.
"""

from torch import Tensor

from specdec_kernels.backends import select
from specdec_kernels.ops.library import define
from specdec_kernels.ops.linear import DTYPES

# How a norm applies its weight: to the rounded result, in fp32, or in fp32 as `1 + weight`.
WEIGHTINGS = ("rounded", "wide", "offset")
ACTIVATIONS = ("silu", "gelu_tanh")


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, weighting: str, backend: str = "auto") -> Tensor:
    """`[..., D]` over its root mean square, times a `[D]` weight. A vector's bits depend on it alone."""
    result: Tensor = _rms_norm_op(x, weight, epsilon, weighting, backend)
    return result


def rotary(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Rotate element i of each head with element i + R / 2, and leave those from R on as they are.

    Args:
        query, key: `[B, Hq, T, D]` and `[B, H, T, D]`.
        cos, sin: `[B, T, R]` or `[1, T, R]`.

    Returns:
        Tensors of the same shapes, laid out token by token.
    """
    rotated_query, rotated_key = _rotary_op(query, key, cos, sin, backend)
    return rotated_query.transpose(1, 2), rotated_key.transpose(1, 2)


def gated(gate: Tensor, up: Tensor, activation: str, backend: str = "auto") -> Tensor:
    """`activation(gate) * up`, for two `[..., N]` tensors."""
    result: Tensor = _gated_op(gate, up, activation, backend)
    return result


def _check_alike(names: str, first: Tensor, *others: Tensor) -> None:
    for other in others:
        if first.dtype not in DTYPES or other.dtype != first.dtype:
            raise TypeError(f"{names} must all be fp32, fp16 or bf16, not {first.dtype} and {other.dtype}")
        if other.device != first.device:
            raise ValueError(f"{names} must be on one device, not {first.device} and {other.device}")


def _dense_vectors(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float, weighting: str, backend: str) -> Tensor:
    _check_alike("x and weight", x, weight)
    if weight.dim() != 1 or x.shape[-1:] != weight.shape:
        raise ValueError(f"x must be [..., D] and weight [D], not {list(x.shape)} and {list(weight.shape)}")
    if weighting not in WEIGHTINGS:
        raise ValueError(f"weighting must be one of {WEIGHTINGS}, not {weighting!r}")
    kernels = select(backend, "fusions", x.device)
    if not x.numel():
        return x.new_empty(x.shape)
    # Kernels take two strided dimensions, so that the heads of a merged projection are not copied.
    vectors = _dense_vectors(x.reshape(-1, x.shape[-2] if x.dim() > 1 else 1, len(weight)))
    result: Tensor = kernels.rms_norm(vectors, weight.contiguous(), epsilon, weighting)
    return result.view(x.shape)


def _rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    _check_alike("query, key, cos and sin", query, key, cos, sin)
    if not rotary_fits(query, key, cos, sin):
        shapes = [list(tensor.shape) for tensor in (query, key, cos, sin)]
        raise ValueError(f"query and key must be [B, H, T, D], and cos and sin [B, T, R], not {shapes}")
    cos, sin = (angles.expand(len(query), -1, -1) for angles in (cos, sin))
    kernels = select(backend, "fusions", query.device)
    result: tuple[Tensor, Tensor] = kernels.rotary(*map(_dense_vectors, (query, key, cos, sin)))
    return result


def rotary_fits(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Whether `rotary` takes tensors of these shapes."""
    if not (query.dim() == key.dim() == 4 and cos.dim() == 3 and cos.shape == sin.shape):
        return False
    (rows, _, tokens, dim), (angle_rows, angle_tokens, rotated) = query.shape, cos.shape
    matches = (len(key), *key.shape[2:]) == (rows, tokens, dim) and angle_tokens == tokens
    return matches and angle_rows in (1, rows) and 0 < rotated <= dim and rotated % 2 == 0


def _gated(gate: Tensor, up: Tensor, activation: str, backend: str) -> Tensor:
    _check_alike("gate and up", gate, up)
    if gate.shape != up.shape or not gate.dim():
        raise ValueError(f"gate and up must both be [..., N], not {list(gate.shape)} and {list(up.shape)}")
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, not {activation!r}")
    kernels = select(backend, "fusions", gate.device)
    if not gate.numel():
        return gate.new_empty(gate.shape)
    rows = (_dense_vectors(tensor.reshape(-1, gate.shape[-1])) for tensor in (gate, up))
    result: Tensor = kernels.gated(*rows, activation)
    return result.view(gate.shape)


_rms_norm_op = define(
    "rms_norm(Tensor x, Tensor weight, float epsilon, str weighting, str backend) -> Tensor",
    _rms_norm,
    lambda x, *_: x.new_empty(x.shape),
)
_rotary_op = define(
    "rotary(Tensor query, Tensor key, Tensor cos, Tensor sin, str backend) -> (Tensor, Tensor)",
    _rotary,
    lambda query, key, *_: tuple(x.new_empty(x.transpose(1, 2).shape) for x in (query, key)),
)
_gated_op = define(
    "gated(Tensor gate, Tensor up, str activation, str backend) -> Tensor",
    _gated,
    lambda gate, *_: gate.new_empty(gate.shape),
)
