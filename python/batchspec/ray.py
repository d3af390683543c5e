"""Decoding as a stage of a Ray Data pipeline."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .jobs import models
from .jobs.answers import Answerer
from .jobs.formats.openai import as_message
from .jobs.formats.table import field_name
from .jobs.images import ImageFolders
from .jobs.records import Record
from .jobs.rows import Reader
from .jobs.settings import ROW_SETTINGS, parse_settings

__all__ = ["Generate"]

_COLUMNS = ("text", "finish_reason", "num_prompt_tokens", "num_generated_tokens", "error")
_ASKED_BY = {
    "samples": ("n", "num_return_sequences"),
    **dict.fromkeys(("tokens", "logprobs"), ("logprobs", "top_logprobs")),
    **{name: (name,) for name in ("top_logprobs", "prompt_logprobs")},
}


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
        template: str | None = None,
        system: str | None = None,
        image_field: str | None = None,
        image_root: str | None = None,
        **options: Any,
    ) -> None:
        given = {name: options.pop(name) for name in ROW_SETTINGS if name in options}
        settings = parse_settings({name: value for name, value in given.items() if value is not None})
        self._reader = Reader(
            prompt_field=prompt_field,
            template=template,
            image_field=image_field,
            image_folders=ImageFolders.of(None, image_root),
        )
        self._answerer = Answerer(models.load(target, draft, options), settings, raw, system)
        if image_field:
            self._answerer.check_images()

    def __call__(self, batch: Mapping[str, Iterable[object]]) -> dict[str, Iterable[object]]:
        """Answers a batch, and returns its columns with those of the answers."""
        rows = []
        for number, values in enumerate(zip(*batch.values(), strict=True)):
            fields = {
                name: _plain(value, is_images=field_name(name) == self._reader.image_field)
                for name, value in zip(batch, values, strict=True)
            }
            rows.append(row := self._reader.row(number, fields))
            # A row's place in its batch varies from run to run, so without an id its seed is its prompt's.
            if row.own_id is None:
                row.own_id = ascii(row.turns)
        records: list[Record] = []
        self._answerer.answer(rows, records.append)
        records.sort(key=lambda record: record["row"])
        for record in records:  # a column has one type, so the arguments of calls become JSON text
            for index, sample in enumerate([record, *record.get("samples", ())]):
                if "message" in sample:
                    sample["message"] = as_message(sample["message"], sample["text"], str(max(index - 1, 0)))

        # Empty strings stand for None, which would give a column another type in a batch that has no other.
        columns: dict[str, Iterable[object]] = {
            name: [_or_empty(record.get(name)) for record in records] for name in _COLUMNS
        }
        # A column must not come and go between batches, so its presence follows what could have asked for it.
        asking = {*self._answerer.settings, *map(field_name, batch)}
        if "turns" in asking or any("answers" in record for record in records):
            columns["answers"] = [record.get("answers", [_or_empty(record["text"])]) for record in records]
        for name, settings in _ASKED_BY.items():
            if asking & {"custom_id", *settings}:
                columns[name] = _lists([record.get(name, []) for record in records])
        if "labels" in asking:
            columns["label_probs"] = _lists([record.get("label_probs") for record in records])
        parses = self._answerer.has_template or asking & {"tools", "response_template"}
        if parses and "message" not in batch:
            columns["message"] = _lists([record.get("message") for record in records])
        return {**batch, **columns}


def _lists(values: list[object]) -> np.ndarray:
    """Makes a column of lists, which must not become a matrix if they happen to have one length."""
    return np.fromiter(values, object, len(values))


def _or_empty(value: object) -> object:
    return "" if value is None else value


def _plain(value: object, is_images: bool) -> object:
    """Undoes Arrow's and NumPy's conversions: lists became arrays, and absent values None or NaN."""
    if isinstance(value, np.datetime64):  # `tolist` would give a count of nanoseconds
        return None if np.isnat(value) else str(value)
    if is_images and isinstance(value, np.ndarray) and value.ndim in (2, 3):  # as `read_images` gives it
        from PIL import Image

        return Image.fromarray(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes) and not is_images:
        return value.decode(errors="surrogateescape")
    if isinstance(value, list):
        return [_plain(item, is_images) for item in value]
    if isinstance(value, dict):
        return {name: _plain(item, is_images) for name, item in value.items() if item is not None}
    return None if isinstance(value, float) and np.isnan(value) else value
