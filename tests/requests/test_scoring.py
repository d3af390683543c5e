"""`score` and `labels`, against one stock forward of each prompt and continuation."""

import contextlib
import copy
import math
import random

import pytest
import torch

from batchspec import Request, Score
from batchspec.engine import branching, scoring
from tests.decoding.models import CONTEXT, VOCAB, oracle, prompts, target
from tests.decoding.support import every_layout, forwards, make, poison_new_memory
from tests.requests import words
from tests.stand_in import graphs_on_cpu

CHAT = [{"role": "user", "content": "the red"}]


def stock(model, prompt, tokens):
    with torch.no_grad():
        logprobs = model(torch.tensor([(prompt + tokens)[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
    values = logprobs[range(len(tokens)), tokens].tolist()
    return Score(tokens, pytest.approx(values, abs=1e-4), logprobs.argmax(-1).tolist() == tokens)


def random_pairs(rng, model):
    """Prompts that end on either side of a page, and continuations that begin alike, repeat or are greedy."""
    pairs, stem = [], prompts([130], seed=rng.random())[0]
    for length in rng.sample([1, 2, 9, 62, 63, 64, 65, 127], 4):
        prompt = stem[:length] if rng.random() < 0.6 else prompts([length], seed=rng.random())[0]
        (greedy,) = oracle(model, [prompt], max_new_tokens=4)
        for _ in range(rng.choice([1, 2, 5])):
            own = rng.choices(range(VOCAB), k=rng.choice([0, 0, 1, 2, 20]))
            pairs.append((prompt, greedy[: rng.randint(not own, 4)] + own))
    rng.shuffle(pairs)
    return pairs


@pytest.mark.eager
@pytest.mark.parametrize("seed", range(12))
def test_scores_are_stocks(seed, monkeypatch):
    rng, model = (
        random.Random(seed),
        target(["llama", "lfm2", "qwen3_5_text", "mistral", "gpt2", "mamba2"][seed // 2]),
    )
    options = {"layout": ["ragged", "aligned"][seed % 2], "prefix_sharing": rng.random() < 0.7}
    options |= {"batch_size": rng.choice([1, 3]), "cuda_graphs": "auto" if seed % 5 < 2 else False}
    monkeypatch.setattr(branching, "_MOST_BRANCHES", rng.choice([2, 64]))
    monkeypatch.setattr(scoring, "_MOST_TOKENS", rng.choice([7, 512]))
    pairs = random_pairs(rng, model)
    expected = [stock(model, *pair) for pair in pairs]
    assert {score.is_greedy for score in expected} == {True, False}
    poison_new_memory(monkeypatch)
    with graphs_on_cpu() if options["cuda_graphs"] else contextlib.nullcontext():
        assert make(model, None, **options).score(pairs) == expected


@pytest.mark.eager
@every_layout
@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_context_is_fed_once_and_logits_are_made_only_where_they_are_scored(layout, family):
    model = target(family, max_position_embeddings=512)
    context, *endings = prompts([300, 3, 8, 14, 25])
    decoder = make(model, None, layout=layout, prefix_sharing=False)
    with forwards(model) as seen:
        decoder.score([(list(context), ending) for ending in endings])
    assert 340 < sum(forward.tokens for forward in seen) <= 1.1 * 350
    assert sum(forward.logits for forward in seen) <= (50 if layout == "ragged" else 60)
    assert decoder.stats.num_prompt_tokens == 300


@every_layout
def test_scoring_stays_within_the_budget_and_reaches_the_end_of_the_context(layout):
    model, (context, *endings) = target("gpt2"), prompts([CONTEXT - 8, 9, 9, 2, 5, 3, 7, 4])
    pairs = [(context, ending) for ending in endings] + [(context[:3], context + context[:6])]
    free, budget = make(model, None, layout=layout), (768 if layout == "aligned" else 400) * 512
    tight = make(model, None, layout=layout, kv_budget=budget)
    assert free.score(pairs) == [stock(model, *pair) for pair in pairs] == tight.score(pairs)
    assert tight.stats.peak_kv_bytes <= budget < free.stats.peak_kv_bytes
    with pytest.raises(ValueError, match=r"prompt 0: .* the 10 of continuation 0 do not fit"):
        free.score([(context, [3] * 10)])


def test_exact_scores_have_the_bits_of_generated_tokens_however_they_are_batched():
    decoder, rows = make(exact=True), prompts([3, 70, 9])
    results = decoder.generate(rows, max_new_tokens=6, logprobs=True)
    pairs = [
        (row, tokens) for row, r in zip(rows, results, strict=True) for tokens in (r.token_ids, [5, 6, 7])
    ]
    assert [score.logprobs for score in decoder.score(pairs)[::2]] == [result.logprobs for result in results]


@pytest.mark.parametrize("kind", words.KINDS)
def test_text_is_scored_in_the_tokens_that_the_tokenizer_writes_after_the_prompt(kind):
    decoder, tokenizer, rng = words.plain_decoder(kind), words.tokenizer(kind), random.Random(0)
    pairs = [(words.sentence(rng, rng.choice([1, 3, 20])), words.sentence(rng, 2)) for _ in range(25)]
    pairs += [("the ", "green"), ("the gr", "een"), (CHAT, " blue")]
    pairs = [pair for pair in pairs if kind != "metaspace" or str(pair).isascii()]
    replaced = 0
    for (prompt, text), score in zip(pairs, decoder.score(pairs), strict=True):
        rendered = (
            prompt
            if isinstance(prompt, str)
            else tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
        )
        whole = tokenizer.encode(rendered + text, add_special_tokens=isinstance(prompt, str))
        alone = tokenizer.encode(rendered, add_special_tokens=isinstance(prompt, str))
        start = next(n for n in range(len(alone), 0, -1) if whole[:n] == alone[:n])
        assert score == stock(decoder.target, whole[:start], whole[start:])
        replaced += start < len(alone)
    assert replaced >= 2


def test_prompts_of_any_kind_keep_their_own_settings():
    decoder, tokenizer = words.plain_decoder("byte-level"), words.tokenizer("byte-level")
    quiet = {"chat_template_kwargs": {"enable_thinking": False}}
    plain, other = (
        tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False, **more)
        for more in ({}, quiet["chat_template_kwargs"])
    )
    pairs = [(CHAT, [9, 8]), (Request(CHAT, **quiet), (9, 8)), (torch.tensor(plain), torch.tensor([9, 8]))]
    expected = [stock(decoder.target, ids, [9, 8]) for ids in (plain, other, plain)]
    assert decoder.score(iter(pairs)) == expected
    assert decoder.score(pairs[:1], **quiet) == expected[1:2] and decoder.score([]) == []


@pytest.mark.parametrize(
    ("pairs", "settings", "message"),
    [
        (("ab", "cd"), {}, "pair 0: expected .prompt, continuation."),
        ([("a", "b"), ("a", "c"), ("", "b")], {}, "prompt 2: it is empty"),
        ([("a", "b"), ("a", "")], {}, "continuation 1 is empty"),
        ([("a", [9999])], {}, "continuation 0 has the token id 9999"),
        ([("a", ["b"])], {}, "continuation 0 must be a string or a list of token ids"),
        ([("a", "\ud800")], {}, "surrogates"),
        ([("a", "red " * 10**5)], {}, "do not fit"),
        ([("a", "b")], {"temperature": 2}, "and not temperature"),
    ],
)
def test_bad_pairs_are_refused(pairs, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        words.plain_decoder("byte-level").score(pairs, **settings)


@pytest.mark.parametrize("kind", words.KINDS)
def test_labels_are_compared_whole_from_the_token_where_they_part(kind):
    decoder, tokenizer = words.plain_decoder(kind), words.tokenizer(kind)
    labels, prompt = ["green", "blue", "xyz", "don't"], "red the "
    wholes = [tokenizer.encode(prompt + label) for label in labels]
    assert len({whole[: len(alone := tokenizer.encode(prompt))] == alone for whole in wholes}) == 2
    totals = torch.tensor([sum(stock(decoder.target, ids[:1], ids[1:]).logprobs.expected) for ids in wholes])
    (result,) = decoder.generate([prompt], labels=labels, do_sample=True, max_new_tokens=1)
    assert list(result.label_probs) == labels
    assert list(map(math.log, result.label_probs.values())) == pytest.approx(totals.log_softmax(0), abs=1e-3)
    assert (result.text, result.finish_reason, result.message) == (labels[totals.argmax()], "stop", None)
    assert wholes[totals.argmax()][-len(result.token_ids) :] == result.token_ids


def test_a_label_gives_up_the_probability_of_those_that_it_begins():
    tokenizer, model = words.tokenizer("byte-level"), copy.deepcopy(words.plain_decoder("byte-level").target)
    model.lm_head.weight.data *= 0.3
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(len(tokenizer)))
    model.lm_head.bias.data[tokenizer.convert_tokens_to_ids(["1", "2"])] = 8
    labels, prompt = ["121", "1", "12", "2", "11"], tokenizer.encode("red")
    whole = {
        label: math.exp(sum(stock(model, prompt, tokenizer.encode(label)[1:]).logprobs.expected))
        for label in labels
    }
    left = whole | {"1": whole["1"] - whole["12"] - whole["11"], "12": whole["12"] - whole["121"]}
    assert left["1"] < 0.7 * whole["1"] and left["12"] < 0.9 * whole["12"]
    (result,) = make(model, None, tokenizer).generate(["red"], labels=labels)
    assert result.label_probs == pytest.approx({k: p / sum(left.values()) for k, p in left.items()}, rel=1e-3)


def test_labels_come_with_logprobs_and_a_message_and_give_way_to_a_requests_grammar():
    decoder = words.plain_decoder("byte-level")
    asked = {"top_logprobs": 2, "prompt_logprobs": True}
    labelled, chosen = decoder.generate([CHAT, Request(CHAT, choices=["x"])], labels=[" xyz", " qq"], **asked)
    assert (chosen.text, chosen.label_probs) == ("x", None)
    assert labelled.message == {"role": "assistant", "content": labelled.text}
    assert labelled.prompt_logprobs == pytest.approx(chosen.prompt_logprobs, abs=1e-4)
    assert labelled.logprobs == pytest.approx(decoder.score([(CHAT, labelled.text)])[0].logprobs, abs=1e-4)
    assert labelled.top_logprobs[0] == pytest.approx(chosen.top_logprobs[0], abs=1e-4)
    assert len(labelled.top_logprobs) == len(labelled.token_ids) > 1


@pytest.mark.eager
def test_a_round_of_labels_that_raises_is_run_again_and_one_that_is_aborted_has_no_answer():
    decoder, labels = words.plain_decoder("byte-level"), ["xyz", "abc"]
    model, fuse = copy.deepcopy(decoder.target), []

    def blow(*_):
        if fuse and fuse.pop():
            raise InterruptedError

    model.register_forward_hook(blow)
    with make(model, None, decoder.tokenizer).engine(labels=labels) as engine:
        engine.add("red")
        engine.abort(engine.add("blue"))
        fuse += [True, False]
        with pytest.raises(InterruptedError):
            engine.step()
        aborted, done = (update.result for update in engine.step())
    assert (aborted.finish_reason, aborted.text, aborted.label_probs) == ("abort", "", None)
    assert done.label_probs == pytest.approx(
        decoder.generate(["red"], labels=labels)[0].label_probs, rel=1e-3
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labels": "ab"}, "labels must be a list of strings"),
        ({"labels": []}, "at least one string"),
        ({"labels": ["a", "a"]}, "empty or repeated"),
        ({"labels": ["a", "a€"]}, "'a' and 'a€' have the same tokens"),
        ({"labels": ["a"], "regex": "a"}, "regex cannot be combined with labels"),
        ({"labels": ["a"], "stop_strings": "a"}, "labels cannot be combined with stop_strings"),
        ({"labels": ["a"], "sequence_bias": {(3,): 1.0}}, "labels cannot be combined with sequence_bias"),
        ({"labels": ["a"], "do_sample": True, "num_return_sequences": 2}, "with num_return_sequences"),
    ],
)
def test_bad_labels_are_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        words.plain_decoder("metaspace").generate(["red"], **settings)
