"""Input of any format as a stream of checked rows."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import IO

from . import formats
from .errors import JobError
from .formats import openai
from .formats.jsonl import decoded, unique_fields
from .formats.reading import Columns, Reading
from .formats.table import field_name
from .images import ImageFolders, images_in, take_images
from .records import InputRow, Prompt
from .settings import MAX_SAMPLES, ROW_SETTINGS, parse_settings
from .template import Template

PROMPT_FIELDS = ("prompt", "messages", "turns")
_MAX_IGNORED_NAMES = 20
_MAX_DEPTH = 100  # far below where pickling a row, or compiling its schema, would run out of stack


class Reader:
    """Reads rows. It notes the fields that it had no use for, and the columns that no row has had yet."""

    def __init__(
        self,
        format: str | None = None,
        encoding: str | None = None,
        prompt_field: str | None = None,
        template: str | None = None,
        keep: Sequence[str] = (),
        quoting: bool | None = None,
        image_field: str | None = None,
        image_folders: ImageFolders | None = None,
    ) -> None:
        if prompt_field and template is not None:
            raise JobError("the prompt comes from --prompt-field or from --template, not both")
        self.reading = Reading(format, encoding, quoting)
        self.template = None if template is None else Template(template)
        self.keep = {name: field_name(name) for name in keep}
        self.settings: Sequence[str] = ROW_SETTINGS
        self.image_field = field_name(image_field) if image_field else None
        self.image_folders = image_folders or ImageFolders()
        images = (self.image_field,) if self.image_field else ()
        columns = tuple(dict.fromkeys((*self.template.columns, *images))) if self.template else ()
        if self.template and not columns:
            raise JobError("--template names no column, as {text} would")
        if self.template and not self.template.text.strip():
            raise JobError("--template is empty")
        self.prompt_fields = columns or ((field_name(prompt_field),) if prompt_field else PROMPT_FIELDS)
        self._other_fields = ("id", *images)
        self.ignored: set[str] = set()
        self.unseen_columns = {*columns, *images, *self.keep.values()}

    def read(self, stream: IO[bytes], name: str) -> Iterator[InputRow]:
        """Yields the rows of a stream. A fault that hides where they are raises a `JobError`."""
        ids: set[str] = set()
        # A line of text can fill a template of one column.
        required = len(self.prompt_fields) > 1 if self.template else self.prompt_fields != PROMPT_FIELDS
        others = (*self._other_fields, *self.settings, *self.keep.values())
        columns = Columns(self.prompt_fields, others, required, self.image_field)
        entries = formats.read(stream, name, self.reading, columns)
        try:
            for number, (line, value) in enumerate(entries, 1):
                row = self.row(number, value, line)
                if str(row.id) in ids:
                    row.error = row.error or f"duplicate id {row.id!r:.80}"
                ids.add(str(row.id))
                yield row
        except JobError as error:
            raise JobError(f"{name}: {error}") from None

    def row(self, number: int, value: object, line: int | None = None) -> InputRow:
        """Checks one value of the input. What is wrong with it becomes the row's `error`."""
        row = InputRow(number, line=line, kept=dict.fromkeys(self.keep))
        try:
            fields = self._fields(value)
            self.unseen_columns.difference_update(fields)
            if self.keep:
                _check_text(kept := {name: fields.get(column) for name, column in self.keep.items()})
                text = json.dumps(kept, default=lambda _: None)  # JSON has no bytes, and no NaN
                row.kept = json.loads(text, parse_constant=lambda _: None)
            images = images_in(fields.get(self.image_field)) if self.image_field else []
            if self._is_request(fields):
                self._read_request(row, fields)
                used: Sequence[str] = openai.FIELDS
            else:
                row.own_id = None if _is_empty(fields.get("id")) else _identifier(fields["id"])
                row.turns = (
                    [self.template.fill(fields, bool(images))] if self.template else self._turns(fields)
                )
                given = {name: item for name, item in fields.items() if self._is_setting(name, item)}
                row.settings = parse_settings(given)
                used = (*self._other_fields, *self.settings, *self.prompt_fields)
            take_images(row, images, self.image_folders)
            _check_text([row.id, row.turns, row.settings])
            unused = fields.keys() - used - {*self.keep.values()}
            filled = (name[:40] for name in unused if not _is_empty(fields[name]))
            self.ignored.update(islice(filled, _MAX_IGNORED_NAMES - len(self.ignored)))
        except ValueError as error:
            row.error = str(error)
        except RecursionError:
            row.error = "the row is nested too deeply"
        return row

    def _read_request(self, row: InputRow, fields: Mapping[str, object]) -> None:
        """Fills a row from a line of an OpenAI batch file."""
        row.own_id = id_ if isinstance(id_ := fields["custom_id"], str) else _identifier(id_)
        body = openai.unpack(fields, ROW_SETTINGS, self.reading)
        row.settings, row.raw = parse_settings(body), "prompt" in body
        prompts = body.get("prompt")
        if isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list):
            if len(prompts) * row.settings.get("num_return_sequences", 1) > MAX_SAMPLES:
                raise ValueError(f"the body's prompts ask for more than {MAX_SAMPLES:,} choices")
            row.turns, row.separate = [self._turns({"prompt": each})[0] for each in prompts], True
        else:
            row.turns = self._turns(body)

    def _fields(self, value: object) -> dict[str, object]:
        if isinstance(value, ValueError):
            raise value
        if isinstance(value, str):
            return {self.prompt_fields[0]: value}
        if not isinstance(value, dict):
            raise ValueError(f"a row must be an object or a string, not {value!r:.40}")
        return unique_fields([(field_name(key), item) for key, item in value.items()])

    def _is_request(self, fields: Mapping[str, object]) -> bool:
        has_prompt = self.prompt_fields != PROMPT_FIELDS or any(map(fields.get, PROMPT_FIELDS))
        return not has_prompt and "custom_id" in fields and "body" in fields

    def _is_setting(self, name: str, value: object) -> bool:
        """Says whether a field sets something. A blank does not, but a stop string may be all spaces."""
        blank = value in (None, "") if name in ("stop_strings", "stop") else _is_empty(value)
        return not blank and name in self.settings and name not in self.prompt_fields

    def _turns(self, fields: Mapping[str, object]) -> list[Prompt]:
        if not fields.keys() & self.prompt_fields:
            raise ValueError(
                f"no field named {' or '.join(self.prompt_fields)} among {list(fields)!r:.120}; "
                "--prompt-field names another"
            )
        filled = [name for name in self.prompt_fields if not _is_empty(fields.get(name) or None)]
        if not filled:
            raise ValueError("the prompt is empty")
        if len(filled) > 1:
            raise ValueError(f"the row has both {filled[0]} and {filled[1]}; choose with --prompt-field")
        name, value = filled[0], fields[filled[0]]
        if isinstance(value, str) and name not in ("messages", "turns"):
            return [value]
        items = decoded(value)
        if isinstance(items, list) and items:
            if name not in ("prompt", "messages") and all(isinstance(item, str) for item in items):
                if any(map(_is_empty, items)):
                    raise ValueError("a turn is empty")
                return items
            if all(isinstance(item, dict) and item.keys() & {"content", "tool_calls"} for item in items):
                return [[{**message, "role": _role(message.get("role"))} for message in items]]
            if all(type(item) is int for item in items):
                return [items]
        expected = {"messages": "a list of objects with role and content", "turns": "a list of strings"}
        raise ValueError(f"{name} must be {expected.get(name, 'a string')}, not {value!r:.40}")


def _is_empty(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else value is None


def _role(text: object) -> str:
    """Normalises a role, since chat templates silently drop or misrender one that they do not know."""
    if not isinstance(text, str) or not re.fullmatch(r"\w+", text.strip(), re.ASCII):
        raise ValueError(f"{text!r:.40} is not a role, such as system, user or assistant")
    return text.strip().lower()


def _identifier(value: object) -> int | str:
    if isinstance(value, str):
        return value.strip()
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise ValueError(f"id must be a string or a whole number, not {value!r:.40}")


def _check_text(value: object, depth: int = 0) -> None:
    """Refuses bytes that were not text, and nesting past the limit."""
    if depth > _MAX_DEPTH:
        raise ValueError("the row is nested too deeply")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_text(item, depth + 1)
    elif isinstance(value, str) and (match := re.search("[\ud800-\udfff\0]", value)):
        raise ValueError(
            f"invalid text after {value[: match.start()][-20:]!r}; "
            "if the file is not UTF-8, name its encoding, such as --encoding cp1252"
        )
