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
    causal: bool = True,
) -> Tensor:
    """A `window` or `softcap` of 0 means none. `table` is `RaggedBatch.table`."""
    heads, page_size = key_pages.shape[1:3]
    _check_table(table.tolist(), len(query), len(key_pages), page_size)
    out = query.new_zeros((*query.shape[:2], value.shape[2]))
    for (first, new, cached), pages in zip(table[:, :3].tolist(), table[:, 3:].long(), strict=True):
        if not new:
            continue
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
        hidden = (distance < 0) & causal | (distance >= (window or cached + new))
        scores = scores.masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(heads, -1, 1, 1).expand(-1, -1, new, 1)], dim=-1)
        weights = scores.softmax(-1)[..., : cached + new]
        # A weight of zero would not hide a value that is NaN or infinite, so those are counted apart.
        values = value_pages[page, :, slot].float()
        total = torch.einsum("hgts,shd->thgd", weights, values.nan_to_num(0.0, 0.0, 0.0))
        spoiled = torch.einsum("ts,shd->thd", (~hidden).float(), (~values.isfinite()).float()) > 0
        out[tokens] = total.masked_fill(spoiled[:, :, None], torch.nan).flatten(1, 2)
    return out


def _check_table(table: list[list[int]], tokens: int, num_pages: int, page_size: int) -> None:
    end = 0
    for row, (first, new, cached, *pages) in enumerate(table):
        if not new:
            continue
        fits = (
            first >= end and new > 0 and first + new <= tokens and 0 <= cached <= len(pages) * page_size - new
        )
        if not fits or not all(0 <= page < num_pages for page in pages[: -(-(cached + new) // page_size)]):
            raise ValueError(f"row {row} of the batch names tokens or pages that the tensors lack")
        end = first + new
