"""Through the hook, a caller's callbacks and streamer get what stock `generate` gives them."""

import copy
import random
import threading

import pytest
import torch
import transformers

from tests.decoding.models import PAD, TEXT_VOCAB, VOCAB, draft, prompts, target, tokenizer
from tests.decoding.support import PROMPTS, answers, every_layout, expected, left_padded, make

INPUTS = left_padded(PROMPTS)
WIDTH = INPUTS["input_ids"].shape[1]


class Callbacks:
    """Written for stock: they slice off the padded prompts, and keep a state for each row."""

    def __init__(self, seed, rows, width):
        self.log, self.draw, self.width, self.sums = [], random.Random(seed), width, [0] * rows

    def processor(self, ids, scores):
        self.log.append(("processor", ids.tolist(), scores.clone(), torch.is_inference_mode_enabled()))
        for row, new in enumerate(ids[:, self.width :].tolist()):
            self.sums[row] += sum(new)
            scores[row, self.sums[row] % 7 :: 7] -= 2
        return scores

    def allowed(self, row, ids):
        self.log.append(("allowed", row, ids.tolist()))
        return [token for token in range(VOCAB) if (token + row + len(ids[self.width :])) % 9]

    def criterion(self, ids, scores):
        self.log.append(("criterion", ids.tolist(), scores and len(scores)))
        return torch.tensor([self.draw.random() < 0.08 for _ in ids])

    def for_all(self, ids, scores):
        self.log.append(("for_all", ids.tolist()))
        return ids.shape[1] - self.width >= 9

    def put(self, ids):
        self.log.append(("put", ids.tolist()))

    def end(self):
        self.log.append(("end",))


def assert_as_stock(decoder, inputs, choose, seed=0):
    """Runs both with callbacks of their own, and compares the outputs and all that the callbacks saw."""
    runs = []
    for hook in ({"custom_generate": decoder}, {}):
        own = Callbacks(seed, 2 * len(inputs["input_ids"]), inputs["input_ids"].shape[1])
        output = decoder.target.generate(**inputs, **choose(own), **hook, return_dict_in_generate=True)
        runs.append([*own.log, (output.sequences.tolist(), *(output.scores or ()), *(output.logits or ()))])
    for ours, stock in zip(*runs, strict=True):
        for found, wanted in zip(ours, stock, strict=True):
            if isinstance(wanted, torch.Tensor):
                torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)
            else:
                assert found == wanted


@every_layout
def test_random_callbacks(layout):
    draw = random.Random(layout)
    decoders = [make(drafter=drafter, layout=layout) for drafter in ("model", "ngram")]
    for seed in range(6):
        inputs = left_padded(prompts([draw.randrange(1, 9) for _ in range(draw.randrange(1, 6))], seed=seed))
        kinds = draw.sample(["processor", "allowed", "criterion", "for_all", "streamer"], 3)
        extras = [
            {"eos_token_id": draw.sample(range(3, VOCAB), 4), "pad_token_id": draw.choice([PAD, 5])},
            {"output_scores": True, "output_logits": True},
            {"do_sample": True, "top_k": 1, "temperature": 0.7, "num_return_sequences": 2},
            {"suppress_tokens": [4, 9], "min_new_tokens": 3, "renormalize_logits": True},
        ]
        settings = {key: value for extra in extras if draw.random() < 0.6 for key, value in extra.items()}

        def choose(own, kinds=kinds, settings=settings):
            return settings | {
                "max_new_tokens": 10,
                "logits_processor": [own.processor] if "processor" in kinds else [],
                "prefix_allowed_tokens_fn": own.allowed if "allowed" in kinds else None,
                "stopping_criteria": [getattr(own, k) for k in ("criterion", "for_all") if k in kinds],
                "streamer": own if "streamer" in kinds else None,
            }

        assert_as_stock(decoders[seed % 2], inputs, choose, seed)
    assert decoders[0].stats.num_draft_tokens


def test_a_stock_class_that_the_caller_brings_gets_the_padded_batch():
    own = [transformers.NoRepeatNGramLogitsProcessor(1), transformers.MinLengthLogitsProcessor(WIDTH + 4, 7)]
    settings = {"logits_processor": own, "no_repeat_ngram_size": 3, "eos_token_id": 7, "output_scores": True}
    assert_as_stock(make(), INPUTS, lambda _: settings | {"max_new_tokens": 6})


@pytest.mark.parametrize(
    ("layout", "own"),
    [("aligned", []), ("ragged", [lambda ids, scores: scores])],
    ids=["alone", "a callback"],
)
def test_the_processors_that_generate_builds_see_each_row_without_its_padding(layout, own):
    inputs = left_padded(PROMPTS, pad=answers()[2][0])
    settings = {"repetition_penalty": 2.0, "no_repeat_ngram_size": 1, "forced_bos_token_id": 1}
    settings |= {"min_new_tokens": 8, "eos_token_id": 7, "max_new_tokens": 8}
    output = target().generate(
        **inputs, **settings, logits_processor=own, custom_generate=make(layout=layout)
    )
    assert output[:, WIDTH:].tolist() == expected(target(), PROMPTS, **settings)


def test_a_callback_does_not_change_seeded_samples():
    settings = {"do_sample": True, "top_p": 0.9, "seed": 3, "max_new_tokens": 8, "custom_generate": make()}
    beside = target().generate(**INPUTS, **settings, logits_processor=[lambda ids, scores: scores])
    assert torch.equal(beside, target().generate(**INPUTS, **settings))


def test_the_draft_still_pays_after_a_row_has_ended():
    decoder, settings = make(drafter=target()), {"max_new_tokens": 12, "eos_token_id": answers()[0][0]}
    assert_as_stock(decoder, INPUTS, lambda own: settings | {"stopping_criteria": [own.for_all]})
    assert decoder.stats.rounds <= 4


def test_a_streamer_gets_stocks_steps_and_costs_no_round():
    decoder, settings = make(), {"max_new_tokens": 12, "eos_token_id": answers()[1][4]}
    decoder.generate(PROMPTS, **settings)
    rounds = decoder.stats.rounds
    assert_as_stock(decoder, INPUTS, lambda own: settings | {"streamer": own})
    assert decoder.stats.rounds == rounds


def test_stop_strings_beside_a_callback_or_without_an_eos():
    words, model = tokenizer(), target(vocab_size=TEXT_VOCAB)
    decoder = make(model, draft(vocab_size=TEXT_VOCAB), words)
    inputs = words(["a", "longer", "third"], padding=True, return_tensors="pt")
    for extra in ({}, {"eos_token_id": 2, "logits_processor": [lambda ids, scores: scores]}):
        settings = {"max_new_tokens": 30, "stop_strings": list("abcdefghijklmnopqrstuvwxyz")} | extra
        stock = model.generate(**inputs, **settings, tokenizer=words)
        assert torch.equal(model.generate(**inputs, **settings, custom_generate=decoder), stock)


def test_a_text_streamer_is_read_in_another_thread_while_the_decoder_runs():
    words, model = tokenizer(), target(vocab_size=TEXT_VOCAB)
    inputs, texts = words("a b", return_tensors="pt"), []
    for hook in ({"custom_generate": make(model, draft(vocab_size=TEXT_VOCAB), words)}, {}):
        streamer = transformers.TextIteratorStreamer(words, skip_prompt=True, timeout=60)
        settings = {**inputs, **hook, "max_new_tokens": 20, "streamer": streamer}
        thread = threading.Thread(target=model.generate, kwargs=settings)
        thread.start()
        texts.append(list(streamer))
        thread.join()
    assert texts[0] == texts[1]


@pytest.mark.parametrize("error", [ValueError, RuntimeError, KeyboardInterrupt])
def test_a_streamer_is_fed_as_rounds_end_and_is_ended_on_an_error(error):
    own, decoder = Callbacks(0, 1, 0), make(drafter=None)
    settings = {"num_beams": 1, "guidance_scale": 2.0} if error is ValueError else {}

    def fail(module, args):
        if len(own.log) == 3:
            raise error

    with target().lm_head.register_forward_pre_hook(fail), pytest.raises(error):
        target().generate(**left_padded(PROMPTS[:1]), **settings, streamer=own, custom_generate=decoder)
    steps = [] if settings else [("put", [token]) for token in answers()[0][:2]]
    assert own.log == [("put", PROMPTS[:1]), *steps, ("end",)]


def test_a_batch_with_callbacks_that_cannot_run_as_one_is_refused():
    decoder = make(drafter=None, layout="aligned", kv_budget=2**16)
    inputs = left_padded(PROMPTS * 20)
    with pytest.raises(ValueError, match=r"callbacks.*kv_budget"):
        target().generate(**inputs, logits_processor=[lambda ids, scores: scores], custom_generate=decoder)


def test_a_deep_copy_shares_the_weights():
    decoder = make()
    settings = copy.deepcopy({"custom_generate": decoder, "max_new_tokens": 12})
    assert settings["custom_generate"].target is target()
    assert target().generate(**INPUTS, **settings)[:, WIDTH:].tolist() == answers()
