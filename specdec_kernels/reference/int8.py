"""Products with int8 weights. Backends give the same codes and scales, and sums that differ by rounding."""

import hashlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec_kernels.int8_weights import GROUP, PANEL, Int8Weight, Layer, Norm
from specdec_kernels.reference.attention import attend


def _round(values: Tensor) -> tuple[Tensor, Tensor]:
    """Codes from -127 to 127, and a scale for the last dimension, whose floor keeps its inverse finite."""
    scales = values.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (values * scales.reciprocal()).round(), scales


@torch.no_grad()
def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """From contiguous `[N, K]` to the codes and scales of an `Int8Weight`."""
    codes, scales = _round(matrix.float())
    codes = F.pad(codes, (0, -matrix.shape[1] % GROUP, 0, -len(matrix) % PANEL)) + 128
    panels = codes.to(torch.uint8).unflatten(1, (-1, 4)).unflatten(0, (-1, PANEL))
    return panels.transpose(1, 2).contiguous(), scales[:, 0]


@torch.no_grad()
def linear(x: Tensor, weight: Int8Weight) -> Tensor:
    """Contiguous `[..., K]` to `[..., N]`."""
    codes, scales = _round(F.pad(x.float(), (0, -weight.depth % GROUP)).unflatten(-1, (-1, GROUP)))
    matrix = weight.codes.transpose(1, 2).flatten(2).flatten(0, 1)[: len(weight.scales)]
    total = F.linear((codes * scales).flatten(-2).double(), matrix.double() - 128) * weight.scales
    return (total if weight.bias is None else total + weight.bias).to(x.dtype)


def checksum(data: Tensor) -> int:
    """Of a contiguous vector of bytes. Backends need not agree on it."""
    return int.from_bytes(hashlib.blake2b(data.cpu().numpy().data, digest_size=8).digest(), "little")


@dataclass
class Stack:
    layers: list[Layer]
    norm: Norm
    head: Int8Weight

    @torch.no_grad()
    def run(
        self, embeddings: Tensor, rotations: Tensor, pages: list[Tensor], table: Tensor, picks: Tensor
    ) -> Tensor:
        """`pages` has each layer's keys, then its values."""
        if ((picks < 0) | (picks >= len(embeddings))).any():
            raise ValueError("a pick names a token that the batch lacks")
        hidden = embeddings.float()
        for layer, key_pages, value_pages in zip(self.layers, pages[::2], pages[1::2], strict=True):
            heads = _project(hidden, layer.attention_norm, layer.query_key_value).unflatten(
                1, (-1, layer.dim)
            )
            query, key, value = heads.split([layer.query_heads, layer.heads, layer.heads], 1)
            query = _rotate(_normalize(query, layer.query_norm), rotations)
            key = _rotate(_normalize(key, layer.key_norm), rotations)
            query, key, value = (part.to(embeddings.dtype) for part in (query, key, value))
            out = attend(
                query, key, value, key_pages, value_pages, table, 0, layer.scale, layer.window, 0, None
            )
            hidden = hidden + linear(out.flatten(1).float(), layer.output)
            gate, up = _project(hidden, layer.mlp_norm, layer.gate_up).chunk(2, 1)
            hidden = hidden + linear(F.silu(gate) * up, layer.down)
        return _project(hidden[picks], self.norm, [self.head])


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else F.rms_norm(x, x.shape[-1:], norm.weight, norm.epsilon)


def _project(x: Tensor, norm: Norm, weights: list[Int8Weight]) -> Tensor:
    return torch.cat([linear(_normalize(x, norm), weight) for weight in weights], 1)


def _rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    (cosine, sine), pairs = rotations.split(1, 1), rotations.shape[2]
    a, b, rest = heads.tensor_split([pairs, 2 * pairs], 2)
    return torch.cat([a * cosine - b * sine, b * cosine + a * sine, rest], 2)
