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


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float, weighting: str, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """`residual + x` for two `[..., D]` tensors, and the `rms_norm` of that sum once it is rounded."""
    result: tuple[Tensor, Tensor] = _add_rms_norm_op(x, residual, weight, epsilon, weighting, backend)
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


def norm_rotary(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    epsilon: float,
    weighting: str,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`rotary` of the `rms_norm` of each head, with a `[D]` weight for the queries and one for the keys."""
    rotated_query, rotated_key = _norm_rotary_op(
        query, key, cos, sin, query_weight, key_weight, epsilon, weighting, backend
    )
    return rotated_query.transpose(1, 2), rotated_key.transpose(1, 2)


def gated(gate: Tensor, up: Tensor, activation: str, backend: str = "auto") -> Tensor:
    """`activation(gate) * up`, for two `[..., N]` tensors."""
    result: Tensor = _gated_op(gate, up, activation, backend)
    return result


def qkv_linear(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], backend: str = "auto"
) -> list[Tensor]:
    """`F.linear` of one `[..., K]` input with each of three contiguous `[N, K]` weights, read in place.

    All three have a bias, or none has.
    """
    result: list[Tensor] = _qkv_linear_op(x, weights, biases, backend)
    return result


def _check_alike(names: str, first: Tensor, *others: Tensor) -> None:
    for other in others:
        if first.dtype not in DTYPES or other.dtype != first.dtype:
            raise TypeError(f"{names} must all be fp32, fp16 or bf16, not {first.dtype} and {other.dtype}")
        if other.device != first.device:
            raise ValueError(f"{names} must be on one device, not {first.device} and {other.device}")


def _dense_vectors(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _check_norm(x: Tensor, weight: Tensor, weighting: str) -> None:
    _check_alike("a norm's input and weight", x, weight)
    if weight.dim() != 1 or x.shape[-1:] != weight.shape:
        shapes = f"{list(x.shape)} and {list(weight.shape)}"
        raise ValueError(f"a norm's input must be [..., D] and its weight [D], not {shapes}")
    if weighting not in WEIGHTINGS:
        raise ValueError(f"weighting must be one of {WEIGHTINGS}, not {weighting!r}")


def _as_vectors(x: Tensor) -> Tensor:
    """`[A, B, D]`. With two strided dimensions, the heads of a merged projection are not copied."""
    return _dense_vectors(x.reshape(-1, x.shape[-2] if x.dim() > 1 else 1, x.shape[-1]))


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float, weighting: str, backend: str) -> Tensor:
    _check_norm(x, weight, weighting)
    kernels = select(backend, "fusions", x.device)
    if not x.numel():
        return x.new_empty(x.shape)
    result: Tensor = kernels.rms_norm(_as_vectors(x), weight.contiguous(), epsilon, weighting)
    return result.view(x.shape)


def _add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float, weighting: str, backend: str
) -> tuple[Tensor, Tensor]:
    _check_alike("x and residual", x, residual)
    _check_norm(x, weight, weighting)
    if residual.shape != x.shape:
        raise ValueError(f"residual must be {list(x.shape)}, as x is, not {list(residual.shape)}")
    kernels = select(backend, "fusions", x.device)
    if not x.numel():
        return x.new_empty(x.shape), x.new_empty(x.shape)
    vectors = _as_vectors(x), _as_vectors(residual)
    total, normed = kernels.add_rms_norm(*vectors, weight.contiguous(), epsilon, weighting)
    return total.view(x.shape), normed.view(x.shape)


def _rotary_inputs(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """Checks the tensors, and lays them out as kernels take them."""
    _check_alike("query, key, cos and sin", query, key, cos, sin)
    if not rotary_fits(query, key, cos, sin):
        shapes = [list(tensor.shape) for tensor in (query, key, cos, sin)]
        raise ValueError(f"query and key must be [B, H, T, D], and cos and sin [B, T, R], not {shapes}")
    cos, sin = (angles.expand(len(query), -1, -1) for angles in (cos, sin))
    return [_dense_vectors(tensor) for tensor in (query, key, cos, sin)]


def _rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    inputs = _rotary_inputs(query, key, cos, sin)
    result: tuple[Tensor, Tensor] = select(backend, "fusions", query.device).rotary(*inputs)
    return result


def _norm_rotary(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    epsilon: float,
    weighting: str,
    backend: str,
) -> tuple[Tensor, Tensor]:
    inputs = _rotary_inputs(query, key, cos, sin)
    _check_norm(query, query_weight, weighting)
    _check_norm(key, key_weight, weighting)
    result: tuple[Tensor, Tensor] = select(backend, "fusions", query.device).norm_rotary(
        *inputs, query_weight.contiguous(), key_weight.contiguous(), epsilon, weighting
    )
    return result


def _empty_rotated(query: Tensor, key: Tensor, *_: object) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.transpose(1, 2).shape) for x in (query, key))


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


def _qkv_linear(x: Tensor, weights: list[Tensor], biases: list[Tensor | None], backend: str) -> list[Tensor]:
    parameters = [tensor for tensor in (*weights, *biases) if tensor is not None]
    _check_alike("x, weights and biases", x, *parameters)
    if any(tensor.data_ptr() % tensor.itemsize for tensor in parameters):
        raise ValueError("weights and biases must be aligned to their element size")
    if not qkv_fits(weights, biases) or x.shape[-1:] != weights[0].shape[1:]:
        shapes = [None if tensor is None else list(tensor.shape) for tensor in (x, *weights, *biases)]
        raise ValueError(
            f"x must be [..., K], with three contiguous [N, K] and three [N] or none, not {shapes}"
        )
    kernels = select(backend, "fusions", x.device)
    if not x.numel():
        return _empty_products(x, weights)
    outputs = kernels.qkv_linear(x.reshape(-1, x.shape[-1]).contiguous(), weights, biases)
    return [output.view(*x.shape[:-1], -1) for output in outputs]


def qkv_fits(weights: list[Tensor], biases: list[Tensor | None]) -> bool:
    """Whether `qkv_linear` takes weights and biases of these shapes and strides."""
    if not len(weights) == len(biases) == 3 or len({bias is None for bias in biases}) > 1:
        return False
    return all(
        (weight.dim(), weight.shape[1:]) == (2, weights[0].shape[1:])
        and weight.numel()
        and weight.is_contiguous()
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        for weight, bias in zip(weights, biases, strict=True)
    )


def _empty_products(x: Tensor, weights: list[Tensor], *_: object) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], len(weight))) for weight in weights]


_rms_norm_op = define(
    "rms_norm(Tensor x, Tensor weight, float epsilon, str weighting, str backend) -> Tensor",
    _rms_norm,
    lambda x, *_: x.new_empty(x.shape),
)
_add_rms_norm_op = define(
    "add_rms_norm(Tensor x, Tensor residual, Tensor weight, float epsilon, str weighting, str backend)"
    " -> (Tensor, Tensor)",
    _add_rms_norm,
    lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)),
)
_rotary_op = define(
    "rotary(Tensor query, Tensor key, Tensor cos, Tensor sin, str backend) -> (Tensor, Tensor)",
    _rotary,
    _empty_rotated,
)
_norm_rotary_op = define(
    "norm_rotary(Tensor query, Tensor key, Tensor cos, Tensor sin, Tensor query_weight, Tensor key_weight,"
    " float epsilon, str weighting, str backend) -> (Tensor, Tensor)",
    _norm_rotary,
    _empty_rotated,
)
_gated_op = define(
    "gated(Tensor gate, Tensor up, str activation, str backend) -> Tensor",
    _gated,
    lambda gate, *_: gate.new_empty(gate.shape),
)
_qkv_linear_op = define(
    "qkv_linear(Tensor x, Tensor[] weights, Tensor?[] biases, str backend) -> Tensor[]",
    _qkv_linear,
    _empty_products,
)
