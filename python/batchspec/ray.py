"""Decoding as a stage of a Ray Data pipeline."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .jobs import models
from .jobs.answers import Answerer
from .jobs.output import Record
from .jobs.rows import Reader
from .jobs.settings import SETTINGS, parse_setting

__all__ = ["Generate"]

_COLUMNS = ("text", "finish_reason", "num_prompt_tokens", "num_generated_tokens", "error")


class Generate:
    """A callable class for `Dataset.map_batches`, which holds one decoder per actor.

    It reads the columns that `batchspec generate` reads, and adds `text`, `finish_reason`, the token counts
    and `error`. `options` are generation settings, as the command takes them, and the options of
    `Decoder.from_pretrained`.
    """

    def __init__(
        self,
        target: str,
        draft: str | None = None,
        *,
        prompt_field: str | None = None,
        raw: bool = False,
        **options: Any,
    ) -> None:
        settings = {name: parse_setting(name, options.pop(name)) for name in SETTINGS if name in options}
        self._reader = Reader(prompt_field=prompt_field)
        self._answerer = Answerer(models.load(target, draft, options), settings, raw)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        rows = []
        for number, values in enumerate(zip(*batch.values(), strict=True)):
            fields = dict(zip(batch, map(_plain, values), strict=True))
            # A row's place in its batch varies from run to run, so without an id its seed is its prompt's.
            row = self._reader.row(0, fields)
            row.number = number
            if fields.get("id") is None:
                row.id = ascii(row.turns)
            rows.append(row)
        records: list[Record] = []
        self._answerer.answer(rows, records.append)
        records.sort(key=lambda record: record["row"])

        # Empty strings stand for None, which would give a column another type in a batch that has no other.
        columns = {name: [_or_empty(record.get(name)) for record in records] for name in _COLUMNS}
        if "turns" in batch or any("answers" in record for record in records):
            columns["answers"] = [record.get("answers", [_or_empty(record["text"])]) for record in records]
        return {**batch, **columns}


def _or_empty(value: Any) -> Any:
    return "" if value is None else value


def _plain(value: Any) -> Any:
    """Undoes Arrow's and NumPy's conversions: lists became arrays, and absent values None or NaN."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items() if item is not None}
    return None if isinstance(value, float) and np.isnan(value) else value
