"""`generate(custom_generate=decoder)` and pipelines return what they return without it."""

import pytest
import torch
import transformers
from transformers import DynamicCache, StoppingCriteriaList

from tests.decoding.models import PAD, TEXT_VOCAB, build, draft, target, tokenizer, tokens
from tests.decoding.support import PROMPTS, answers, every_layout, forwards, in_two_modes, left_padded, make

INPUTS = left_padded(PROMPTS)
WIDTH = INPUTS["input_ids"].shape[1]
DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def both(decoder, inputs=INPUTS, **settings):
    model = decoder.target
    return model.generate(**inputs, **settings, custom_generate=decoder), model.generate(**inputs, **settings)


def new_tokens(decoder, **settings):
    return decoder.target.generate(**INPUTS, **settings, custom_generate=decoder)[:, WIDTH:].tolist()


@in_two_modes
def test_a_padded_batch_whose_rows_end_at_different_times(mode):
    decoder = make(**mode)
    ours, stock = both(decoder, max_new_tokens=12, eos_token_id=[answers()[0][2], answers()[1][5]])
    assert torch.equal(ours, stock)
    assert (ours[:, -1] == PAD).any()
    assert decoder.stats.num_accepted_draft_tokens


@pytest.mark.parametrize(
    ("inputs", "settings"),
    [
        (left_padded(PROMPTS[:1]), {"max_new_tokens": 5}),
        ({"inputs": torch.tensor([[3, 4], [5, 6]])}, {"max_new_tokens": 5}),
        (INPUTS, {}),
        (INPUTS, {"max_length": 18}),
        (INPUTS, {"max_new_tokens": 3, "use_cache": False}),
        (INPUTS, {"max_new_tokens": 3, "cache_implementation": "static", "disable_compile": True}),
        (INPUTS, {"max_time": 1e-9}),
        (INPUTS, {"stopping_criteria": StoppingCriteriaList([transformers.MaxLengthCriteria(17)])}),
    ],
    ids=["one row", "no mask", "defaults", "max_length", "no cache", "static", "max_time", "a criterion"],
)
def test_ways_to_call_generate(inputs, settings):
    assert torch.equal(*both(make(), inputs, **settings))


@every_layout
@pytest.mark.parametrize(
    "settings", [{}, {"suppress_tokens": [5, 9]}, {"do_sample": True, "top_k": 1}], ids=str
)
def test_scores_and_logits(layout, settings):
    ours, stock = both(make(layout=layout), max_new_tokens=7, **DETAILS, **settings)
    assert type(ours) is type(stock)
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.scores, stock.scores, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.logits, stock.logits, atol=1e-4, rtol=0)


def test_scores_run_to_the_end_of_the_longest_row():
    ours, stock = both(make(), max_new_tokens=9, eos_token_id=answers()[0][2], **DETAILS)
    found, wanted = (
        target().compute_transition_scores(o.sequences, o.scores, normalize_logits=True)
        for o in (ours, stock)
    )
    live = stock.sequences[:, WIDTH:] != PAD
    assert not live.all()
    torch.testing.assert_close(found[live], wanted[live], atol=1e-4, rtol=0)


def test_a_dict_holds_only_what_was_asked_for():
    ours, stock = both(make(), max_new_tokens=2, return_dict_in_generate=True)
    assert list(ours) == ["sequences"]
    assert torch.equal(ours.sequences, stock.sequences)


def test_the_callers_criteria_and_allowed_tokens():
    settings = {
        "prefix_allowed_tokens_fn": lambda row, ids: list(range(10 * row + 3, 10 * row + 13)),
        "stopping_criteria": StoppingCriteriaList([lambda ids, scores: ids[:, -1] % 4 == 0]),
    }
    assert torch.equal(*both(make(), max_new_tokens=8, eos_token_id=2, **settings))


def test_a_setting_of_the_model_that_the_caller_unsets_stays_unset():
    model = build()
    model.generation_config.update(repetition_penalty=3.0, eos_token_id=answers()[0][1], max_time=1e-9)
    unset = dict.fromkeys(("repetition_penalty", "eos_token_id", "max_time"))
    assert new_tokens(make(model), max_new_tokens=12, **unset) == answers()
    ours, stock = both(make(), max_new_tokens=1, do_sample=True, top_k=None, **DETAILS)
    torch.testing.assert_close(ours.scores, stock.scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", [3, [5, 4, 3, 2, 1]])
def test_seeded_samples_are_those_of_the_decoder(seed):
    decoder = make()
    settings = {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2, "max_new_tokens": 6, "seed": seed}
    out = target().generate(**INPUTS, **settings, custom_generate=decoder)
    assert torch.equal(out[:, :WIDTH], INPUTS["input_ids"].repeat_interleave(2, 0))
    assert out[:, WIDTH:].tolist() == tokens(decoder.generate(PROMPTS, **settings))


def test_unseeded_samples_follow_the_global_seed():
    found = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        found.append(new_tokens(make(), do_sample=True, max_new_tokens=4))
    assert found[0] == found[1] != found[2]


def text_decoder(**options):
    return make(target(vocab_size=TEXT_VOCAB), draft(vocab_size=TEXT_VOCAB), tokenizer(), **options)


def test_stop_strings():
    decoder, inputs = text_decoder(), tokenizer()(["a", "longer"], padding=True, return_tensors="pt")
    settings = {"max_new_tokens": 30, "eos_token_id": 2, "stop_strings": list("abcdefghijklmnopqrstuvwxyz")}
    stock = decoder.target.generate(**inputs, **settings, tokenizer=tokenizer())
    assert torch.equal(decoder.target.generate(**inputs, **settings, custom_generate=decoder), stock)
    assert (stock[:, -1] == PAD).any()


@every_layout
@pytest.mark.parametrize("chat", [False, True])
def test_a_pipeline(layout, chat):
    decoder, texts = text_decoder(layout=layout), ["a", "a longer one", "é", "four", "and five"]
    rows = [[{"role": "user", "content": text}] for text in texts] if chat else texts
    pipe = transformers.pipeline("text-generation", decoder.target, tokenizer=tokenizer(), device="cpu")
    settings = {"max_new_tokens": 6, "do_sample": False}
    assert pipe(rows, batch_size=4, custom_generate=decoder, **settings) == pipe(rows, **settings)
    assert decoder.stats.rounds


def filled_cache():
    return target()(INPUTS["input_ids"][:, :1], use_cache=True).past_key_values


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_beams", lambda: 2),
        ("output_hidden_states", lambda: True),
        ("guidance_scale", lambda: 2.0),
        ("position_ids", lambda: torch.ones_like(INPUTS["input_ids"])),
        ("inputs_embeds", lambda: torch.zeros(5, WIDTH, 32)),
        ("past_key_values", filled_cache),
    ],
)
def test_what_cannot_be_honoured_is_named(name, value):
    decoder, settings = make(), {name: value()}
    with (
        forwards(target()) as seen,
        pytest.raises(ValueError, match=name.replace("past_key_values", "holds")),
    ):
        new_tokens(decoder, max_new_tokens=2, **settings)
    assert not seen


@pytest.mark.parametrize("name", ["token_type_ids", "mm_token_type_ids", "pixel_values", "image_grid_thw"])
def test_the_inputs_of_a_multimodal_model_pass_only_for_text(name, monkeypatch):
    monkeypatch.setattr(type(target()), "_validate_model_kwargs", lambda *_: None)
    decoder, zeros = make(drafter=None), torch.zeros_like(INPUTS["input_ids"])
    if "type" in name:
        assert new_tokens(decoder, max_new_tokens=1, **{name: zeros}) == [row[:1] for row in answers()]
    refusal = "cannot be given images" if name == "pixel_values" else f"input {name} is not supported"
    with pytest.raises(ValueError, match=refusal):
        new_tokens(decoder, max_new_tokens=1, **{name: zeros + 1})


@pytest.mark.parametrize(("stored", "meant"), [(-1, 0), (20.0, 20)])
@pytest.mark.parametrize("do_sample", [False, True])
def test_a_checkpoints_way_of_spelling_top_k(stored, meant, do_sample):
    model, settings = build(), {"do_sample": do_sample, "seed": 0, "max_new_tokens": 4}
    model.generation_config.top_k = stored
    decoder = make(model, None)
    wanted = tokens(decoder.generate(PROMPTS, top_k=meant, **settings))
    assert tokens(decoder.generate(PROMPTS, **settings)) == wanted
    if not do_sample:  # with sampling, `generate` itself refuses it before the hook is called
        assert new_tokens(decoder, **settings) == wanted


def test_an_empty_cache_is_accepted():
    assert new_tokens(make(), max_new_tokens=12, past_key_values=DynamicCache()) == answers()


def test_the_decoder_of_another_model_is_refused():
    with pytest.raises(ValueError, match="another target"):
        draft().generate(**INPUTS, custom_generate=make())
