"""OpenAI's batch files: request lines in, result lines out."""

import json
import time
from collections.abc import Collection, Mapping

from batchspec.messages import REASONING_FIELDS, Message, Result
from batchspec.spelling import Spelling

from ..records import Answer, Record, RecordFormat, finite
from .jsonl import decoded, is_list_text
from .reading import Reading

FIELDS = ("custom_id", "method", "url", "body")
_PROMPTS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
# The job has one model, whatever a body calls it. The rest are a service's book-keeping.
_WITHOUT_EFFECT = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
    *("request_id", "priority"),
)
# The values of each that ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("stream", "echo"), (False,)),
    **dict.fromkeys(("use_beam_search", "ignore_eos", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("stop_token_ids", "bad_words"), ([],)),
    "best_of": (1,),
    "length_penalty": (1,),
    "spaces_between_special_tokens": (True,),
    "suffix": ("",),
    "modalities": (["text"],),
    "parallel_tool_calls": (True,),
}
_ID = "batch_req_"


def unpack(request: Mapping[str, object], settings: Collection[str], reading: Reading) -> dict[str, object]:
    """Gives the fields of the plain row that asks the same. What a body asks and we cannot do is an error."""
    url, body = request.get("url"), decoded(request["body"])
    if not isinstance(url, str) or url not in _PROMPTS or request.get("method", "POST") != "POST":
        raise ValueError(f"a request must be a POST to {' or '.join(_PROMPTS)}, and its url is {url!r:.40}")
    prompt = _PROMPTS[url]
    if not isinstance(body, dict) or prompt not in body:
        raise ValueError(f"the body of a request to {url} must be an object with {prompt}")
    fields = {prompt: body[prompt]}
    if isinstance(messages := fields.get("messages"), list):
        fields["messages"] = list(map(_with_known_role, messages))
    for name, value in body.items():
        if name in settings and value is not None:
            fields[name] = value
        elif name != prompt and not _asks_nothing(name, body):
            raise ValueError(f"the body's {name[:40]}={value!r:.40} is not supported")
    if prompt == "prompt" and type(fields.get("logprobs")) is int:
        fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    if "max_completion_tokens" in fields:
        fields.pop("max_tokens", None)
    for name in fields.keys() & {"stop", "stop_strings"}:
        if isinstance(stop := fields[name], str):
            was_list = is_list_text(stop) and not reading.corrects("reading a body's stop string as a list")
            fields[name] = stop if was_list else [stop]
    return fields


def _asks_nothing(name: str, body: Mapping[str, object]) -> bool:
    if name == "best_of" and body[name] == body.get("n"):
        return True
    if name == "parallel_tool_calls" and body.get("tool_choice") == "none":
        return True
    return name in _WITHOUT_EFFECT or body[name] in (None, *_NEUTRAL.get(name, ()))


def _with_known_role(message: object) -> object:
    """Renames the developer's message to the system's, as chat templates know it."""
    if isinstance(message, dict) and message.get("role") == "developer":
        return message | {"role": "system"}
    return message


def _record(answer: Answer, target: str, spelling: Spelling) -> Record:
    row = answer.row
    record = {"id": f"{_ID}{row.number}", "custom_id": str(row.id), "response": None, "error": None}
    if row.error:
        return record | {"error": {"code": "invalid_request", "message": row.located_error}}
    choices = []
    for index, result in enumerate(answer.samples):
        choice = (
            _completion(result, spelling) if row.raw else _chat(result, spelling, f"{row.number}_{index}")
        )
        called = result.finish_reason == "stop" and "tool_calls" in choice.get("message", ())
        if result.label_probs is not None:
            choice["label_probs"] = result.label_probs
        if result.prompt_logprobs is not None:
            choice["prompt_logprobs"] = list(map(finite, result.prompt_logprobs))
        choices.append(
            {"index": index, **choice, "finish_reason": "tool_calls" if called else result.finish_reason}
        )
    body = {
        "id": f"{'cmpl' if row.raw else 'chatcmpl'}-{row.number}",
        "object": "text_completion" if row.raw else "chat.completion",
        "created": int(time.time()),
        "model": target,
        "choices": choices,
        "usage": {
            "prompt_tokens": answer.num_prompt_tokens,
            "completion_tokens": answer.num_generated_tokens,
            "total_tokens": answer.num_prompt_tokens + answer.num_generated_tokens,
        },
    }
    return record | {"response": {"status_code": 200, "request_id": f"req_{row.number}", "body": body}}


def as_message(parsed: Message | None, text: str, name: str) -> Record:
    """Gives a message in OpenAI's form, whose calls have ids that hold `name`, and arguments as JSON text."""
    message: Record = {"role": "assistant", "content": text}
    if parsed is None:
        return message
    content = _as_text(parsed["content"])
    if not content.strip().endswith(text.strip()):  # some of the text was no content
        message["content"] = content
    if reasoning := next(filter(None, map(parsed.get, REASONING_FIELDS)), None):
        message["reasoning_content"] = _as_text(reasoning)
    for number, call in enumerate(parsed.get("tool_calls", ())):
        given = call.get("function", call)
        function = {"name": given["name"], "arguments": _as_text(given["arguments"])}
        written = {
            "id": str(call.get("id", f"call_{name}_{number}")),
            "type": "function",
            "function": function,
        }
        message |= {"content": content or None, "tool_calls": [*message.get("tool_calls", ()), written]}
    return message


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _chat(result: Result, spelling: Spelling, name: str) -> Record:
    def entry(token: int, logprob: float) -> Record:
        data = spelling.data(token)
        listed = None if data is None else list(data)
        return {"token": spelling.name(token), "logprob": finite(logprob), "bytes": listed}

    choice: Record = {
        "message": as_message(result.message, result.text or "", name) | {"refusal": None},
        "logprobs": None,
    }
    if result.logprobs is not None:
        tops = result.top_logprobs or [{}] * len(result.logprobs)
        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top.items()]}
            for token, logprob, top in zip(result.token_ids, result.logprobs, tops, strict=True)
        ]
        choice["logprobs"] = {"content": content, "refusal": None}
    return choice


def _completion(result: Result, spelling: Spelling) -> Record:
    def by_name(top: dict[int, float]) -> Record:
        named: Record = {}
        for token, logprob in top.items():
            name = spelling.name(token)  # two tokens can have one text, as "A" and its fallback byte do
            named[f"token_id:{token}" if name in named else name] = finite(logprob)
        return named

    choice: Record = {"text": result.text, "logprobs": None}
    if result.logprobs is not None:
        # The chosen token is always listed.
        chosen = zip(result.token_ids, result.logprobs, result.top_logprobs or (), strict=False)
        tops = [by_name(top | {token: logprob}) for token, logprob, top in chosen]
        choice["logprobs"] = {
            "tokens": list(map(spelling.name, result.token_ids)),
            "token_logprobs": list(map(finite, result.logprobs)),
            "top_logprobs": tops or None,
            "text_offset": spelling.offsets(result.token_ids, result.text or ""),
        }
    return choice


def _finish_reasons(record: Record) -> list[str]:
    if record["error"] is not None:
        return ["error"]
    return [choice["finish_reason"] for choice in record["response"]["body"]["choices"]]


RESULTS = RecordFormat(
    ("id", "custom_id", "response", "error"),
    _record,
    lambda record: int(str(record["id"]).removeprefix(_ID)),
    _finish_reasons,
)
