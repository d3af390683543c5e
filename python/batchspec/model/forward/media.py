"""Puts the rows' media into a forward's inputs."""

from collections.abc import Callable

import torch

from batchspec.cache.batch import Batch, Inputs, Residuals, Span
from batchspec.cache.row import Media
from batchspec.model.forward.protocol import Forward


def has_media(batch: Batch) -> bool:
    """Whether any of the batch's tokens come before the end of their row's media."""
    if not [row for row in batch.rows if row.media]:
        return False
    return any(span.row.media and _is_early(span, span.row.media) for span in batch.spans)


def media_of(batch: Batch) -> Callable[[Inputs, Forward], Inputs] | None:
    """What turns the batch's inputs into those with its media; None if it has only text at plain positions.

    Embeddings that the batch needs are made now.
    """
    early = [
        (span, span.row.media) for span in batch.spans if span.row.media and _is_early(span, span.row.media)
    ]
    parts = [(at, media.embeddings()[:, own]) for span, media in early for at, own in _overlaps(span, media)]
    placed = [(span, media.positions) for span, media in early if media.positions is not None]
    bidirectional = any(
        run.bidirectional and span.position in run.places for span, media in early for run in media.runs
    )
    if not (parts or placed):
        return None

    def apply(inputs: Inputs, forward: Forward) -> Inputs:
        ids, positions, residuals = inputs.ids, inputs.positions, None
        embeddings, mask = forward.embed(ids), torch.zeros_like(ids, dtype=torch.bool)
        for at, part in parts:
            embeddings.flatten(0, 1)[at], mask.flatten()[at] = part[0], True
        if parts and len(parts[0][1]) > 1:
            in_order = sorted(parts, key=lambda pair: pair[0].start)
            residuals = Residuals(mask, torch.cat([part[1:] for _, part in in_order], dim=1))
        if placed:
            positions = positions.repeat(len(placed[0][1]), 1, 1)
            for (_, position, length, offset), table in placed:
                own = table[:, position : position + length]
                positions.flatten(1)[:, offset : offset + own.shape[1]] = own
        return Inputs(
            ids, positions, inputs.layout, False, inputs.states, embeddings, residuals, bidirectional
        )

    return apply


def _is_early(span: Span, media: Media) -> bool:
    return span.position < media.runs[-1].places.stop


def _overlaps(span: Span, media: Media) -> list[tuple[slice, slice]]:
    """For each run that the span meets: where that part lies in the forward, and among the embeddings."""
    found, before = [], 0
    for places, _, _ in media.runs:
        start, stop = max(places.start, span.position), min(places.stop, span.position + span.length)
        if start < stop:
            at, own = span.offset + start - span.position, before + start - places.start
            found.append((slice(at, at + stop - start), slice(own, own + stop - start)))
        before += len(places)
    return found
