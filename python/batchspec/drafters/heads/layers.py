"""The Llama-style layers of DFlash and EAGLE-3, on packed tokens. Parts have their checkpoints' names."""

from collections.abc import Iterable, Sequence
from typing import Protocol, cast

import torch
from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP, Qwen3RMSNorm, Qwen3RotaryEmbedding, rotate_half

from batchspec.model.facts import Attention, Heads

Rotation = tuple[Tensor, Tensor]  # cosines and sines, [T, 1, rotated channels]


class Memory(Protocol):
    """The keys and values of one forward's rows. Each layer calls it once, in order."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, causal: bool = True) -> Tensor:
        """From `[T, heads, dim]` each to the same shape as `query`."""


def norm(config: Qwen3Config, width: int | None = None) -> Qwen3RMSNorm:
    return Qwen3RMSNorm(width or config.hidden_size, config.rms_norm_eps)


class Rotary(nn.Module):
    """Gives the rotation for each position."""

    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        with torch.device("cpu"):  # the rest of a head is built on the meta device
            stock = Qwen3RotaryEmbedding(Qwen3Config(**config.to_dict() | {"head_dim": config.rotary_dim}))
        self._scale = stock.attention_scaling
        # As integers, because casting the head to half precision must not round them.
        self._bits = nn.Buffer(stock.inv_freq.repeat(2).view(torch.int32), persistent=False)

    def forward(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        angles = positions[:, None, None] * self._bits.view(torch.float32)
        return (angles.cos() * self._scale).to(dtype), (angles.sin() * self._scale).to(dtype)


class SelfAttention(nn.Module):
    """Attention on inputs of `width` channels. `normed` adds Qwen3's norms of the queries and keys."""

    def __init__(
        self, config: Qwen3Config, width: int, normed: bool, window: int | None, causal: bool
    ) -> None:
        super().__init__()
        self._dim, self._window, self._causal = config.head_dim, window, causal
        self._kv_heads, bias = config.num_key_value_heads, config.attention_bias
        self.q_proj = nn.Linear(width, config.num_attention_heads * self._dim, bias)
        self.k_proj = nn.Linear(width, self._kv_heads * self._dim, bias)
        self.v_proj = nn.Linear(width, self._kv_heads * self._dim, bias)
        self.o_proj = nn.Linear(config.num_attention_heads * self._dim, config.hidden_size, bias)
        self.q_norm, self.k_norm = (norm(config, self._dim) if normed else nn.Identity() for _ in "qk")

    @property
    def cached(self) -> Attention:
        """What it caches."""
        heads = Heads(self._kv_heads, self._dim, self.k_proj.weight.dtype, self.k_proj.weight.device)
        return Attention(heads, heads, self._window)

    def keys_and_values(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        key, value = (project(x).unflatten(1, (-1, self._dim)) for project in (self.k_proj, self.v_proj))
        return _rotate(self.k_norm(key), rotation), value

    def forward(self, x: Tensor, rotation: Rotation, memory: Memory) -> Tensor:
        query = _rotate(self.q_norm(self.q_proj(x).unflatten(1, (-1, self._dim))), rotation)
        attended = memory.attend(query, *self.keys_and_values(x, rotation), self._causal)
        output: Tensor = self.o_proj(attended.flatten(1))
        return output


class Layer(nn.Module):
    def __init__(self, config: Qwen3Config, attention: SelfAttention) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = norm(config), attention
        self.post_attention_layernorm, self.mlp = norm(config), Qwen3MLP(config)

    def forward(self, x: Tensor, rotation: Rotation, memory: Memory) -> Tensor:
        return self.add_to(x, self.input_layernorm(x), rotation, memory)

    def add_to(self, residual: Tensor, normed: Tensor, rotation: Rotation, memory: Memory) -> Tensor:
        """Adds the attention to `normed` onto `residual`, and then the MLP's output."""
        x: Tensor = residual + self.self_attn(normed, rotation, memory)
        x = x + self.mlp(self.post_attention_layernorm(x))
        return x


def stack(layers: Iterable[Layer]) -> Sequence[Layer]:
    """A `ModuleList` whose items keep their type."""
    return cast(Sequence[Layer], nn.ModuleList(layers))


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    if (rotated := cos.shape[-1]) < x.shape[-1]:
        return torch.cat([_rotate(x[..., :rotated], rotation), x[..., rotated:]], dim=-1)
    return torch.addcmul(x * cos, rotate_half(x), sin)
