"""The grammar of a turn that must call a tool."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from batchspec.requests.delimiters import GAP, pieces, rule, spelling
from batchspec.requests.responses import CALLS, Turn

FREE = (None, "auto", "none")  # the choices that need no grammar


def checked_choice(value: object) -> str | dict[str, str]:
    """The setting as "auto", "none", "required", or `{"name": ...}` for one function."""
    match value:
        case "auto" | "none" | "required":
            return str(value)
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)}:
            return {"name": name}
        case _ if callable(value) and hasattr(value, "__name__"):
            return {"name": value.__name__}
    raise ValueError(f'tool_choice must be "auto", "none", "required" or a function, not {value!r:.60}')


def call_grammar(turn: Turn | None, tools: Sequence[object], choice: str | Mapping[str, str]) -> str:
    """The source of a "tool_choice" grammar: Lark rules, and the schemas of `arguments_0` and so on."""
    functions = list(map(_function, tools))
    if not functions:
        raise ValueError("tool_choice needs tools")
    if not isinstance(choice, str):
        names = [function["name"] for function in functions]
        if choice["name"] not in names:
            raise ValueError(f"tool_choice names {choice['name']!r:.40}, and the tools are {names!r:.120}")
        functions = [functions[names.index(choice["name"])]]
    if turn is None or CALLS not in turn.fields:
        raise ValueError("tool_choice needs a response_template that has tool_calls, and this model has none")
    calls = []
    for number, function in enumerate(functions):
        parts = _frame(turn, function["name"])
        opening, before, after, closing = (rule(pieces(turn.tokenizer, part)) for part in parts)
        calls.append(f"{opening} {GAP} {before} arguments_{number} {after} {GAP} {closing}")
    more = f"({GAP} call)*" if choice == "required" and turn.fields[CALLS].repeats else ""
    rules = f"start: call {more}\ncall: {' | '.join(calls)}"
    try:
        return json.dumps([rules, list(map(_arguments_schema, functions))], allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"tool_choice needs tools whose parameters are JSON schemas: {error}") from None


def _function(tool: Any) -> Mapping[str, Any]:
    try:
        schema = get_json_schema(tool) if callable(tool) else tool
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise ValueError(f"tool_choice needs tools that have a schema: {error}") from None
    function = schema.get("function", schema)
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValueError(f"tool_choice needs tools that are functions with names, not {tool!r:.60}")
    return function


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, object]:
    """A function takes only the arguments that it lists, unless its schema says otherwise."""
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    is_whole = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    return {"additionalProperties": False, **schema} if is_whole else schema


def _frame(turn: Turn, name: str) -> tuple[str, str, str, str]:
    """A call's opening delimiter, its JSON before and after the arguments, and its closing delimiter.

    It is read off the template, which must then parse such a call as it was meant.
    """
    field = turn.fields[CALLS]
    opening, closing = spelling(field, "open", name), spelling(field, "close", name)
    before = after = ""
    if not (field.open_re and field.open_re.groupindex):  # the name is in the JSON
        shape = (
            field.transform.get("function", field.transform) if isinstance(field.transform, dict) else None
        )
        name_key, arguments_key = (
            json.dumps(
                str(shape.get(key)).strip("{}").removeprefix("content.") if isinstance(shape, dict) else key
            )
            for key in ("name", "arguments")
        )
        before, after = f"{{{name_key}: {json.dumps(name, ensure_ascii=False)}, {arguments_key}: ", "}"
        if field.transform_each:
            before, after = f"[{before}", "}]"
    dialect = {"unquoted_keys", "string_delims"}.intersection(field.content_args)
    if field.content == "json" and not dialect and opening is not None and closing is not None:
        match turn.read_call(f'{opening}{before}{{"?": 1}}{after}{closing}'):
            case {"tool_calls": [call]} if call.get("function", call) == {
                "name": name,
                "arguments": {"?": 1},
            }:
                return opening, before, after, closing
    raise ValueError(
        'tool_choice can be only "auto" or "none" with this response_template, whose calls are not plain JSON'
    )
