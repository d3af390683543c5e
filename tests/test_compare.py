import json
import re
from dataclasses import replace

import pytest
import torch

import batchspec
from batchspec.compare import Mismatch, compare, first_difference, match, plain_generate
from batchspec.spelling import Spelling
from batchspec.tools.ranking import Ranking
from examples import demo
from tests import tiny_chat

PROMPTS = [[5, 0, 9, 3, 7, 7, 2], [0], [11, 12, 13], [40, 41], [8, 0, 0, 1, 99]]


def alone(model, prompt, count):
    ids = torch.tensor([prompt])
    out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return out[0, len(prompt) :].tolist()


@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_plain_batches_equal_each_prompt_alone(batch_size):
    model = tiny_chat.model()
    model.generation_config.eos_token_id = [0, alone(model, PROMPTS[2], 8)[2]]
    expected = [alone(model, prompt, 8) for prompt in PROMPTS]
    assert len(set(map(len, expected))) > 1
    assert plain_generate(model, PROMPTS, batch_size, 8) == expected


def test_match_counts_whole_outputs_and_shared_prefixes():
    expected = [[1, 2, 3, 4]] * 4
    actual = [[1, 2, 3, 4], [1, 9, 3, 4], [1, 2], [1, 2, 3, 4, 5]]
    assert list(map(first_difference, expected, actual)) == [None, 1, 2, 4]
    assert match(expected, actual) == (0.25, (1 + 0.25 + 0.5 + 1) / 4)


def test_every_kind_of_prompt_matches_and_nothing_of_the_callers_changes():
    target, tokenizer = tiny_chat.model(), tiny_chat.tokenizer()
    target.generation_config.do_sample = True
    before = target.generation_config.to_dict()
    options = {"batch_size": 2, "num_draft_tokens": 2, "draft_quantization": None}
    decoder = batchspec.Decoder(target, tiny_chat.model(), tokenizer, **options)
    prompts = ["some text", [{"role": "user", "content": "hi"}], [4, 5, 6]]

    comparison = compare(decoder, iter(prompts), 6, repeats=2)

    assert (comparison.exact_match, comparison.partial_match, comparison.mismatches) == (1, 1, [])
    direct = decoder.generate(prompts, max_new_tokens=6, do_sample=False)
    assert comparison.texts == [result.text for result in direct]
    assert "acceptance     100.0%" in comparison.report()
    saved = json.loads(comparison.to_json())
    assert saved["speedup"] == saved["tokens_per_second"] / saved["plain_tokens_per_second"]
    assert target.generation_config.to_dict() == before
    assert (tokenizer.padding_side, tokenizer.pad_token) == ("right", None)


def test_a_mismatch_is_located_and_given_its_margin(monkeypatch):
    target = tiny_chat.model()
    decoder = batchspec.Decoder(target, None, tokenizer := tiny_chat.tokenizer())
    prompt = PROMPTS[2]
    right = alone(target, prompt, 4)
    with torch.no_grad():
        best = target(torch.tensor([prompt + right[:2]])).logits[0, -1].topk(2)
    runner_up = int(best.indices[1])
    honest = target.generate

    def second_best_third_token(**inputs):
        sequences = honest(**inputs)
        sequences[1, len(prompt) + 2] = runner_up
        return sequences

    monkeypatch.setattr(target, "generate", second_best_third_token)
    comparison = compare(decoder, [prompt, PROMPTS[3]], 4)

    [found] = comparison.mismatches
    assert (found.index, found.position, found.plain_token, found.batchspec_token) == (
        0,
        2,
        runner_up,
        right[2],
    )
    assert found.logit_margin == pytest.approx(float(best.values[1] - best.values[0]), abs=1e-4)
    assert (comparison.exact_match, comparison.partial_match) == (0.5, 0.75)
    texts = [Spelling(tokenizer).name(token) for token in (runner_up, right[2])]
    line = "prompt 0, new token 2, after {!r}: generate has {!r}, batchspec has {!r}, logit margin"
    assert line.format(tokenizer.decode(right[:2]), *texts) in comparison.report()
    assert str(Mismatch(0, 1, 7, None, None)).endswith("generate has token 7, batchspec has no more")
    assert "no tokens were drafted" in comparison.report()


@pytest.mark.parametrize(
    ("prompts", "repeats", "error", "message"),
    [
        ([], 1, ValueError, "no prompts"),
        ("text", 1, TypeError, "not one str"),
        ([[1], batchspec.Request([2], max_new_tokens=2)], 1, ValueError, "prompt 1 has settings"),
        (PROMPTS, 0, ValueError, "repeats"),
        ([[1], [2], [9999]], 1, ValueError, "prompt 2"),
        ([[1], [2], "needs a tokenizer"], 1, ValueError, "prompt 2"),
    ],
)
def test_bad_arguments_are_refused(prompts, repeats, error, message):
    with pytest.raises(error, match=message):
        compare(batchspec.Decoder(tiny_chat.model(), None, batch_size=2), prompts, 4, repeats)


@pytest.mark.parametrize(
    ("drafts", "generate", "advice"),
    [
        (
            {"slow": (90, 5), "fast": (150, 5), "fair": (120, 9)},
            50,
            "Use --draft fast: it is 1.50x as fast as no draft.$",
        ),
        (
            {"barely": (103, 5), "lucky": (150, 0)},
            50,
            "Use no draft.* lucky seems 1.50x .* none of its tokens.* noise",
        ),
        ({"lucky": (200, 1), "fair": (120, 9)}, 50, "Use --draft fair.* lucky seems 2.00x .* only 1 of"),
        ({"fast": (150, 5)}, 300, "Use generate"),
        ({}, 50, "No draft was measured"),
    ],
)
def test_the_recommendation(drafts, generate, advice):
    plain = compare(batchspec.Decoder(tiny_chat.model(), None), PROMPTS[:1], 2)
    found = {None: replace(plain, tokens_per_second=100, plain_tokens_per_second=generate)}
    for name, (speed, accepted) in drafts.items():
        stats = batchspec.Stats(num_drafts=5, num_draft_tokens=10, num_accepted_draft_tokens=accepted)
        stats.num_generated_tokens = 40
        found[name] = replace(found[None], tokens_per_second=speed, stats=stats.to_dict())
    lines = Ranking(2, found=found).report().splitlines()
    assert re.match(advice, lines[-1])
    assert lines[4].split() == ["no", "draft", "100.0", f"{100 / generate:.2f}x", "-", "-"]


def test_both_sides_sample_at_a_temperature(monkeypatch):
    target, calls = tiny_chat.model(), []
    generate = target.generate
    monkeypatch.setattr(target, "generate", lambda **given: calls.append(given) or generate(**given))
    decoder = batchspec.Decoder(target, "ngram", tiny_chat.tokenizer())
    sampled = compare(decoder, PROMPTS, 4, temperature=3.0)
    assert {(call["do_sample"], call["temperature"]) for call in calls} == {(True, 3.0)}
    assert sampled.texts != compare(decoder, PROMPTS, 4).texts
    assert (sampled.exact_match, sampled.mismatches) == (None, None) and "match" not in sampled.report()


def test_the_demo_prints_text_acceptance_and_speed(tmp_path, capsys):
    name = tiny_chat.save(tmp_path)
    demo.main(["--target", name, "--draft", name, "--dtype", "float32", "--max-new-tokens", "6"])
    printed = capsys.readouterr().out
    for expected in (*demo.PROMPTS, "acceptance", "tok/s", "exact match    100.0%"):
        assert expected in printed
    assert re.findall(r"(\d) prompts, batch size (\d)", printed) == [("1", "1"), ("4", "4")]
