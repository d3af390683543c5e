"""Continuations, labels and prompts with images get the scores of one plain forward."""

import math

import pytest
import torch

from tests.decoding.support import every_layout
from tests.images.test_decoding import decoder_for
from tests.images.tiny import CHATS, FIRST, chat, processor, stock_logprobs, target

ENDINGS = ["a", "bcd", "bce f", "c"]


def encode(text):
    return processor("llava").tokenizer.encode(text, add_special_tokens=False)


@every_layout
@pytest.mark.parametrize("family", ["gemma3_outside", "qwen3_vl", "qwen3_5"])
def test_continuations_labels_and_prompts(family, layout):
    """Gemma's images see ahead and its placeholder has no logit. Qwen's move the later positions."""
    chats, decoder = CHATS[:4], decoder_for(family, "ngram", layout=layout)
    whole = [[stock_logprobs(family, one, encode(ending)) for ending in ENDINGS] for one in chats]
    wanted = [[each[-len(ending) :] for each, ending in zip(own, ENDINGS, strict=True)] for own in whole]

    scores = iter(decoder.score([(one, ending) for one in chats for ending in ENDINGS]))
    for logprobs in (logprobs for own in wanted for logprobs in own):
        assert next(scores).logprobs == pytest.approx(logprobs, abs=2e-3)

    for with_prompt in (False, True):
        results = decoder.generate(chats, labels=ENDINGS, prompt_logprobs=with_prompt)
        for result, own, (first, *_) in zip(results, wanted, whole, strict=True):
            shares = torch.tensor(list(map(sum, own))).log_softmax(0).tolist()
            assert list(map(math.log, result.label_probs.values())) == pytest.approx(shares, abs=4e-3)
            assert result.prompt_logprobs == (pytest.approx(first[:-1], abs=2e-3) if with_prompt else None)


def test_an_unreadable_image_is_named_by_its_pair(tmp_path, monkeypatch):
    decoder, path = decoder_for("llava", None), tmp_path / "page.png"
    pairs = [(CHATS[0], "a"), (CHATS[0], "b"), (chat(path), "a")]
    with pytest.raises(ValueError, match=r"prompt 2: the image .*page\.png cannot be read"):
        decoder.score(pairs)

    FIRST.rotate(90).save(path)
    monkeypatch.setattr("batchspec.requests.images._PROMPTS_WITH_PIXELS", 0)
    decoder.score(pairs[:1])  # after which no probe runs the encoder
    with (
        target("llava").model.vision_tower.register_forward_hook(lambda *_: path.unlink(missing_ok=True)),
        pytest.raises(ValueError, match=r"prompt 2: its images cannot be encoded: .*page\.png"),
    ):
        decoder.score(pairs)


def test_a_repetition_penalty_needs_the_placeholder_in_the_vocabulary():
    with pytest.raises(ValueError, match="under a repetition penalty, it has the token id 64"):
        decoder_for("gemma3_outside", None).generate(CHATS[:1], repetition_penalty=1.2)
