"""Text and stop strings, against the tokenizer on the whole row and against stock's criterion."""

import random
from types import SimpleNamespace

import pytest
import torch
from transformers import StopStringCriteria

from batchspec.requests.detokenizer import StopStrings, Updates, result_of
from batchspec.sampling.sequence import Sequence
from tests.decoding.models import BOS, EOS, target
from tests.decoding.support import make
from tests.requests.words import KINDS, sentence, tokenizer

every_kind = pytest.mark.parametrize("kind", KINDS)


def play(words, prompt, answer, draw, stops=(), **fields):
    """The result of a row that says `answer` a few tokens a round. Its updates must add up to it."""
    row = Sequence(0, list(prompt), len(prompt), len(prompt) + len(answer), stop_strings=stops, **fields)
    row.stop_checks = (StopStrings(words, stops, prompt),) if stops else ()
    describe, updates = Updates(words), []
    for token in answer:
        row.append(token)
        if not row.settle():
            break
        if draw.random() < 0.5:
            updates.append(describe(row))
    updates.append(describe(row))
    result = result_of(row, words)
    assert updates[-1].result == result
    assert "".join(update.text for update in updates) == result.text
    return result


def random_row(words, draw):
    """Valid text with special tokens in it, cut between two characters."""
    ids = words("the " + sentence(draw, 6) + draw.choice(["", "</s>"]) + sentence(draw, 9))["input_ids"]
    cut = draw.choice([n for n in range(3, len(ids)) if "�" not in words.decode(ids[:n])])
    return ids[:cut], ids[cut:]


@every_kind
@pytest.mark.parametrize("skip", [True, False])
def test_prompt_and_answer_add_up_to_the_whole_text(kind, skip):
    words, draw = tokenizer(kind), random.Random(0)
    for _ in range(100):
        prompt, answer = random_row(words, draw)
        before, whole, alone = words.decode([prompt, prompt + answer, answer], skip_special_tokens=skip)
        assert before + play(words, prompt, answer, draw, skip_special_tokens=skip).text == whole
        assert play(words, prompt, answer, draw, skip_special_tokens=skip, opens_turn=True).text == alone


@every_kind
def test_any_ids_at_all_lose_no_valid_character(kind):
    words, draw = tokenizer(kind), random.Random(1)
    for _ in range(100):
        answer = [draw.randrange(len(words) + 3) for _ in range(draw.choice([3, 80]))]
        text, whole = play(words, [BOS], answer, draw).text, words.decode(answer, skip_special_tokens=True)
        if kind == "byte-fallback":  # it gives up a whole run of bytes for one that is invalid
            left = iter(text)
            assert all(character in left for character in whole.replace("�", ""))
        else:
            assert text == whole


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_a_character_cut_by_either_end_of_the_answer(kind):
    words, draw = tokenizer(kind), random.Random(2)
    ids = words("red 漢字")["input_ids"]
    assert play(words, ids[:-6], ids[-6:-1], draw).text.rstrip("�") == "漢"
    assert play(words, ids[:-5], ids[-5:], draw).text == "漢字"


@every_kind
def test_stop_strings_end_a_row_where_stocks_criterion_does(kind):
    words, draw, reasons = tokenizer(kind), random.Random(3), set()
    for stops in [("END",), ("\n", "e r"), ("</s>",), (" the", "本語"), ("🙂 ", ". ", "nb"), ("  ", "d,")]:
        stock = StopStringCriteria(words, stops)
        for _ in range(25):
            prompt, answer = random_row(words, draw)
            ends = (n for n in range(1, len(answer)) if stock(torch.tensor([prompt + answer[:n]]), None))
            result = play(words, prompt, answer, draw, stops)
            assert result.token_ids == answer[: next(ends, None)]
            assert "</s>" in words.decode(answer) or not any(stop in result.text for stop in stops)
            reasons.add(result.finish_reason)
    assert reasons == {"stop", "length"}


def test_a_stop_string_that_begins_in_the_prompt_is_not_shown():
    words = tokenizer("byte-level")
    prompt, answer = words(["redE", "ND blue"], add_special_tokens=False)["input_ids"]
    result = play(words, prompt, answer, random.Random(0), ("END",))
    assert (result.text, result.finish_reason) == ("", "stop")


@every_kind
@pytest.mark.parametrize("filler", ["red 日本 ", "</s>", "�", " "])
def test_ten_times_the_tokens_cost_ten_times_the_decoding(kind, filler):
    words, sizes = tokenizer(kind), []

    def decode(ids, **options):
        sizes.append(len(ids))
        return words.backend_tokenizer.decode(ids, options["skip_special_tokens"])

    def cost(size):
        sizes.clear()
        ids = ((words(filler)["input_ids"][1:] or [EOS]) * size)[:size]
        play(SimpleNamespace(decode=decode), ids, ids, random.Random(0), ("never",))
        return sum(sizes)

    assert cost(2000) < 12 * cost(200)


def test_stop_strings_do_not_read_the_vocabulary(monkeypatch):
    words = tokenizer("byte-level")
    decoder = make(target(vocab_size=len(words)), None, words)
    monkeypatch.setattr(type(words), "get_vocab", None)
    assert decoder.generate(["red"], stop_strings=["new"], max_new_tokens=2)[0].finish_reason == "length"


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_continuation_keeps_its_space_and_a_new_turn_has_none(kind):
    words = tokenizer(kind)
    decoder, blue = make(target(vocab_size=len(words)), None, words), words.convert_tokens_to_ids("▁blue")
    chat = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "green"}]
    rows = ["red green", words("red green")["input_ids"], chat, chat[:1]]
    results = decoder.generate(rows, max_new_tokens=1, prefix_allowed_tokens_fn=lambda *_: [blue])
    assert [result.text for result in results] == [" blue", " blue", " blue", "blue"]


def test_special_tokens_are_shown_on_request():
    words = tokenizer("byte-level")
    decoder = make(target(vocab_size=len(words)), None, words)
    settings = {"eos_token_id": EOS, "prefix_allowed_tokens_fn": lambda *_: [EOS]}
    assert decoder.generate(["red"], **settings)[0].text == ""
    assert decoder.generate(["red"], skip_special_tokens=False, **settings)[0].text == "</s>"
