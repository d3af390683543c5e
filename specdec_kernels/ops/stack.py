"""A forward through Llama-shaped layers and their head, on int8 weights and in one native call."""

import torch
from torch import Tensor

from specdec_kernels.backends import select
from specdec_kernels.int8_weights import Int8Weight, Layer, Norm
from specdec_kernels.ops.attention import RaggedBatch
from specdec_kernels.ops.int8 import check_tensor, check_weight
from specdec_kernels.ops.linear import DTYPES


class Stack:
    """It keeps nothing from one forward to the next, so threads may share it."""

    def __init__(self, layers: list[Layer], norm: Norm, head: Int8Weight, backend: str = "auto") -> None:
        if not layers:
            raise ValueError("a stack needs a layer")
        self._device, self._width = head.codes.device, head.depth
        self._check_norm(norm, self._width)
        check_weight(head, self._device)
        for layer in layers:
            self._check_layer(layer)
        self._page_shapes = [(one.heads, RaggedBatch.PAGE_SIZE, one.dim) for one in layers for _ in "kv"]
        self._most_pairs = min(layer.dim for layer in layers) // 2
        self._kernel = select(backend, "int8", self._device).Stack(layers, norm, head)

    def __call__(
        self, embeddings: Tensor, rotations: Tensor, pages: list[Tensor], batch: RaggedBatch, picks: Tensor
    ) -> Tensor:
        """Write the tokens' keys and values to their pages, and return the fp32 logits of the picked tokens.

        Args:
            embeddings: `[T, width]`, of the pages' dtype.
            rotations: fp32 `[T, 2, P]`, each token's cosines and sines. Element i of a head turns with i + P.
            pages: each layer's key pages and then its value pages, as `ragged_attention` takes them.
            picks: int64 indices of tokens.
        """
        tokens, dtype, device = len(embeddings), embeddings.dtype, self._device
        if dtype not in DTYPES:
            raise TypeError(f"the embeddings must be fp32, fp16 or bf16, not {dtype}")
        if len(pages) != len(self._page_shapes):
            raise ValueError(f"the layers need {len(self._page_shapes)} tensors of pages, not {len(pages)}")
        pairs, count, table = min(rotations.shape[-1], self._most_pairs), len(pages[0]), batch.table
        if batch.num_tokens > tokens or batch.num_pages > count:
            raise ValueError("the batch names tokens or pages that the tensors lack")
        check_tensor("the embeddings", embeddings, (tokens, self._width), dtype, device)
        check_tensor("the rotations", rotations, (tokens, 2, pairs), torch.float32, device)
        check_tensor("the picks", picks, (picks.numel(),), torch.int64, device)
        check_tensor("the batch's table", table, (len(table), max(3, table.shape[-1])), torch.int32, device)
        for tensor, shape in zip(pages, self._page_shapes, strict=True):
            check_tensor("pages", tensor, (count, *shape), dtype, device)
        logits: Tensor = self._kernel.run(embeddings, rotations, pages, table, picks)
        torch.autograd.graph.increment_version(pages)
        return logits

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

    def _check_weights(self, weights: list[Int8Weight], depth: int, columns: int) -> None:
        depths = {check_weight(weight, self._device).depth for weight in weights}
        if len(weights) > 3 or depths != {depth} or sum(len(weight.scales) for weight in weights) != columns:
            raise ValueError(f"a layer needs 1 to 3 weights that take {depth} inputs to {columns} outputs")
