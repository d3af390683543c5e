"""A prompt made from a row's columns."""

import json
from collections.abc import Mapping
from string import Formatter

from .errors import JobError
from .formats.table import field_name


class Template:
    """Fills columns into a text. Braces hold only a column's name, and no value is read as a template."""

    def __init__(self, text: str) -> None:
        try:
            parts = list(Formatter().parse(text))
            if any(spec or conversion or name == "" for _, name, spec, conversion in parts):
                raise ValueError("braces must hold only a column's name")
        except ValueError as error:
            raise JobError(f"--template: {error}; write a brace that is text as {{{{ or }}}}") from None
        self.text = text
        self._parts = [(literal, name and field_name(name)) for literal, name, _, _ in parts]
        self.columns = tuple(dict.fromkeys(name for _, name in self._parts if name))

    def fill(self, fields: Mapping[str, object], has_image: bool = False) -> str:
        if absent := [name for name in self.columns if name not in fields]:
            raise ValueError(
                f"no field named {absent[0]}, which the template uses, among {list(fields)!r:.120}"
            )
        values = {name: _text(fields[name]) for name in self.columns}
        if not (has_image or "".join(values.values()).strip()):
            raise ValueError("the template's columns are empty" if values else "the row has no image")
        return "".join(literal + (values[name] if name else "") for literal, name in self._parts)


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=str)
