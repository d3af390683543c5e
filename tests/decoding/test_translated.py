"""Draft models whose tokenizers are not the target's."""

import functools
import random
import warnings

import pytest
import torch

import batchspec
from batchspec import Decoder
from batchspec.drafters.model import ModelProposer
from batchspec.drafters.translated import TranslatingProposer
from batchspec.drafters.vocabulary import UNSPELLABLE, Translation, Vocabulary
from batchspec.sampling.draft import Draft
from tests.decoding.models import TEXT_VOCAB, oracle, prompts, shuffled, target, tokenizer, tokens
from tests.decoding.support import assert_stock, every_layout, expected, make
from tests.requests import words

SAMPLED = {"do_sample": True, "temperature": 1.5, "top_k": 20, "seed": 3, "max_new_tokens": 12}
PAIRS = [("byte-level", "byte-fallback"), ("byte-fallback", "byte-level"), ("metaspace", "bytes")]


def tokenizer_of(kind):
    return tokenizer() if kind == "bytes" else words.tokenizer(kind)


@functools.cache
def vocabulary(kind):
    return Vocabulary(tokenizer_of(kind), len(tokenizer_of(kind)))


@pytest.mark.parametrize(("kind", "layout"), [("byte-level", "ragged"), ("byte-fallback", "aligned")])
def test_the_target_with_shuffled_ids_is_accepted_nearly_always(kind, layout):
    ours = words.tokenizer(kind)
    model, rows = target(vocab_size=len(ours)), prompts(vocab_size=len(ours))
    twin, theirs = shuffled(model, ours)
    decoder = make(model, twin, ours, draft_tokenizer=theirs, draft_quantization=None, layout=layout)
    assert_stock(decoder, rows)
    assert decoder.stats.draft_acceptance_rate > 0.95
    assert tokens(decoder.generate(rows, **SAMPLED)) == tokens(
        words.plain_decoder(kind).generate(rows, **SAMPLED)
    )
    assert decoder.stats.draft_acceptance_rate > 0.95


@pytest.mark.parametrize(("first", "second"), [*PAIRS, ("bytes", "byte-level")])
def test_a_translation_spells_the_same_bytes_wherever_the_text_is_cut(first, second):
    rng, source, destination = random.Random(0), vocabulary(first), vocabulary(second)
    translate, lengths = Translation(source, destination), [0, 0]
    for _ in range(100):
        text = " " + words.sentence(rng, 8)
        ids = tokenizer_of(first).encode(text, add_special_tokens=False)
        part = ids[rng.randrange(4) : rng.randrange(4, len(ids) + 4)]  # which may split characters
        assert b"".join(map(destination.data.get, translate(part))) == b"".join(map(source.data.get, part))
        lengths[0] += len(translate(ids))
        lengths[1] += len(tokenizer_of(second).encode(text, add_special_tokens=False))
    assert lengths[0] < 1.1 * lengths[1]  # so tokens were joined


def test_what_a_vocabulary_cannot_spell_is_marked():
    translate = Translation(vocabulary("bytes"), vocabulary("metaspace"))
    (letter,) = words.tokenizer("metaspace").convert_tokens_to_ids(["a"])
    assert translate([*tokenizer().encode("aü"), 9999]) == [1, letter, *[UNSPELLABLE] * 3]


@pytest.mark.parametrize(("first", "second"), PAIRS)
@pytest.mark.parametrize(
    ("family", "layout"), [("llama", "ragged"), ("llama", "aligned"), ("lfm2", "ragged")]
)
def test_the_draft_continues_the_rows_text_from_a_cache_that_is_right(
    first, second, family, layout, monkeypatch
):
    """A stale key in its cache would cost only speed, so no other test would show it."""
    ours, theirs, propose = tokenizer_of(first), tokenizer_of(second), ModelProposer.propose
    model, other = target(vocab_size=len(ours)), target(family, vocab_size=len(theirs))
    rows = [ours.encode(words.sentence(random.Random(seed), 3)) for seed in range(3)]
    answers, checked = expected(model, rows, max_new_tokens=6), []

    def watched(self, shadows, counts):
        proposed = propose(self, shadows, counts)
        for shadow, drafted in zip(shadows, proposed.lists(), strict=True):
            text = b"".join(map(vocabulary(second).data.get, shadow.tokens))
            whole = (rows[shadow.index] + answers[shadow.index])[: shadow.num_translated]
            assert text == b"".join(map(vocabulary(first).data.get, whole))
            fresh = other(torch.tensor([shadow.tokens + drafted])).logits[0, len(shadow.tokens) - 1 : -1]
            assert fresh.argmax(-1).tolist() == drafted
            checked.extend(drafted)
        return proposed

    monkeypatch.setattr(ModelProposer, "propose", watched)
    decoder = make(model, other, ours, draft_tokenizer=theirs, draft_quantization=None, layout=layout)
    assert tokens(decoder.generate(rows, max_new_tokens=6)) == answers and len(checked) > 15


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_a_draft_that_knows_the_text_proposes_the_targets_tokens(first, second, monkeypatch):
    ours, theirs = tokenizer_of(first), tokenizer_of(second)
    decoder = make(target(vocab_size=len(ours)), target(vocab_size=len(theirs)), ours, draft_tokenizer=theirs)
    ids, hits = ours.encode(" 日本 é red 🙂語です green the blue"), []
    spelled = [vocabulary(first).data[token] for token in ids]
    with decoder.engine() as engine:
        proposer = engine._core._loop.proposer
        assert isinstance(proposer, TranslatingProposer)
        for cut in range(1, len(ids)):
            rest = Translation(vocabulary("bytes"), vocabulary(second))(
                [vocabulary("bytes").spelled[bytes([byte])] for byte in b"".join(spelled[cut:])]
            )
            monkeypatch.setattr(proposer._model, "propose", lambda *_, rest=rest: Draft.of([rest]))
            (row,) = engine._core.add(batchspec.Request(ids[:cut], max_new_tokens=8))
            (drafted,) = proposer.propose([row], [50]).lists()
            assert b"".join(map(vocabulary(first).data.get, drafted)) == b"".join(spelled[cut:])
            hits.append(drafted[0] == ids[cut])
    assert sum(hits) > len(hits) / 2  # the longest token that fits is not always the one that BPE ends with


@every_layout
def test_the_translations_cache_counts_against_the_budget(layout):
    ours, rows = words.tokenizer("metaspace"), prompts((40, 50, 45), 150)
    model, other = target(vocab_size=len(ours)), target(vocab_size=TEXT_VOCAB)
    ample = make(model, other, ours, draft_tokenizer=tokenizer(), layout=layout)
    assert_stock(ample, rows)
    budget = int(0.6 * ample.stats.peak_kv_bytes)
    decoder = make(model, other, ours, draft_tokenizer=tokenizer(), layout=layout, kv_budget=budget)
    assert_stock(decoder, rows)
    assert decoder.stats.peak_kv_bytes <= budget


def test_saved_tokenizers_are_found_and_only_different_ones_translated(tmp_path):
    model = target(vocab_size=TEXT_VOCAB)
    saved = {"target": (model, tokenizer()), "other": shuffled(model, tokenizer())}
    for name, parts in saved.items():
        for part in parts:
            part.save_pretrained(tmp_path / name)
    options = {"dtype": "float64", "device": "cpu", "num_draft_tokens": 2}
    for name in saved:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "few drafts")
            decoder = Decoder.from_pretrained(tmp_path / "target", str(tmp_path / name), **options)
        wanted = oracle(decoder.target, [tokenizer()("hi")["input_ids"]], max_new_tokens=6)
        assert tokens(decoder.generate(["hi"], max_new_tokens=6)) == wanted
        assert decoder.target.dtype == torch.float64 and decoder.stats.draft_acceptance_rate == 1
        assert hasattr(decoder._parts.draft, "draft_tokenizer") == (name == "other")
    loaded = Decoder(decoder.target, batchspec.load_draft(tmp_path / "other", decoder.target))
    assert hasattr(loaded._parts.draft, "draft_tokenizer")


def test_a_warning_when_the_vocabularies_plainly_differ_and_no_tokenizer_tells_how():
    with pytest.warns(UserWarning, match="64 and 259.*draft_tokenizer"):
        decoder = make(drafter=target(vocab_size=TEXT_VOCAB))
    assert_stock(decoder)


@pytest.mark.parametrize(
    ("drafter", "ours", "message"),
    [("model", False, "target's tokenizer"), ("ngram", True, "draft model"), (None, True, "draft model")],
)
def test_a_draft_tokenizer_that_cannot_be_used_is_refused(drafter, ours, message):
    with pytest.raises(ValueError, match=message):
        make(None, drafter, tokenizer() if ours else None, draft_tokenizer=tokenizer())
