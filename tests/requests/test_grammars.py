"""Structured output is what masking the target alone gives, and the draft pays under it."""

import copy
import datetime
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
from tokenizers import AddedToken, normalizers

from batchspec import Drafter, Request
from batchspec.requests.grammar import Grammars
from batchspec.sampling.constraint import Constraint
from tests.decoding.models import EOS, draft, oracle, target, tokens
from tests.decoding.support import MODES, forwards, make
from tests.requests.words import plain_decoder, tokenizer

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


@functools.cache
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
    results = constrained().generate(ROWS[:1], **LONG, repetition_penalty=1.7)
    assert tokens(results) == stock(1, repetition_penalty=1.7) != stock()[:1]


@pytest.mark.parametrize("extra", [{"top_p": 0.9}, {"top_k": 3, "renormalize_logits": True}], ids=str)
def test_samples_are_those_of_the_masked_target(extra):
    settings = LONG | extra | {"max_new_tokens": 12, "do_sample": True, "temperature": 1.5, "seed": 1}
    by_hand = [Request(p, logits_processor=masking(g, p)) for p, g in zip(PROMPTS, GRAMMARS, strict=True)]
    wanted = tokens(constrained(None).generate(by_hand, **settings))
    assert tokens(constrained().generate(ROWS, **settings)) == wanted != [row[:12] for row in stock()]


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_whatever_stops_is_valid(kind):
    words, chat = tokenizer(kind), [{"role": "user", "content": "red"}]
    decoder = make(target(vocab_size=len(words)), "ngram", words, batch_size=12)
    grammars = [{"json_schema": SCHEMA}, {"regex": " [a-f]{2} é"}, {"choices": CHOICES}]
    # No EOS at all, one that the grammars also use as text, and several.
    for eos in (None, words.convert_tokens_to_ids("z"), [0, EOS]):
        rows = [Request(chat, **grammar) for grammar in grammars]
        results = decoder.generate(
            rows, max_new_tokens=90, eos_token_id=eos, do_sample=True, num_return_sequences=2, seed=0
        )
        for n, result in enumerate(results):
            assert result.finish_reason == "stop"
            assert_valid(grammars[n // 2], result)


@pytest.mark.parametrize(
    ("layout", "settings"), [("aligned", {}), ("ragged", {"do_sample": True, "seed": 0})]
)
def test_the_draft_obeys_the_grammar(layout, settings):
    decoder = constrained(target(**SIZE), layout=layout)
    decoder.generate(ROWS[:3], **LONG | {"max_new_tokens": 24}, **settings)
    assert decoder.stats.draft_acceptance_rate == 1


@pytest.mark.parametrize("drafter", [None, "ngram", "model"])
def test_forced_tokens_cost_no_forward_of_their_own(drafter):
    decoder, text = constrained(drafter, num_draft_tokens=2), "[xy]0123456789[xy]0123456789[xy]0123456789"
    (result,) = decoder.generate(PROMPTS[:1], regex=text, **LONG)
    assert len(result.token_ids) == 34
    assert decoder.stats.rounds <= 4


def test_a_draft_model_runs_only_where_there_is_a_choice():
    decoder, counts = constrained(draft_quantization=None), []
    for text in ("0123456789", "[0-9]{10}"):
        with forwards(draft(**SIZE)) as drafted:
            decoder.generate(PROMPTS[:2], regex=text, **LONG)
        counts.append(len(drafted))
    assert counts[0] == 0 < counts[1]


def test_plain_decoding_by_request_drafts_nothing():
    decoder = constrained(num_draft_tokens=0)
    assert tokens(decoder.generate(ROWS[:2], **LONG)) == stock()[:2]
    assert decoder.stats.num_draft_tokens == 0


def test_a_constraint_forgets_every_draft():
    draw, grammar = random.Random(0), Grammars(WORDS).get("json_schema", json.dumps(SCHEMA))

    def allowed_after(answer):
        fresh = matcher({"json_schema": SCHEMA})
        assert fresh.consume_tokens(answer)
        return np.flatnonzero(list(fresh.compute_logit_bias())).tolist()

    for _ in range(2):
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
    make(target(**SIZE), None, WORDS).generate([*rows, PROMPTS[0]], json_schema=Pet, max_new_tokens=1)
    assert len(compiled) == 1


def test_a_requests_grammar_replaces_the_calls():
    rows = [Request("red", choices=["no\x7f\\|"]), "red"]
    assert [result.text for result in constrained(None).generate(rows, regex="yes")] == ["no\x7f\\|", "yes"]


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_forced_text_is_spelt_as_it_is_whatever_the_tokenizer_would_make_of_it(kind):
    words = copy.deepcopy(tokenizer(kind))
    words.add_tokens(["<think>", AddedToken("[call]", lstrip=True)])
    words.backend_tokenizer.normalizer = normalizers.NFKC()
    texts = ["a<think>b", "</s>", "<s>red<pad>", "red [call] blue", "e\u0301 \ufb01"]
    rows = [Request("red", choices=[text]) for text in texts]
    rows += [Request("red", json_schema={"const": texts[0]}), Request("red", regex="[x]<think>[y]")]
    results = make(target(vocab_size=len(words)), None, words, batch_size=7).generate(rows, **LONG)
    assert [result.text for result in results] == [*texts, json.dumps(texts[0]), "x<think>y"]


def test_a_choice_after_ids_that_end_inside_a_character():
    decoder = plain_decoder("byte-fallback")
    ids = decoder.tokenizer("red 漢")["input_ids"]
    assert [result.text for result in decoder.generate([ids[:-2], ids[:-1]], choices=["🙂"])] == ["🙂", "🙂"]


@pytest.mark.parametrize(
    "settings",
    [
        {"min_new_tokens": 9},
        {"min_length": 20, "do_sample": True, "top_p": 0.9, "renormalize_logits": True, "seed": 0},
        {
            "min_new_tokens": 9,
            "remove_invalid_values": True,
            "do_sample": True,
            "temperature": 0.5,
            "seed": 0,
        },
        {"suppress_tokens": [0, EOS]},
        {"logits_processor": [lambda _, scores: scores.index_fill_(1, torch.tensor([0, EOS]), -torch.inf)]},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_a_grammar_that_can_only_end_does_so_though_eos_is_banned(settings):
    rows = [Request("red", json_schema={"type": "boolean"}), Request("red", regex="[0-9]{1,3}")]
    truth, number = constrained().generate(rows, eos_token_id=[0, EOS], **settings)
    assert truth.text in ("true", "false") and len(number.text) == 3
    assert truth.finish_reason == number.finish_reason == "stop"


def test_a_banned_eos_is_still_the_models_choice_and_never_comes_early():
    rows, settings = ["red", "green", "blue"], {"choices": ["x"], "eos_token_id": list(range(3, 13))}
    free = tokens(constrained().generate(rows, **settings))
    assert tokens(constrained().generate(rows, min_new_tokens=9, **settings)) == free
    assert {row[-1] for row in free} != {3}
    with pytest.raises(ValueError, match="every token is banned"):
        constrained().generate(rows, suppress_tokens=free[0][:1], **settings)


COMPILED = Grammars(WORDS)


def accepts(schema, value):
    state = COMPILED.get("json_schema", json.dumps(schema)).matcher.deep_copy()
    return state.consume_tokens(VOCABULARY.tokenize_str(json.dumps(value))) and state.is_accepting()


def test_a_date_is_allowed_exactly_if_the_calendar_has_it():
    draw = random.Random(0)
    days = [(year, 2, 29) for year in (0, 4, 400, 1900, 2000, 2023, 2024, *draw.sample(range(10_000), 60))]
    days += [(year, month, day) for year in (0, 1, 2023) for month in range(14) for day in (0, 1, 28, 30, 31)]
    for day in days:
        try:
            real = bool(datetime.date(*day))
        except ValueError:
            real = False
        text = "{:04}-{:02}-{:02}".format(*day)
        assert (
            accepts({"format": "date"}, text) == accepts({"format": "date-time"}, text + "T10:00:00Z") == real
        )


DATE = {"type": "string", "format": "date"}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"format": "date-time"}, "2024-02-29T23:59:59.5+01:00", "2024-02-29T23:59:60Z"),
        ({"format": "time"}, "10:00:59Z", "10:00:60Z"),
        ({"format": "hostname"}, "a." * 126 + "a", "a." * 127 + "a"),
        (DATE | {"pattern": "-29$", "allOf": [{"pattern": "^202"}]}, "2024-02-29", "2023-02-29"),
        (DATE | {"allOf": [{"pattern": "^202"}]}, "2024-02-29", "2000-02-29"),
        ({"properties": {"enum": {"anyOf": [DATE]}}}, {"enum": "2024-02-29"}, {"enum": "2023-02-29"}),
        ({"items": {"$ref": "#/$defs/day"}, "$defs": {"day": DATE}}, ["2024-02-29"], ["2023-02-29"]),
        ({"const": DATE}, DATE, {}),
    ],
    ids=range(8),
)
def test_a_format_holds_wherever_it_stands(schema, valid, invalid):
    assert accepts(schema, valid) and not accepts(schema, invalid)


def optional(count, **keywords):
    return {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(count)}, **keywords}


def test_wide_schemas_work():
    (result,) = constrained(None).generate(["red"], json_schema=optional(1000, additionalProperties=False))
    assert re.match(r'\{"p\d+": null', result.text)
    assert accepts({"anyOf": [{"const": [n]} for n in range(2100)]}, [77])
    assert accepts(optional(60, minProperties=1, additionalProperties=False), {"p0": None, "p1": None})


def test_the_advice_on_a_one_of_whose_cases_overlap_works():
    cases = [{"type": "object", "properties": {name: {"type": "null"}}} for name in "ab"]
    with pytest.raises(ValueError, match=r"Write anyOf .* const") as raised:
        accepts({"oneOf": cases}, {})
    assert "coerce" not in str(raised.value) and accepts({"anyOf": cases}, {"a": None})
    tagged = [
        {"type": "object", "properties": {"kind": {"const": name}}, "required": ["kind"]} for name in "ab"
    ]
    assert accepts({"oneOf": tagged}, {"kind": "b"})


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"json_schema": {"type": "strin"}}, ValueError, "strin"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, ValueError, "uniqueItems"),
        ({"json_schema": {"$ref": "#"}}, ValueError, "no text satisfies"),
        ({"json_schema": {"enum": {1}}}, ValueError, "not JSON"),
        ({"json_schema": "{"}, ValueError, "cannot be used"),
        ({"json_schema": {"const": "a" * 2**20}}, ValueError, "limit"),
        ({"json_schema": optional(5001)}, ValueError, "5,001 optional .* limit is 5,000"),
        ({"json_schema": {"anyOf": [optional(2501)] * 2}}, ValueError, "5,002 optional"),
        ({"json_schema": {"anyOf": [optional(100)] * 101}}, ValueError, "10,100 optional .* is 10,000"),
        ({"json_schema": optional(101, minProperties=1)}, ValueError, "minProperties .* limit is 100"),
        ({"json_schema": "[" * 10_000}, ValueError, "cannot be used"),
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
    decoder = constrained(None)
    with forwards(decoder.target) as seen, pytest.raises(error, match=f"(?s)prompt 1: .*{message}"):
        decoder.generate(["fine", Request("red", **settings)])
    assert not seen


def test_what_a_grammar_needs_is_named(monkeypatch):
    with pytest.raises(ValueError, match=r"regex needs .* tokenizer"):
        make(drafter=None).generate([[3]], regex="a")
    with pytest.raises(ValueError, match="regex cannot be used: llguidance does not support this tokenizer"):
        plain_decoder("metaspace").generate([[3]], regex="a")  # it cannot spell every text
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ValueError, match=r"batchspec\[structured\]"):
        constrained(None).generate([[3]], regex="not yet compiled")


def test_a_remote_ref_is_never_fetched():
    visits = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def handle(self):
            visits.append(self.client_address)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with pytest.raises(ValueError, match="cannot be used"):
                constrained(None).generate(
                    ["red"], json_schema={"$ref": f"http://127.0.0.1:{server.server_port}/a"}
                )
        finally:
            server.shutdown()
    assert not visits
