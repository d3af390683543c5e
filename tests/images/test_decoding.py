"""Chats with images give stock's tokens, however they are batched and drafted."""

import contextlib
import functools
import gc
import weakref
from collections import Counter

import pytest
import torch
from transformers import pipeline

from batchspec import Decoder, Request, UnsupportedModelError, load_draft
from batchspec.compare import compare
from batchspec.drafters.views import ViewProposer
from batchspec.model.vision import Vision
from batchspec.requests.chat import Chat
from tests.decoding import models
from tests.decoding.models import perturbed, tokens
from tests.decoding.support import Scripted, every_layout, make
from tests.heads import oracles
from tests.host_work import counting_replays, one_round
from tests.images.tiny import (
    CHATS,
    FIRST,
    IMAGE,
    SECOND,
    TALL,
    build,
    chat,
    inputs,
    oracle,
    picture,
    processor,
    stock_logprobs,
    target,
)

NEW = {"max_new_tokens": 6}
NAMED = ("smolvlm", "llava", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "mistral3")


@functools.cache
def answers(family):
    found = oracle(family, CHATS, **NEW)
    assert found[0] != found[2], "the image must matter"
    return found


def decoder_for(family, drafter="scripted", **options):
    if drafter == "scripted":
        drafter = Scripted(answers(family), lambda row: (row.index + len(row.tokens)) % 4)
    return make(target(family), drafter, processor(family), **options)


def run(engine, prompts=()):
    """Adds the prompts, and gives the results of all that the engine has, in order."""
    results = {}
    for prompt in prompts:
        engine.add(prompt)
    while engine.num_unfinished:
        results |= {update.index: update.result for update in engine.step() if update.result}
    return [results[index] for index in sorted(results)]


@pytest.fixture
def encoded(monkeypatch):
    """The model of each run of an encoder, but for a probe's."""
    found, encode = [], Vision.encode
    monkeypatch.setattr(
        Vision, "encode", lambda self, given: found.append(self.module) or encode(self, given)
    )
    return found


@pytest.mark.oldest
@every_layout
@pytest.mark.parametrize("family", NAMED)
def test_families_as_chats_and_through_the_hook(family, layout):
    decoder = decoder_for(family, layout=layout)
    assert tokens(decoder.generate(CHATS, **NEW)) == answers(family)
    assert 0 < decoder.stats.draft_acceptance_rate < 1 and decoder.stats.stage_seconds["encode"] > 0
    batch, rows = inputs(family, CHATS[:3]), target(family)
    found = rows.generate(**batch, **NEW, custom_generate=make(rows, "ngram", layout=layout))
    assert found[:, batch["input_ids"].shape[1] :].tolist() == answers(family)[:3]


@every_layout
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_images_across_chunks_and_pages_and_in_scored_prompts(family, layout):
    """A chunk ends at 512 tokens, and a page at 448: one cuts the last image, and one the first."""
    long = chat("a" * 438, FIRST, "b" * 44, TALL, "?")
    rows = [long, chat("a" * 438, FIRST, "b" * 44, SECOND, "?"), long]
    decoder = decoder_for(family, "ngram", layout=layout)
    wanted = oracle(family, rows[:2], **NEW)
    assert tokens(decoder.generate(rows, **NEW)) == wanted + wanted[:1]
    (scored,) = decoder.generate([long], prompt_logprobs=True, max_new_tokens=1)
    assert scored.prompt_logprobs == pytest.approx(stock_logprobs(family, long), abs=2e-3)


@pytest.mark.parametrize("family", ["llava", "smolvlm", "gemma3"])
def test_rows_share_the_prefix_of_the_same_image_and_of_no_other(family, encoded):
    def shared(*rows):
        encoded.clear()
        assert tokens(decoder.generate(rows, **NEW)) == oracle(family, rows, **NEW)
        return decoder.stats.num_cached_prompt_tokens, len(encoded)

    decoder = decoder_for(family, None)
    ids = inputs(family, [chat("look: ", FIRST)])["input_ids"][0].tolist()
    image = target(family).config.image_token_id
    before, through = ids.index(image), len(ids) - ids[::-1].index(image)
    count, encodings = shared(chat("look: ", FIRST, "one"), chat("look: ", FIRST.copy(), "two"))
    assert count >= through and encodings == 1
    assert shared(chat("look: ", FIRST, "one"), chat("look: ", SECOND, "one")) == (before, 2)
    count, encodings = shared(chat("look: ", FIRST, ".", SECOND), chat("look: ", FIRST, ".", picture(4)))
    assert through <= count < 2 * through - before and encodings == 2


@pytest.mark.oldest
def test_images_kwargs_reach_the_processor_and_part_prefixes():
    options = [{}, {"do_normalize": False}, {"do_image_splitting": False}]
    decoder, row = decoder_for("smolvlm", None), chat("a long start: ", FIRST, SECOND, "?")
    found = decoder.generate([Request(row, images_kwargs=each) for each in options], **NEW)
    wanted = [oracle("smolvlm", [row], processing=each, **NEW)[0] for each in options]
    assert tokens(found) == wanted and len(set(map(tuple, wanted))) == 3


@pytest.mark.oldest
def test_the_templates_variables_cannot_name_an_image(tmp_path):
    SECOND.save(path := tmp_path / "other.png")
    variables = {"images": [str(path)], "processor_kwargs": {"images": [str(path)]}}
    with pytest.warns(UserWarning, match="has no effect"):
        found = decoder_for("llava", None).generate(CHATS[:1], chat_template_kwargs=variables, **NEW)
    assert tokens(found) == answers("llava")[:1]


def test_text_that_spells_a_placeholder_fails_its_own_row():
    with decoder_for("gemma3", perturbed(target("gemma3"))).engine(**NEW) as engine:
        results = run(engine, [CHATS[0], chat(FIRST, "is <image> a token?"), CHATS[2]])
    assert "its images cannot be encoded" in results[1].error
    assert tokens(results[::2]) == answers("gemma3")[:3:2]


def test_a_target_that_drafts_for_itself_encodes_once(encoded):
    decoder = decoder_for("llava", "self", layout="aligned")
    assert tokens(decoder.generate(CHATS[:1], **NEW)) == answers("llava")[:1]
    assert len(encoded) == 1 and decoder.stats.num_draft_tokens


def test_compare_refuses_images():
    with pytest.raises(ValueError, match="prompt 1 has an image"):
        compare(decoder_for("llava", None), CHATS[1:3], 2)


def test_equal_bytes_of_another_shape_are_another_image():
    wide, tall = picture(5, (32, 16)), picture(5, (16, 32))
    assert wide.tobytes() == tall.tobytes()
    rows = [chat("look: ", image, "what is it?") for image in (wide, tall)]
    decoder = decoder_for("qwen2_5_vl", None)
    assert tokens(decoder.generate(rows, **NEW)) == oracle("qwen2_5_vl", rows, **NEW)
    assert decoder.stats.num_cached_prompt_tokens == len("u:look: ") + 1


@pytest.mark.parametrize(
    ("family", "layout"), [("llava", "ragged"), ("gemma3", "aligned"), ("qwen3_5", "ragged")]
)
def test_an_image_is_encoded_once_for_all_its_samples(family, layout, encoded):
    settings = {"do_sample": True, "seed": 1, "num_return_sequences": 5, **NEW}
    found = decoder_for(family, None, layout=layout, batch_size=2).generate(CHATS[:1], **settings)
    assert len(encoded) == 1 and len(set(map(tuple, tokens(found)))) > 1
    decoder, batch = make(target(family), None, layout=layout), inputs(family, CHATS[:1])
    hooked = target(family).generate(**batch, **settings, custom_generate=decoder)
    assert hooked[:, -6:].tolist() == tokens(found) and len(encoded) == 2


@pytest.mark.parametrize(
    ("family", "layout"), [("smolvlm", "ragged"), ("qwen3_vl", "aligned"), ("gemma3", "ragged")]
)
def test_a_vision_model_drafts_from_its_own_view_of_the_images(family, layout, encoded):
    twin = perturbed(target(family), noise=0)
    decoder = decoder_for(family, twin, layout=layout, draft_quantization=None)
    assert tokens(decoder.generate(CHATS, **NEW)) == answers(family)
    assert decoder.stats.draft_acceptance_rate == 1 and twin in encoded
    target(family).generate(**inputs(family, CHATS[:3]), **NEW, custom_generate=decoder)
    assert decoder.stats.draft_acceptance_rate == 1


@every_layout
def test_a_text_model_reads_the_prompt_without_its_images(layout):
    text, fed = models.build(max_position_embeddings=1024), []
    decoder = decoder_for("llava", text, layout=layout)
    with text.model.embed_tokens.register_forward_pre_hook(
        lambda _, args: fed.extend(args[0].flatten().tolist())
    ):
        assert tokens(decoder.generate(CHATS[:1], **NEW)) == answers("llava")[:1]
    words = [token for token in inputs("llava", CHATS[:1])["input_ids"][0].tolist() if token != IMAGE]
    assert fed[: len(words)] == words and decoder.stats.num_draft_tokens


def test_a_head_and_exact_sampling(tmp_path):
    model, settings = target("qwen3_vl"), {"do_sample": True, "seed": 2, "logprobs": True, **NEW}
    head = load_draft(oracles.assistant(tmp_path, models.target()).draft, model)
    drafted = decoder_for("qwen3_vl", head, exact=True)
    alone = decoder_for("qwen3_vl", None, exact=True, batch_size=1, prefix_sharing=False)
    assert drafted.generate(CHATS, **settings) == alone.generate(CHATS, **settings)
    assert drafted.stats.num_draft_tokens and drafted.stats.num_cached_prompt_tokens


def test_a_drafts_backlog_counts_its_encoder_until_that_has_run(monkeypatch):
    backlogs, propose = [], ViewProposer.propose

    def noting(self, rows, counts):
        backlogs.append(self.backlog(rows[0]))
        return propose(self, rows, counts)

    monkeypatch.setattr(ViewProposer, "propose", noting)
    decoder = decoder_for("llava", perturbed(target("llava")), num_draft_tokens=1)
    (result,) = decoder.generate(CHATS[:1], **NEW)
    assert backlogs[0] > result.num_prompt_tokens + 5 and max(backlogs[1:]) <= 2


@every_layout
def test_decoding_rounds_stay_on_their_graphs(layout):
    with counting_replays(counts := Counter(), "cpu"):
        decoder = decoder_for("qwen2_5_vl", layout=layout, cuda_graphs=True)
        assert tokens(decoder.generate(CHATS, **NEW)) == answers("qwen2_5_vl")
        with decoder.engine(**NEW) as engine:
            engine.add(CHATS[0])
            engine.step()
            work = one_round(engine, counts)
    assert work["replays"] - work["captures"] >= 0 and work["replays"] == 2
    assert work["captures"] or work["ops"] < 100


def test_pixels_and_embeddings_are_held_for_a_few_rows_however_many_wait(monkeypatch, tmp_path):
    alive, process, encode, most = weakref.WeakSet(), Chat.process, Vision.encode, 0

    class Tracked:
        def __init__(self, tensor):
            alive.add(self)
            tensor.tracked = self

    def tracked_process(*args):
        Tracked((found := process(*args))["pixel_values"])
        return found

    def tracked_encode(*args):
        Tracked(found := encode(*args))
        return found

    monkeypatch.setattr(Chat, "process", tracked_process)
    monkeypatch.setattr(Vision, "encode", tracked_encode)
    for i in range(24):
        picture(i).save(tmp_path / f"{i}.png")
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
        gc.disable()
        engine = stack.enter_context(decoder_for("llava", None).engine(max_new_tokens=2))
        for i in range(24):
            engine.add(chat(tmp_path / f"{i}.png"))
        while engine.num_unfinished:
            most = max(most, len(alive))
            engine.step()
        assert (most, len(alive)) == (8, 0)


@pytest.mark.oldest
def test_an_encoder_that_hooks_its_own_layers_leaves_the_callers_model_alone():
    """LLaVA's does so when it first runs, and a second set would make it read another layer."""
    model = build("llava")
    assert tokens(make(model, None, processor("llava")).generate(CHATS, **NEW)) == answers("llava")
    assert not any(module._forward_hooks for module in model.modules())


def test_a_reset_encodes_the_images_again():
    with decoder_for("qwen3_vl", None).engine(**NEW) as engine:
        engine.add(Request(CHATS[3]))
        found = []
        while engine.num_unfinished:
            found += engine.step()[0].token_ids
            engine.reset_prefix_cache()
    assert found == answers("qwen3_vl")[3]


@pytest.mark.oldest
def test_the_pipeline():
    pipe = pipeline("image-text-to-text", target("llava"), processor=processor("llava"), device="cpu")
    decoder, settings = make(target("llava"), "ngram"), {"do_sample": False, "max_new_tokens": 6}
    wanted = pipe(text=CHATS[0], generate_kwargs=dict(settings))
    assert pipe(text=CHATS[0], generate_kwargs=settings | {"custom_generate": decoder}) == wanted
    assert decoder.stats.rounds


def with_changed_text_model(change):
    """A LLaVA whose text model gets other keywords when there is an image."""
    model = build("llava")

    class Changed(type(model.model)):
        def forward(self, input_ids=None, pixel_values=None, **keywords):
            more = {} if pixel_values is None else change(input_ids)
            return super().forward(input_ids, pixel_values, **keywords | more)

    model.model.__class__ = Changed
    return model


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda ids: {"hints": ids}, "its text model also takes hints"),
        (lambda ids: {"attention_mask": torch.zeros(1, 1, *ids.shape[1:] * 2)}, "see later ones otherwise"),
        (
            lambda ids: {"position_ids": 3 * torch.arange(ids.shape[1])[None]},
            "with an image its logits differ",
        ),
    ],
)
def test_a_model_that_a_probe_cannot_reproduce_is_refused_for_images_alone(change, reason):
    decoder = Decoder(with_changed_text_model(change), None, processor("llava"))
    with pytest.raises(UnsupportedModelError, match=f"prompt 1: .* cannot be given images: .*{reason}"):
        decoder.generate([CHATS[1], CHATS[0]])
    assert tokens(decoder.generate(CHATS[1:2], **NEW)) == answers("llava")[1:2]


def test_images_need_a_model_and_a_processor_for_them():
    with pytest.raises(UnsupportedModelError, match="no token that stands for an image"):
        Decoder(models.target(), None, processor("llava")).generate(CHATS[:1])
    with pytest.raises(ValueError, match="images need the model's processor"):
        Decoder(target("llava"), None, processor("llava").tokenizer).generate(CHATS[:1])
