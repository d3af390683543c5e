"""Streams, and the text that they and results show."""

import itertools
from collections import defaultdict

import pytest

from batchspec import Request
from tests.decoding.models import BOS, EOS, TEXT_VOCAB, draft, oracle, target, tokenizer, tokens
from tests.decoding.support import (
    PROMPTS,
    Scripted,
    answers,
    every_layout,
    in_two_modes,
    make,
    sampled,
    two_modes,
)


def text_decoder(drafter=None, **options):
    return make(target(vocab_size=TEXT_VOCAB), drafter, tokenizer(), **options)


def forced(text, k, **settings):
    """The updates of an answer that is made to be `text` and then EOS, at k + 1 bytes a round."""
    answer = [*tokenizer()(text, add_special_tokens=False)["input_ids"], EOS]
    settings |= {"prefix_allowed_tokens_fn": lambda _, ids: [answer[len(ids) - 1]], "eos_token_id": EOS}
    decoder = text_decoder(Scripted([answer]), num_draft_tokens=k)
    return list(decoder.stream([[BOS]], max_new_tokens=99, **settings))


@sampled(mode=two_modes, settings=[{}, {"do_sample": True, "seed": 0, "num_return_sequences": 2}])
def test_updates_add_up_to_the_results(mode, settings):
    decoder, texts = text_decoder(draft(vocab_size=TEXT_VOCAB), **mode), ["a", "the second", "é", "four"]
    by_row = defaultdict(list)
    for update in decoder.stream(texts, max_new_tokens=12, **settings):
        by_row[update.index, update.sample].append(update)
    results = decoder.generate(texts, max_new_tokens=12, **settings)
    for key, result in zip(sorted(by_row), results, strict=True):
        updates = by_row[key]
        assert [update.result for update in updates] == [None] * (len(updates) - 1) + [result]
        assert [token for update in updates for token in update.token_ids] == result.token_ids
        assert "".join(update.text for update in updates) == result.text


def test_text_prompts_get_one_bos_and_text_results():
    decoder, ids = text_decoder(), tokenizer()("héllo")["input_ids"]
    (result,) = decoder.generate(["héllo"], max_new_tokens=8)
    assert (ids.count(BOS), result.num_prompt_tokens) == (1, len(ids))
    assert [result.token_ids] == oracle(decoder.target, [ids], max_new_tokens=8)
    assert result.text == tokenizer().decode(result.token_ids, skip_special_tokens=True)


def test_without_a_tokenizer_there_is_no_text():
    updates = list(make().stream(PROMPTS[:1], max_new_tokens=5))
    assert {update.text for update in updates} == {updates[-1].result.text} == {None}


@pytest.mark.parametrize("k", [0, 1, 4])
def test_a_character_is_never_split(k):
    text = "aé 日本 🙂🙂 , don't"
    pieces = [update.text for update in forced(text, k)]
    assert "".join(pieces) == text
    assert k or [piece for piece in pieces if piece] == list(text)


@pytest.mark.parametrize("k", [0, 1, 4])
@pytest.mark.parametrize(
    ("text", "stops", "shown"),
    [
        ("one EN two END three", ["END"], "one EN two "),
        ("xaaab tail", ["aab"], "xa"),
        ("one two three", ["three", "e tw"], "on"),
        ("xabcd", ["abcd", "bc"], "xa"),
        ("END at once", ["END"], ""),
        ("it ends in EN", ["END"], "it ends in EN"),
        ("日本語です", ["語で"], "日本"),
    ],
)
def test_no_text_is_shown_that_a_stop_string_removes(k, text, stops, shown):
    updates = forced(text, k, stop_strings=stops)
    result = updates[-1].result
    assert "".join(update.text for update in updates) == result.text == shown
    assert result.finish_reason == "stop"
    said = tokenizer().decode(result.token_ids)
    assert said.endswith((*stops, "</s>")) and ("</s>" in said) == (shown == text)


def test_held_back_text_is_shown_as_soon_as_it_is_safe():
    assert [update.text for update in forced("aENx", 0, stop_strings="END")] == ["a", "", "", "ENx", ""]


@in_two_modes
def test_prompts_are_read_only_as_places_free_up(mode):
    read = itertools.count()
    endless = (PROMPTS[next(read) % 5] for _ in itertools.count())
    updates = make(**mode).stream(endless, max_new_tokens=4)
    finished = list(itertools.islice((update for update in updates if update.result), 10))
    assert all(update.result.token_ids == answers()[update.index % 5][:4] for update in finished)
    assert next(read) <= 10 + 2 * 3


@every_layout
def test_streams_of_one_decoder_can_be_interleaved(layout):
    decoder, found = make(layout=layout), {}
    streams = [decoder.stream(rows, max_new_tokens=12) for rows in (PROMPTS, PROMPTS[::-1])]
    for pair in itertools.zip_longest(*streams):
        found |= {(n, u.index): u.result for n, u in enumerate(pair) if u and u.result}
    assert tokens(found[key] for key in sorted(found)) == answers() + answers()[::-1]


def test_a_bad_setting_is_raised_at_once_and_a_bad_prompt_when_it_is_reached():
    with pytest.raises(ValueError, match="num_beams"):
        make().stream(PROMPTS, num_beams=2)
    updates = make(batch_size=1, schedule="eqspec").stream(iter([Request([3], max_new_tokens=1), []]))
    assert next(updates).result
    with pytest.raises(ValueError, match="prompt 1: it is empty"):
        next(updates)
