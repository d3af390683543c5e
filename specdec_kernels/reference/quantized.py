"""Quantised weights. Backends give the same codes, scales and values, and sums that differ by rounding."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec_kernels.quantized_weights import GROUP, PANEL, Layer, Norm, QuantizedWeight
from specdec_kernels.reference.attention import attend

_LEAST_RANGE = 1e-30  # which keeps the inverse of a scale finite
_OUTLIER_RATIO = 8  # of a group's squared scale to its row's mean, above which it is rounded twice


def pack(codes: Tensor, weight: QuantizedWeight, start: int) -> None:
    """Writes contiguous uint8 `[n, K]` to the rows from `start` on, which begins a panel."""
    bits, spare = weight.format.bits, 8 - weight.format.bits
    codes = F.pad(codes, (0, -weight.depth % GROUP, 0, -len(codes) % PANEL))
    steps = codes.view(-1, PANEL, codes.shape[1] // GROUP, GROUP // 4, 4).permute(0, 2, 3, 1, 4)
    words = steps[:, :, :bits] | _recut(steps[:, :, bits:], bits, spare) << bits
    weight.codes[start // PANEL : start // PANEL + len(words)] = words


def _recut(fields: Tensor, width: int, new_width: int) -> Tensor:
    """Lays dimension 2's `new_width` fields of `width` bits end to end, and cuts them the other way."""
    places = torch.arange(8, dtype=torch.int32, device=fields.device)[:, None, None]
    string = (fields << places[:new_width] * width).sum(2, keepdim=True, dtype=torch.int32)
    return (string >> places[:width] * new_width & (1 << new_width) - 1).to(torch.uint8)


def fit(values: Tensor, bits: int) -> Tensor:
    """The fp32 scales that give the largest of each of contiguous `[n, groups, size]` the lowest code."""
    below, above = _largest(-values.float()), _largest(values.float())
    return below.where(below >= above, -above) / (1 << bits - 1)


def _largest(values: Tensor) -> Tensor:
    """Of the last dimension, or NaN if a value is not finite."""
    return values.amax(-1).clamp(min=_LEAST_RANGE).where(values.isfinite().all(-1), torch.nan)


def encode(values: Tensor, bits: int, scales: Tensor) -> Tensor:
    """The nearest uint8 codes of contiguous `[n, groups, size]`, on contiguous fp32 `[n, groups]` scales."""
    codes = values.float() * scales.reciprocal()[..., None] + (1 << bits - 1)
    return codes.nan_to_num(0).clamp(0, (1 << bits) - 1).round().to(torch.uint8)


def dequantize(weight: QuantizedWeight, rows: Tensor) -> Tensor:
    """The fp32 `[n, K]` values of contiguous int64 `[n]` rows."""
    if ((rows < 0) | (rows >= weight.columns)).any():
        raise ValueError("an index names a row that the weight lacks")
    values = _values(weight, rows)
    return values if weight.order is None else values[:, weight.order.argsort()]


def _values(weight: QuantizedWeight, rows: Tensor) -> Tensor:
    """In the order of the codes."""
    format, depth, bits = weight.format, weight.depth, weight.format.bits
    panels, places, inputs = rows // PANEL, rows % PANEL, torch.arange(depth, device=rows.device)
    words = weight.codes[panels, :, :, places, None]
    steps = torch.cat([words & (1 << bits) - 1, _recut(words.int() >> bits, 8 - bits, bits)], 2)
    codes = steps.flatten(1)[:, :depth].float()
    factors = weight.column_scales[rows, None, None]
    for tensor, size in ((weight.scales, format.span(depth)), (weight.multipliers, format.group)):
        if tensor is not None:
            factors = factors * tensor[panels, :, :, places][:, inputs // size]
    if format.offsets:
        return codes * factors[..., 0] + factors[..., 1]
    return (codes - (1 << bits - 1)) * factors[..., 0]


@torch.no_grad()
def linear(x: Tensor, weight: QuantizedWeight) -> Tensor:
    """Contiguous `[..., K]` to `[..., N]`."""
    inputs = x.float() if weight.order is None else x.float()[..., weight.order]
    groups = F.pad(inputs, (0, -weight.depth % GROUP)).unflatten(-1, (-1, GROUP))
    coarse, scales = _round_inputs(groups)
    squares = scales.double().square()
    outliers = squares > _OUTLIER_RATIO * squares.mean(-2, keepdim=True)
    rounded = (coarse + outliers * _round_inputs(groups - coarse.float())[0]).flatten(-2)[..., : weight.depth]
    total = F.linear(rounded, _values(weight, torch.arange(weight.columns, device=x.device)).double())
    return (total if weight.bias is None else total + weight.bias).to(x.dtype)


def _round_inputs(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The fp64 values of the last dimension on 255 levels, and the step between those."""
    scales = _largest(groups.abs())[..., None] / 127
    return (groups * scales.reciprocal()).round().double() * scales, scales


def checksum(data: Tensor) -> int:
    """Of a contiguous vector of bytes. Backends need not agree on it."""
    return int.from_bytes(hashlib.blake2b(data.cpu().numpy().data, digest_size=8).digest(), "little")


@dataclass
class Stack:
    layers: list[Layer]
    norm: Norm
    head: QuantizedWeight

    @torch.no_grad()
    def run(
        self,
        embeddings: Tensor,
        rotations: Tensor,
        pages: list[Tensor],
        table: Tensor,
        logits_indices: Tensor,
        hidden_states: Sequence[int],
    ) -> tuple[Tensor, ...]:
        """The logits, and then the hidden states. `pages` has each layer's keys, then its values."""
        if ((logits_indices < 0) | (logits_indices >= len(embeddings))).any():
            raise ValueError("logits_indices names a token that the batch lacks")
        hidden, states = embeddings.float(), []
        for layer, key_pages, value_pages in zip(self.layers, pages[::2], pages[1::2], strict=True):
            states.append(hidden)
            heads = _project(hidden, layer.attention_norm, layer.query_key_value).unflatten(
                1, (-1, layer.dim)
            )
            query, key, value = heads.split([layer.query_heads, layer.heads, layer.heads], 1)
            query = _rotate(_normalize(query, layer.query_norm), rotations)
            key = _rotate(_normalize(key, layer.key_norm), rotations)
            query, key, value = (part.to(key_pages.dtype) for part in (query, key, value))
            out = attend(
                query, key, value, key_pages, value_pages, table, 0, layer.scale, layer.window, 0, None
            )
            hidden = hidden + linear(out.flatten(1).float(), layer.output)
            gate, up = _project(hidden, layer.mlp_norm, layer.gate_up).chunk(2, 1)
            hidden = hidden + linear(F.silu(gate) * up, layer.down)
        states.append(_normalize(hidden, self.norm))
        wanted = (states[number].to(embeddings.dtype, copy=True) for number in hidden_states)
        return linear(states[-1][logits_indices], self.head), *wanted


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else F.rms_norm(x, x.shape[-1:], norm.weight, norm.epsilon)


def _project(x: Tensor, norm: Norm, weights: list[QuantizedWeight]) -> Tensor:
    return torch.cat([linear(_normalize(x, norm), weight) for weight in weights], 1)


def _rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    (cosine, sine), pairs = rotations.split(1, 1), rotations.shape[2]
    a, b, rest = heads.tensor_split([pairs, 2 * pairs], 2)
    return torch.cat([a * cosine - b * sine, b * cosine + a * sine, rest], 2)
