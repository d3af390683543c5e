"""Structured output is what masking the target alone gives, and the draft pays under it."""

import functools
import http.server
import json
import random
import re
import sys
import threading
from typing import Literal

import numpy as np
import pytest
import torch

from batchspec import Drafter, Request
from batchspec.requests.grammar import Grammars
from batchspec.sampling.constraint import Constraint
from tests.decoding.models import EOS, draft, oracle, target, tokens
from tests.decoding.support import MODES, forwards, make
from tests.requests.words import tokenizer

jsonschema, pydantic, llguidance, _ = map(
    pytest.importorskip, ("jsonschema", "pydantic", "llguidance", "llguidance.hf")
)


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=3)
    age: int = pydantic.Field(ge=0, le=99)
    colours: list[Literal["red", "green"]] = pydantic.Field(max_length=2)


WORDS = tokenizer("byte-level")
SIZE = {"vocab_size": len(WORDS) + 5}  # models often have more rows than their tokenizers
SCHEMA, PATTERN, CHOICES = (
    Pet.model_json_schema(),
    r" ?[a-f]{3,9}(-[0-9]{2})+ é",
    ["red", "redder", '"日本"\n'],
)
GRAMMARS = [{"json_schema": SCHEMA}, {"regex": PATTERN}, {}, {"choices": CHOICES}, {"json_schema": Pet}]
PROMPTS = [WORDS(text)["input_ids"] for text in ("red", "the green END", "blue", "é, don't", "日本")]
ROWS = [Request(prompt, **grammar) for prompt, grammar in zip(PROMPTS, GRAMMARS, strict=True)]
LONG = {"max_new_tokens": 48, "eos_token_id": EOS}
SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
VOCABULARY = llguidance.hf.from_tokenizer(WORDS, SIZE["vocab_size"])


def constrained(drafter="model", **options):
    return make(target(**SIZE), draft(**SIZE) if drafter == "model" else drafter, WORDS, **options)


def matcher(grammar):
    if "json_schema" in grammar:
        return llguidance.LLMatcher(
            VOCABULARY, llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, SPACING), log_level=0
        )
    pattern = grammar.get("regex") or 'red|redder|"日本"\n'
    return llguidance.LLMatcher(VOCABULARY, llguidance.LLMatcher.grammar_from_regex(pattern), log_level=0)


def masking(grammar, prompt):
    """Processors that mask as one would by hand, with a matcher that only ever goes forward."""
    state = matcher(grammar)

    def mask(ids, scores):
        assert ids.shape[1] == len(prompt) or state.consume_token(int(ids[0, -1]))
        return scores.masked_fill(torch.tensor(list(state.compute_logit_bias())) == 0, -torch.inf)

    return [mask] if grammar else []


@functools.cache
def stock(count=None, **settings):
    return [
        oracle(target(**SIZE), [prompt], logits_processor=masking(grammar, prompt), **LONG, **settings)[0]
        for prompt, grammar in zip(PROMPTS[:count], GRAMMARS, strict=False)
    ]


def assert_valid(grammar, result):
    if result.finish_reason == "stop" and grammar:
        assert "json_schema" not in grammar or jsonschema.validate(json.loads(result.text), SCHEMA) is None
        assert re.fullmatch(grammar.get("regex", "(?s).*"), result.text)
        assert result.text in grammar.get("choices", [result.text])


class Wild(Drafter):
    def propose(self, rows, counts):
        draw = random.Random(len(rows[0].tokens))
        return [draw.choices([EOS, 0, 10**6, *WORDS('{"red1-')["input_ids"]], k=count) for count in counts]


@pytest.mark.parametrize("mode", [MODES[0], MODES[3]], ids=str)
def test_rows_with_different_grammars_or_none_share_a_batch(mode):
    results = constrained(**mode).generate(ROWS, **LONG)
    assert tokens(results) == stock()
    assert [result.finish_reason for result in results].count("stop") >= 2
    for grammar, result in zip(GRAMMARS, results, strict=True):
        assert_valid(grammar, result)


@pytest.mark.parametrize(
    "options",
    [
        {"drafter": None},
        {"drafter": "ngram", "num_draft_tokens": "auto"},
        {"drafter": Wild()},
        {"drafter": target("gpt2"), "num_draft_tokens": "auto"},
        {"exact": True},
    ],
    ids=["plain", "ngram", "wild", "a smaller vocabulary", "exact"],
)
def test_no_draft_changes_the_output(options):
    updates = constrained(**options).stream(ROWS, **LONG)
    results = {update.index: update.result for update in updates}
    assert tokens(map(results.get, range(len(ROWS)))) == stock()


def test_with_a_processor():
    assert tokens(constrained().generate(ROWS[:2], **LONG, repetition_penalty=1.7)) == stock(
        2, repetition_penalty=1.7
    )


@pytest.mark.parametrize("extra", [{"top_p": 0.9}, {"top_k": 3, "renormalize_logits": True}], ids=str)
def test_samples_are_those_of_the_masked_target(extra):
    settings = LONG | extra | {"max_new_tokens": 20, "do_sample": True, "temperature": 1.5, "seed": 1}
    by_hand = [Request(p, logits_processor=masking(g, p)) for p, g in zip(PROMPTS, GRAMMARS, strict=True)]
    wanted = tokens(constrained(None).generate(by_hand, **settings))
    assert tokens(constrained().generate(ROWS, **settings)) == wanted != [row[:20] for row in stock()]


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_whatever_stops_is_valid(kind):
    words, chat = tokenizer(kind), [{"role": "user", "content": "red"}]
    decoder = make(target(vocab_size=len(words)), "ngram", words, batch_size=12)
    grammars = [{"json_schema": SCHEMA}, {"regex": " [a-f]{2} é"}, {"choices": CHOICES}]
    # No EOS at all, one that the grammars also use as text, and several.
    for eos in (None, words.convert_tokens_to_ids("z"), [0, EOS]):
        rows = [Request(chat, **grammar) for grammar in grammars]
        results = decoder.generate(
            rows, max_new_tokens=90, eos_token_id=eos, do_sample=True, num_return_sequences=3, seed=0
        )
        for n, result in enumerate(results):
            assert result.finish_reason == "stop"
            assert_valid(grammars[n // 3], result)


@pytest.mark.parametrize(
    ("layout", "settings"), [("aligned", {}), ("ragged", {"do_sample": True, "seed": 0})]
)
def test_the_draft_obeys_the_grammar(layout, settings):
    decoder = constrained(target(**SIZE), layout=layout)
    decoder.generate(ROWS, **LONG, **settings)
    assert decoder.stats.draft_acceptance_rate == 1


@pytest.mark.parametrize("drafter", [None, "ngram", "model"])
def test_forced_tokens_cost_no_forward_of_their_own(drafter):
    decoder, text = constrained(drafter, num_draft_tokens=2), "[xy]0123456789[xy]0123456789[xy]0123456789"
    (result,) = decoder.generate(PROMPTS[:1], regex=text, **LONG)
    assert len(result.token_ids) == 34
    assert decoder.stats.rounds <= 4


def test_a_draft_model_runs_only_where_there_is_a_choice():
    decoder, counts = constrained(draft_quantization=None), []
    for text in ("0123456789" * 3, "[0-9]{30}"):
        with forwards(draft(**SIZE)) as drafted:
            decoder.generate(PROMPTS[:2], regex=text, **LONG)
        counts.append(len(drafted))
    assert counts[0] == 0 < counts[1]


def test_plain_decoding_by_request_drafts_nothing():
    decoder = constrained(num_draft_tokens=0)
    assert tokens(decoder.generate(ROWS, **LONG)) == stock()
    assert decoder.stats.num_draft_tokens == 0


def test_a_constraint_forgets_every_draft():
    draw, grammar = random.Random(0), Grammars(WORDS).get("json_schema", json.dumps(SCHEMA))

    def allowed_after(answer):
        fresh = matcher({"json_schema": SCHEMA})
        assert fresh.consume_tokens(answer)
        return np.flatnonzero(list(fresh.compute_logit_bias())).tolist()

    for _ in range(4):
        constraint, answer = Constraint(grammar, 1, frozenset([EOS]), SIZE["vocab_size"]), []
        while EOS not in answer:
            ahead = []
            while EOS not in ahead and draw.random() < 0.8:
                bits = np.unpackbits(constraint.allowed([1, *answer], ahead), bitorder="little")
                allowed = np.flatnonzero(bits).tolist()
                assert allowed == allowed_after(answer + ahead)
                ahead.append(draw.choice(allowed))
            assert not constraint.allowed([1, *answer], [*ahead, 0]).any()
            answer += ahead[: draw.randrange(len(ahead) + 1)]


def test_a_grammar_is_compiled_once_for_all_its_rows(monkeypatch):
    compiled, compile_ = [], Grammars._compile
    monkeypatch.setattr(Grammars, "_compile", lambda *args: compiled.append(args) or compile_(*args))
    rows = [Request(prompt, json_schema=Pet.model_json_schema()) for prompt in PROMPTS]
    constrained(None).generate([*rows, PROMPTS[0]], json_schema=Pet, max_new_tokens=1)
    assert len(compiled) == 1


def test_a_requests_grammar_replaces_the_calls():
    rows = [Request("red", choices=["no\x7f\\|"]), "red"]
    assert [result.text for result in constrained(None).generate(rows, regex="yes")] == ["no\x7f\\|", "yes"]


@functools.cache
def plain():
    return constrained(None)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"json_schema": {"type": "strin"}}, ValueError, "strin"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, ValueError, "uniqueItems"),
        ({"json_schema": {"$ref": "#"}}, ValueError, "no text satisfies"),
        ({"json_schema": {"enum": {1}}}, ValueError, "not JSON"),
        ({"json_schema": "{"}, ValueError, "cannot be used"),
        ({"json_schema": {"const": "a" * 2**20}}, ValueError, "limit"),
        ({"json_schema": Pet(name="a", age=1, colours=[]).model_dump_json}, TypeError, "dict"),
        ({"regex": "("}, ValueError, "unclosed"),
        ({"regex": r"(a)\1"}, ValueError, "backreferences"),
        ({"regex": "\ud800"}, ValueError, "surrogate"),
        ({"regex": re.compile("a")}, TypeError, "string"),
        ({"choices": "ab"}, TypeError, "list"),
        ({"choices": []}, ValueError, "at least one"),
        ({"regex": "a", "choices": ["a"]}, ValueError, "with choices"),
        ({"regex": "a", "stop_strings": "b"}, ValueError, "with stop_strings"),
        ({"regex": "a", "forced_eos_token_id": 0}, ValueError, "with forced_eos"),
    ],
)
def test_a_bad_grammar_is_refused_before_any_decoding(settings, error, message):
    decoder = plain()
    with forwards(decoder.target) as seen, pytest.raises(error, match=f"(?s)prompt 1: .*{message}"):
        decoder.generate(["fine", Request("red", **settings)])
    assert not seen


def test_what_a_grammar_needs_is_named(monkeypatch):
    with pytest.raises(ValueError, match=r"regex needs .* tokenizer"):
        make().generate([[3]], regex="a")
    words = tokenizer("metaspace")  # without byte fallback, it cannot spell every text
    with pytest.raises(ValueError, match="regex cannot be used: llguidance does not support this tokenizer"):
        make(target(vocab_size=len(words)), None, words).generate([[3]], regex="a")
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ValueError, match=r"batchspec\[structured\]"):
        constrained(None).generate([[3]], regex="a")


def test_a_remote_ref_is_never_fetched():
    visits = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def handle(self):
            visits.append(self.client_address)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with pytest.raises(ValueError, match="cannot be used"):
                plain().generate(["red"], json_schema={"$ref": f"http://127.0.0.1:{server.server_port}/a"})
        finally:
            server.shutdown()
    assert not visits
