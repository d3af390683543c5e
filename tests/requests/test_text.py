"""Text and stop strings, against the tokenizer on the whole row and against stock's criterion."""

import random
from types import SimpleNamespace

import pytest
import torch
from transformers import StopStringCriteria

from batchspec.requests.detokenizer import StopStrings, Updates, result_of
from batchspec.requests.stops import StopMatcher
from batchspec.sampling.sequence import Sequence
from tests.decoding.models import BOS, EOS
from tests.requests.words import KINDS, plain_decoder, sentence, tokenizer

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
    cuts = draw.sample(range(3, len(ids)), len(ids) - 3)
    cut = next(n for n in cuts if "�" not in words.backend_tokenizer.decode(ids[:n]))
    return ids[:cut], ids[cut:]


@every_kind
@pytest.mark.parametrize("skip", [True, False])
def test_prompt_and_answer_add_up_to_the_whole_text(kind, skip):
    words, draw = tokenizer(kind), random.Random(0)
    for _ in range(30):
        prompt, answer = random_row(words, draw)
        before, whole, alone = words.decode([prompt, prompt + answer, answer], skip_special_tokens=skip)
        assert before + play(words, prompt, answer, draw, skip_special_tokens=skip).text == whole
        assert play(words, prompt, answer, draw, skip_special_tokens=skip, opens_turn=True).text == alone


@every_kind
def test_any_ids_at_all_lose_no_valid_character(kind):
    words, draw = tokenizer(kind), random.Random(1)
    for _ in range(40):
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


def byte_ids(data):
    return tokenizer("byte-fallback").convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in data])


def random_bytes(draw, size):
    """Whole characters, parts of them, and bytes that are never valid."""
    parts = [b"\n", "é".encode(), "漢".encode(), "🙂".encode(), b"\xe6", b"\xf0\x9f", b"\xa2", b"\xff" * 15]
    return b"".join(draw.choices(parts, k=size))


def test_an_invalid_byte_spoils_no_other_and_hides_no_stop_string():
    words, draw = tokenizer("byte-fallback"), random.Random(4)
    stock = StopStringCriteria(words, stops := ("\né", "漢🙂"))
    for _ in range(40):
        data = random_bytes(draw, 12)
        ids, text = [BOS, *byte_ids(data)], data.decode(errors="surrogateescape")
        wanted = "".join("�" if "\udc80" <= character <= "\udcff" else character for character in text)
        assert play(words, ids[:1], ids[1:], draw).text == wanted
        cut = draw.randrange(1, len(ids) - 1)
        ends = [n for n in range(cut + 1, len(ids)) if data[: n - 1].endswith(tuple(map(str.encode, stops)))]
        assert not ends or stock(torch.tensor([ids[: ends[0]]]), None)
        assert play(words, ids[:cut], ids[cut:], draw, stops).token_ids == ids[cut : min(ends, default=None)]


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_a_prompt_that_ends_inside_a_character(kind):
    words, draw = tokenizer(kind), random.Random(5)
    ids, other = words("red 漢字")["input_ids"], words("red🙂")["input_ids"][len(words("red")["input_ids"]) :]
    for cut in (-5, -4):
        assert play(words, ids[:cut], other, draw).text == "🙂"
        assert play(words, ids[:cut], other, draw, ("d 🙂",)).finish_reason == "length"
        result = play(words, ids[:cut], ids[cut:], draw, ("d 漢",))
        assert (result.token_ids, result.text) == (ids[cut:-3], "")


@every_kind
def test_stop_strings_end_a_row_where_stocks_criterion_does(kind):
    words, draw, reasons = tokenizer(kind), random.Random(3), set()
    for stops in [("END",), ("\n", "e r"), ("</s>",), (" the", "本語"), ("🙂 ", ". ", "nb"), ("  ", "d,")]:
        stock = StopStringCriteria(words, stops)
        for _ in range(8):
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

    assert cost(1000) < 12 * cost(100)


def test_a_matcher_finds_each_end_and_each_start_of_its_stop_string():
    draw = random.Random(6)
    for _ in range(300):
        stop, text = "".join(draw.choices("ab", k=draw.randint(1, 6))), ""
        matcher = StopMatcher(stop)
        for _ in range(10):
            old, text = len(text), text + "".join(draw.choices("aabbc", k=draw.randrange(4)))
            assert matcher.feed(text[old:]) == (stop in text[max(old - len(stop) + 1, 0) :])
            assert matcher.matched == max(n for n in range(len(stop)) if text.endswith(stop[:n]))


def test_a_long_stop_string_is_read_only_as_far_as_the_text_matches_it():
    reads = []

    class Stop(str):
        def __getitem__(self, place):
            reads.append(place)
            return super().__getitem__(place)

    words = tokenizer("byte-level")
    ids = words("x" * 50 + "y")["input_ids"]
    assert play(words, ids[:9], ids[9:], random.Random(0), (Stop("x" * 100_000),)).text == "x" * 42 + "y"
    assert 0 < len(reads) < 20 * len(ids)


def test_stop_strings_do_not_read_the_vocabulary(monkeypatch):
    decoder = plain_decoder("byte-level")
    monkeypatch.setattr(type(decoder.tokenizer), "get_vocab", None)
    assert decoder.generate(["red"], stop_strings=["new"], max_new_tokens=2)[0].finish_reason == "length"


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_continuation_keeps_its_space_and_a_new_turn_has_none(kind):
    words = tokenizer(kind)
    decoder, blue = plain_decoder(kind), words.convert_tokens_to_ids("▁blue")
    chat = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "green"}]
    rows = ["red green", words("red green")["input_ids"], chat, chat[:1]]
    results = decoder.generate(rows, max_new_tokens=1, prefix_allowed_tokens_fn=lambda *_: [blue])
    assert [result.text for result in results] == [" blue", " blue", " blue", "blue"]


def test_special_tokens_are_shown_on_request():
    decoder = plain_decoder("byte-level")
    settings = {"eos_token_id": EOS, "prefix_allowed_tokens_fn": lambda *_: [EOS]}
    assert decoder.generate(["red"], **settings)[0].text == ""
    assert decoder.generate(["red"], skip_special_tokens=False, **settings)[0].text == "</s>"
