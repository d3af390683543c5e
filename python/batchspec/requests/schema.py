"""Prepares a JSON schema for llguidance: refuses a costly one early, and tightens its formats."""

import json
from collections.abc import Iterator
from typing import Any

# Limits on optional properties. llguidance's time for an object is quadratic in them, and cubic under
# `minProperties`.
MAX_OPTIONAL = 10_000
MAX_IN_WIDE_OBJECTS = 5_000
WIDE = 100  # an object is wide if it has more than this

# llguidance's formats allow the year 0, February 29 of any year, a 60th second and a name of any length.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_DATE = f"({_YEAR}-(1.-..|0[^2]-..|02-([01].|2[0-8]))|(..{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = "..:..:[0-5]"
_FORMATS = {
    "date": {"pattern": f"^{_DATE}"},
    "date-time": {"pattern": f"^{_DATE}.{_TIME}"},
    "time": {"pattern": f"^{_TIME}"},
    "hostname": {"maxLength": 253},
}
_DATA = ("const", "enum", "default", "examples")  # keywords whose values are not schemas
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # and whose keys are not keywords

Schema = dict[str, Any]


def prepare(source: str) -> str:
    """The schema to compile in place of this one. Both are JSON text."""
    root = json.loads(source)
    schemas = list(_subschemas(root))
    _check_size(list(map(_count_optional, schemas)))
    for schema in schemas:
        extra = _FORMATS.get(str(schema.get("format")))
        if extra and isinstance(schema.setdefault("allOf", []), list):
            schema["allOf"].append(extra)
    return json.dumps(root)


def _subschemas(root: object) -> Iterator[Schema]:
    """Every object that may serve as a schema. A `$ref` can point under any unknown keyword."""
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            yield value
            for key, part in value.items():
                if key not in _DATA:
                    pending.append(
                        list(part.values()) if key in _BY_NAME and isinstance(part, dict) else part
                    )


def _check_size(counts: list[int]) -> None:
    """Refuses a schema whose objects have these numbers of optional properties, if they are too many."""
    for count, limit, where in (
        (sum(count for count in counts if count > WIDE), MAX_IN_WIDE_OBJECTS, f"objects of over {WIDE}"),
        (sum(counts), MAX_OPTIONAL, "all"),
    ):
        if count > limit:
            raise ValueError(f"it has {count:,} optional properties in {where}, and the limit is {limit:,}")


def _count_optional(schema: Schema) -> int:
    """How many of an object's properties are not required. Refuses too many of them under `minProperties`."""
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, dict):
        return 0
    names = set(map(str, required)) if isinstance(required, list) else set()
    count = len(properties.keys() - names)
    if count > WIDE and schema.get("minProperties") == len(names) + 1 and "maxProperties" not in schema:
        raise ValueError(
            f"it has minProperties beside {count:,} optional properties, and the limit is {WIDE}"
        )
    return count
