"""A forward through Llama-shaped layers and their head, on quantised weights and in one native call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from specdec_kernels.backends import select
from specdec_kernels.ops.attention import RaggedBatch
from specdec_kernels.ops.linear import DTYPES
from specdec_kernels.ops.quantized import check_tensor, check_weight
from specdec_kernels.quantized_weights import Layer, Norm, QuantizedWeight


class Stack:
    """Runs layers of any mix of formats. It keeps nothing between forwards, so threads may share it."""

    def __init__(self, layers: list[Layer], norm: Norm, head: QuantizedWeight, backend: str = "auto") -> None:
        if not layers:
            raise ValueError("a stack needs a layer")
        self._device, self._width = head.codes.device, head.depth
        self._check_norm(norm, self._width)
        check_weight(head, self._device)
        for layer in layers:
            self._check_layer(layer)
        self._page_shapes = [(one.heads, RaggedBatch.PAGE_SIZE, one.dim) for one in layers for _ in "kv"]
        self._most_pairs = min(layer.dim for layer in layers) // 2
        self._kernel = select(backend, "quantized", self._device).Stack(layers, norm, head)

    def __call__(
        self,
        embeddings: Tensor,
        rotations: Tensor,
        pages: list[Tensor],
        batch: RaggedBatch,
        logits_indices: Tensor,
        hidden_states: Sequence[int] = (),
    ) -> tuple[Tensor, ...]:
        """Write the tokens' keys and values to their pages, and return fp32 logits, then the hidden states.

        Args:
            embeddings: `[T, width]`. Each hidden state has this shape and dtype.
            rotations: fp32 `[T, 2, P]`, each token's cosines and sines. Element i of a head turns with i + P.
            pages: each layer's key pages and then its value pages, as `ragged_attention` takes them.
            logits_indices: int64 indices of the tokens whose logits are wanted.
            hidden_states: numbered as transformers does: 0 enters the first layer, and the number of layers
                has been through the final norm.
        """
        tokens, device, layers = len(embeddings), self._device, len(self._page_shapes) // 2
        if len(pages) != 2 * layers:
            raise ValueError(f"the layers need {2 * layers} tensors of pages, not {len(pages)}")
        dtype, page_dtype = embeddings.dtype, pages[0].dtype
        if dtype not in DTYPES or page_dtype not in DTYPES:
            raise TypeError(f"embeddings and pages must be fp32, fp16 or bf16, not {dtype} and {page_dtype}")
        if not all(number in range(layers + 1) for number in hidden_states):
            raise ValueError(f"hidden states are numbered from 0 to {layers}, not {list(hidden_states)}")
        pairs, count, table = min(rotations.shape[-1], self._most_pairs), len(pages[0]), batch.table
        if batch.num_tokens > tokens or batch.num_pages > count:
            raise ValueError("the batch names tokens or pages that the tensors lack")
        check_tensor("the embeddings", embeddings, (tokens, self._width), dtype, device)
        check_tensor("the rotations", rotations, (tokens, 2, pairs), torch.float32, device)
        check_tensor("logits_indices", logits_indices, (logits_indices.numel(),), torch.int64, device)
        check_tensor("the batch's table", table, (len(table), max(3, table.shape[-1])), torch.int32, device)
        for tensor, shape in zip(pages, self._page_shapes, strict=True):
            check_tensor("pages", tensor, (count, *shape), page_dtype, device)
        outputs: tuple[Tensor, ...] = self._kernel.run(
            embeddings, rotations, pages, table, logits_indices, hidden_states
        )
        torch.autograd.graph.increment_version(pages)
        return outputs

    def _check_layer(self, layer: Layer) -> None:
        width, dim, inner = self._width, layer.dim, layer.down.depth
        if (
            min(layer.query_heads, layer.heads, dim) < 1
            or layer.query_heads % layer.heads
            or layer.window < 0
        ):
            raise ValueError("a layer needs equal groups of query heads, and a window that is not negative")
        self._check_norm(layer.attention_norm, width)
        self._check_norm(layer.mlp_norm, width)
        for norm in filter(None, (layer.query_norm, layer.key_norm)):
            self._check_norm(norm, dim)
        self._check_weights(layer.query_key_value, width, (layer.query_heads + 2 * layer.heads) * dim)
        self._check_weights([layer.output], layer.query_heads * dim, width)
        self._check_weights(layer.gate_up, width, 2 * inner)
        self._check_weights([layer.down], inner, width)

    def _check_norm(self, norm: Norm, size: int) -> None:
        check_tensor("a norm's weight", norm.weight, (size,), torch.float32, self._device)

    def _check_weights(self, weights: list[QuantizedWeight], depth: int, columns: int) -> None:
        depths = {check_weight(weight, self._device).depth for weight in weights}
        if len(weights) > 3 or depths != {depth} or sum(weight.columns for weight in weights) != columns:
            raise ValueError(f"a layer needs 1 to 3 weights that take {depth} inputs to {columns} outputs")
