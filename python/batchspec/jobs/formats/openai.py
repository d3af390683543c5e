"""OpenAI's batch files: request lines in, result lines out."""

import time
from collections.abc import Collection
from itertools import accumulate
from typing import Any

from batchspec.messages import Result

from ..records import Answer, Record, RecordFormat, TokenText, finite
from .jsonl import decoded

FIELDS = ("custom_id", "method", "url", "body")
_PROMPTS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
# The job has one model, whatever a body calls it. The rest are a service's book-keeping.
_WITHOUT_EFFECT = (
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
)
# The one value of each that asks for nothing.
_NEUTRAL = {
    **{"stream": False, "echo": False, "best_of": 1, "suffix": "", "logit_bias": {}, "modalities": ["text"]},
    **{"tool_choice": "auto", "parallel_tool_calls": True},
}
_ID = "batch_req_"


def unpack(request: dict[str, Any], settings: Collection[str]) -> dict[str, Any]:
    """The fields of the plain row that asks the same. What a body asks and we cannot do is an error."""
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
        elif name not in (prompt, *_WITHOUT_EFFECT) and value not in (None, _NEUTRAL.get(name)):
            raise ValueError(f"the body's {name[:40]}={value!r:.40} is not supported")
    if prompt == "prompt" and type(fields.get("logprobs")) is int:
        fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    return fields


def _with_known_role(message: Any) -> Any:
    """Chat templates know the developer's message as the system's."""
    renamed = isinstance(message, dict) and message.get("role") == "developer"
    return message | {"role": "system"} if renamed else message


def _record(answer: Answer, target: str, text_of: TokenText) -> Record:
    row = answer.row
    record = {"id": f"{_ID}{row.number}", "custom_id": str(row.id), "response": None, "error": None}
    if row.error:
        return record | {"error": {"code": "invalid_request", "message": row.located_error}}
    choices = []
    for index, result in enumerate(answer.samples):
        choice = (_completion if row.raw else _chat)(result, text_of)
        if result.prompt_logprobs is not None:
            choice["prompt_logprobs"] = list(map(finite, result.prompt_logprobs))
        choices.append({"index": index, **choice, "finish_reason": result.finish_reason})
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


def _chat(result: Result, text_of: TokenText) -> Record:
    def entry(token: int, logprob: float) -> Record:
        text = text_of(token)
        data = None if "\ufffd" in text else list(text.encode())  # a part of a character has no text
        return {"token": text, "logprob": finite(logprob), "bytes": data}

    choice: Record = {
        "message": {"role": "assistant", "content": result.text, "refusal": None},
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


def _completion(result: Result, text_of: TokenText) -> Record:
    choice: Record = {"text": result.text, "logprobs": None}
    if result.logprobs is not None:
        tokens, tops = list(map(text_of, result.token_ids)), result.top_logprobs
        choice["logprobs"] = {
            "tokens": tokens,
            "token_logprobs": list(map(finite, result.logprobs)),
            "top_logprobs": tops and [{text_of(id_): finite(top[id_]) for id_ in top} for top in tops],
            "text_offset": [0, *accumulate(map(len, tokens[:-1]))],
        }
    return choice


RESULTS = RecordFormat(
    ("id", "custom_id", "response", "error"),
    _record,
    lambda record: int(str(record["id"]).removeprefix(_ID)),
    lambda record: record["error"] is not None,
)
