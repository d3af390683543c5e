"""Lets a draft model read a prompt with images: through its own encoder, or else without them."""

import copy
from dataclasses import replace

import numpy as np

from batchspec.cache.row import without_media
from batchspec.drafters.proposer import Proposer
from batchspec.errors import UnsupportedModelError
from batchspec.model.vision import Images, See
from batchspec.sampling.constraint import Constraint
from batchspec.sampling.draft import Draft
from batchspec.sampling.sequence import Sequence


class ViewProposer(Proposer):
    """Gives a proposer, in place of each row with media, a view with the same answer after another prompt.

    Args:
        see: tells how the draft takes images, given a sample, or raises if it does not take the target's.
    """

    def __init__(self, inner: Proposer, see: See) -> None:
        self.caches, self._inner, self._see = inner.caches, inner, see
        self._views: dict[Sequence, Sequence] = {}
        self._unread: set[Sequence] = set()  # views whose images the draft has yet to encode

    def propose(self, rows: list[Sequence], counts: list[int]) -> Draft:
        draft = self._inner.propose(views := self._all(rows), counts)
        for view, count in zip(views, draft.counts, strict=True) if self._unread else ():
            if count and view in self._unread:
                self._read(view)
        return draft

    def observe(self, rows: list[Sequence], accepted: list[int]) -> None:
        self._inner.observe(self._all(rows), accepted)

    def release(self, row: Sequence) -> None:
        if view := self._views.pop(row, None):
            for cache in self.caches:
                cache.release(view)
            self._read(view)
        self._inner.release(view or row)

    def backlog(self, row: Sequence) -> int:
        """Counts the encoder too, by the tokens that would take as long to read."""
        backlog = self._inner.backlog(view := self._view(row) if row.media else row)
        if view in self._unread and isinstance(view.media, Images) and view.media.encoding.held is None:
            backlog += round(view.media.num_tokens * view.media.encoding.vision.cost)
        return backlog

    def _all(self, rows: list[Sequence]) -> list[Sequence]:
        return [self._view(row) if row.media else row for row in rows]

    def _view(self, row: Sequence) -> Sequence:
        if row not in self._views:
            self._views[row] = self._new_view(row)
        view = self._views[row]
        view.tokens += row.tokens[row.num_prompt_tokens + len(view.tokens) - view.num_prompt_tokens :]
        return view

    def _new_view(self, row: Sequence) -> Sequence:
        view, prompt = copy.copy(row), row.tokens[: row.num_prompt_tokens]
        view.media = own = self._own_images(row)
        if own:
            own.hold(view)
            self._unread.add(view)
        else:
            prompt = without_media(prompt, row.media)
            view.constraint = row.constraint and _RowsConstraint(row, row.constraint)
        view.tokens = prompt = prompt or [0]
        view.num_prompt_tokens, view.max_length = (
            len(prompt),
            len(prompt) + row.max_length - row.num_prompt_tokens,
        )
        return view

    def _own_images(self, row: Sequence) -> Images | None:
        if not (isinstance(media := row.media, Images) and media.encoding.pixels):
            return None
        try:
            vision = self._see(media.encoding.pixels.sample)
        except UnsupportedModelError:
            return None
        if vision.module is media.encoding.vision.module:  # the target drafts for itself
            return media
        runs = [run._replace(bidirectional=vision.bidirectional) for run in media.runs]
        return replace(media, encoding=media.encoding.for_draft(vision), runs=runs)

    def _read(self, view: Sequence) -> None:
        self._unread.discard(view)
        if view.media:
            view.media.release(view)


class _RowsConstraint(Constraint):
    """A row's constraint, for a view whose tokens begin otherwise."""

    def __init__(self, row: Sequence, constraint: Constraint) -> None:
        self._row, self._constraint, self.guesses = row, constraint, []

    def allowed(self, tokens: list[int], draft: list[int]) -> np.ndarray:
        return self._constraint.allowed(self._row.tokens, draft)
