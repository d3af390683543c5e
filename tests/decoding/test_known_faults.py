"""Inputs that have broken other speculative decoders. Those about sampling are in `test_sampling`."""

import copy
import warnings

import pytest
import torch

from batchspec import Request
from tests.decoding.models import (
    BOS,
    EOS,
    PAD,
    TEXT_VOCAB,
    build,
    draft,
    oracle,
    prompts,
    target,
    tokenizer,
    tokens,
)
from tests.decoding.support import (
    LAYOUTS,
    MODES,
    PROMPTS,
    Scripted,
    answers,
    assert_stock,
    every_layout,
    expected,
    in_two_modes,
    make,
    sampled,
    two_modes,
)


@in_two_modes
def test_a_chat_prompt_that_contains_eos(mode):
    model = target(vocab_size=TEXT_VOCAB)
    turns = [{"role": role, "content": text} for role, text in (("user", "hi"), ("bot", "é"), ("user", "?"))]
    chats = [turns[:1], turns]
    ids = [tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    assert all(EOS in row and row.count(BOS) == 1 for row in ids)
    decoder = make(model, draft(vocab_size=TEXT_VOCAB), tokenizer(), **mode)
    results = decoder.generate([*chats, [5, EOS]], max_new_tokens=8, eos_token_id=EOS)
    assert tokens(results) == expected(model, [*ids, [5, EOS]], max_new_tokens=8, eos_token_id=EOS)
    assert [result.num_prompt_tokens for result in results] == [*map(len, ids), 2]
    assert all(len(answer) > 1 for answer in tokens(results))


@sampled(mode=two_modes, pad=[PAD, EOS])
def test_the_pad_id_anywhere_in_a_prompt(mode, pad):
    rows = [[pad], [pad, pad, 9], [7, pad, 8, pad, 9, 10], [11, 12, pad], [pad] * 5]
    assert_stock(make(**mode), rows, pad_token_id=pad, eos_token_id=EOS)


@in_two_modes
def test_eos_at_every_place_among_accepted_drafts(mode):
    firsts = [
        Request(prompt, eos_token_id=token)
        for prompt, row in zip(PROMPTS, answers(), strict=True)
        for token in row
    ]
    decoder = make(drafter=target(), num_draft_tokens=5, **mode)
    results = decoder.generate(firsts, max_new_tokens=12)
    wanted = [row[: row.index(token) + 1] for row in answers() for token in row]
    assert tokens(results) == wanted
    assert set(map(len, wanted)) >= set(range(1, 8))
    assert {result.finish_reason for result in results} == {"stop"}


@in_two_modes
def test_several_eos_ids(mode):
    results = assert_stock(make(**mode), eos_token_id=[answers()[0][2], answers()[1][5]])
    assert sum(result.finish_reason == "stop" for result in results) >= 2


@sampled(mode=MODES, k=[5, 1, 29, 0])
def test_a_full_acceptance_yields_one_token_more_than_the_draft(mode, k):
    decoder = make(drafter=target(), num_draft_tokens=k, **mode)
    assert_stock(decoder, PROMPTS[:3], max_new_tokens=30)
    assert decoder.stats.rounds == 30 / (k + 1)


@in_two_modes
def test_sorting_by_length_keeps_the_order_of_results(mode):
    decoder = make(sort_by_length=True, batch_size=1, **mode)
    assert_stock(decoder)
    started = dict.fromkeys(update.index for update in decoder.stream(iter(PROMPTS), max_new_tokens=1))
    assert [len(PROMPTS[index]) for index in started] == sorted(map(len, PROMPTS), reverse=True)


@in_two_modes
def test_a_prompt_over_1024_tokens(mode):
    long = {"max_position_embeddings": 2048}
    results = assert_stock(make(target(**long), draft(**long), **mode), prompts((4, 1100, 530)))
    assert results[1].num_prompt_tokens == 1100


@sampled(mode=two_modes, budget=[1, 2, 3])
def test_a_budget_shorter_than_the_draft(mode, budget):
    results = assert_stock(make(drafter=target(), num_draft_tokens=5, **mode), max_new_tokens=budget)
    assert {(len(result.token_ids), result.finish_reason) for result in results} == {(budget, "length")}


@in_two_modes
def test_a_stop_string_that_ends_at_every_place_among_accepted_drafts(mode):
    model, ids = copy.deepcopy(target(vocab_size=TEXT_VOCAB)), tokenizer()("tell")["input_ids"]
    letters = tokenizer()("abcdefghijklmnopqrstuvwxyz")["input_ids"][1:]
    model.generation_config.suppress_tokens = sorted(set(range(TEXT_VOCAB)) - set(letters))
    (answer,) = oracle(model, [ids], max_new_tokens=10)
    text = tokenizer().decode(answer)
    stops = [text[end - 2 : end] for end in range(2, 11)]
    decoder = make(model, Scripted([answer] * len(stops)), tokenizer(), num_draft_tokens=5, **mode)
    results = decoder.generate(
        [Request("tell", stop_strings=["##", stop]) for stop in stops], max_new_tokens=10
    )
    for stop, result in zip(stops, results, strict=True):
        assert result.token_ids == answer[: text.index(stop) + 2]
        assert (result.text, result.finish_reason) == (text[: text.index(stop)], "stop")
    stock = oracle(model, [ids], max_new_tokens=10, stop_strings=stops[3], tokenizer=tokenizer())
    assert [results[3].token_ids] == stock


@sampled(mode=two_modes, family=["mistral", "gemma3_text"])
def test_rejections_of_every_length_across_a_sliding_window(mode, family):
    wanted = expected(target(family), PROMPTS, max_new_tokens=20)
    drafter = Scripted(wanted, lambda row: (len(row.tokens) + row.index) % 6)
    assert_stock(make(target(family), drafter, num_draft_tokens=5, **mode), max_new_tokens=20)


@every_layout
@pytest.mark.parametrize(("ours", "theirs"), [(64, 72), (72, 64)])
def test_vocabularies_of_different_sizes(layout, ours, theirs):
    model, other = target(vocab_size=ours), copy.deepcopy(draft(vocab_size=ours))
    torch.manual_seed(0)
    other.resize_token_embeddings(theirs, mean_resizing=False)
    other.lm_head.weight.data[64:] = 2 * other.lm_head.weight.data[: theirs - 64]  # so that it prefers them
    rows = [*PROMPTS, [ours - 1] * 3]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "few drafts")
        decoder = make(model, other, layout=layout)
    results = assert_stock(decoder, rows)
    assert decoder.stats.num_accepted_draft_tokens
    assert max(map(max, tokens(results))) >= ours - 8
    settings = {"do_sample": True, "seed": 1, "max_new_tokens": 8}
    assert tokens(decoder.generate(rows, **settings)) == tokens(make(model, None).generate(rows, **settings))


@in_two_modes
def test_a_draft_whose_context_ends_before_or_during_a_request(mode):
    decoder = make(drafter=target("gpt2", max_position_embeddings=12), **mode)
    assert_stock(decoder)
    assert decoder.stats.num_draft_tokens


@in_two_modes
def test_a_repetition_penalty_does_not_see_padding(mode):
    # The pad id is a token that the shortest row wants, and would be penalised for.
    results = assert_stock(make(**mode), repetition_penalty=3.0, pad_token_id=answers()[2][0])
    assert tokens(results) != answers()


@sampled(layout=LAYOUTS, minimum=[1, 4, 7])
def test_a_minimum_length_counts_tokens(layout, minimum):
    model = build()
    model.lm_head.register_forward_hook(lambda module, args, logits: logits + 50 * (torch.arange(64) == EOS))
    settings = {"min_new_tokens": minimum, "eos_token_id": EOS}
    drafter = Scripted(expected(model, PROMPTS, max_new_tokens=12, **settings))
    results = assert_stock(make(model, drafter, layout=layout), **settings)
    assert {len(answer) for answer in tokens(results)} == {minimum + 1}
