"""Ragged attention. Backends write the same bits to the pages, and differ in the output by rounding alone."""

import torch
from torch import Tensor


@torch.no_grad()
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    table: Tensor,
    most_new_tokens: int,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """A `window` or `softcap` of 0 means none. `table` is `RaggedBatch.table`."""
    heads, page_size = key_pages.shape[1:3]
    out = query.new_zeros((*query.shape[:2], value.shape[2]))
    for (first, new, cached), pages in zip(table[:, :3].tolist(), table[:, 3:].long(), strict=True):
        tokens = slice(first, first + new)
        position = torch.arange(cached + new, device=query.device)
        page, slot = pages[position // page_size], position % page_size
        key_pages[page[cached:], :, slot[cached:]] = key[tokens]
        value_pages[page[cached:], :, slot[cached:]] = value[tokens]

        grouped = query[tokens].float().unflatten(1, (heads, -1))
        scores = torch.einsum("thgd,shd->hgts", grouped, key_pages[page, :, slot].float()) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        distance = position[cached:, None] - position
        scores = scores.masked_fill((distance < 0) | (distance >= (window or cached + new)), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(heads, -1, 1, 1).expand(-1, -1, new, 1)], dim=-1)
        weights = scores.softmax(-1)[..., : cached + new]
        out[tokens] = torch.einsum("hgts,shd->thgd", weights, value_pages[page, :, slot].float()).flatten(
            1, 2
        )
    return out
