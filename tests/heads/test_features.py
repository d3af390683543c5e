"""Each kind of head with the decoder's other features. The drafts must stay those of the head's oracle."""

import copy
import dataclasses
import random

import pytest
import torch

from batchspec import Decoder, UnsupportedModelError
from batchspec.cache.base import KVCache
from batchspec.model.rewrite import fusions
from batchspec.sampling.noise import derive
from specdec_kernels import gumbel_argmax
from tests.decoding.models import prompts, target, tokens
from tests.decoding.support import expected
from tests.heads import oracles
from tests.heads.support import PROMPTS, assert_drafts_as_oracle, decoder_for, oracle_logits, recording
from tests.stand_in import graphs_on_cpu


def pairs(name, *values):
    """Kinds of head beside values of one argument. EAGLE-3 and MTP share a proposer, so they take turns."""
    return pytest.mark.parametrize(("case", name), values, indirect=["case"], ids=str)


def each_proposer(chain):
    return pytest.mark.parametrize("case", ["dflash", chain], indirect=True)


@pairs(
    "options",
    ("dflash", {"layout": "aligned", "batch_size": 2}),
    ("dflash", {"schedule": "eqspec", "exact": True}),
    ("eagle3", {"layout": "aligned", "schedule": "eqspec"}),
    ("mtp", {"exact": True}),
)
def test_options(case, options):
    assert_drafts_as_oracle(case, decoder_for(case, **options), new_tokens=7)


@pytest.mark.filterwarnings("ignore:specdec_kernels")  # a CPU has the fused kernels' references only
@pairs("layout", ("dflash", "ragged"), ("eagle3", "aligned"), ("mtp", "ragged"))
def test_graphs(case, layout, monkeypatch):
    monkeypatch.setattr(fusions, "has_fused_kernels", lambda *_: layout == "ragged")  # as on a GPU
    model = copy.deepcopy(case.target)
    if case.draft == "mtp":
        model.set_experts_implementation("batched_mm")
    case = dataclasses.replace(case, target=model)
    with graphs_on_cpu():
        decoder = decoder_for(case, layout=layout, cuda_graphs=True)
        assert_drafts_as_oracle(case, decoder, PROMPTS[:3], new_tokens=7, logits=False)
    (graphs,) = decoder._parts._idle[0]._graphs.values()
    assert graphs.groups["draft"].graphs
    assert graphs.groups["draft's context"].graphs


def test_the_reference_attention_is_never_captured(tmp_path):
    case, options = oracles.assistant(tmp_path, target()), {"layout": "aligned", "backend": "reference"}
    with graphs_on_cpu():
        decoder = decoder_for(case, **options)
        assert_drafts_as_oracle(case, decoder, PROMPTS[:2], new_tokens=6)
        with pytest.raises(UnsupportedModelError, match="cannot serve the draft"):
            decoder_for(case, cuda_graphs=True, **options)
    (graphs,) = decoder._parts._idle[0]._graphs.values()
    assert set(graphs.groups) == {"target", "sampler"}


@pairs("layout", ("dflash", "ragged"), ("mtp", "aligned"))
def test_chunked_prefill_across_pages(case, layout, monkeypatch):
    def start(cache, start=KVCache.__post_init__):
        start(cache)
        cache._chunk = 25

    monkeypatch.setattr(KVCache, "__post_init__", start)
    assert_drafts_as_oracle(case, decoder_for(case, layout=layout), prompts((61, 2, 70)), new_tokens=6)


@pairs("batch_size", ("dflash", 1), ("eagle3", 4), ("mtp", 1))
def test_prefix_sharing(case, batch_size):
    """The rows part around a page's end, where an entry that looks a token ahead could be stale."""
    first, other = prompts((80, 80))
    rows = [first, *(first[:common] + other[common:] for common in (64, 65, 30))]
    decoder = decoder_for(case, batch_size=batch_size)
    assert_drafts_as_oracle(case, decoder, rows, new_tokens=5)
    assert decoder.stats.num_cached_prompt_tokens >= 63 + 64 + 29


@pytest.mark.eager
@each_proposer("eagle3")
def test_a_sampled_draft_gets_the_targets_noise(case):
    settings = {"max_new_tokens": 7, "do_sample": True, "temperature": 2.0, "top_k": 0, "seed": [5, 6, 7, 8]}
    answers = tokens(Decoder(case.target).generate(PROMPTS, **settings))
    with recording(answers) as drafted:
        assert tokens(decoder_for(case).generate(PROMPTS, **settings)) == answers
    assert any(found.tokens != found.logits.argmax(-1).tolist() for found in drafted)
    for found in drafted:
        logits = oracle_logits(case, found)
        keys = torch.tensor([derive(found.seed, found.done + i) for i in range(len(logits))])
        assert found.tokens == gumbel_argmax(logits / 2.0, keys, torch.zeros_like(keys).bool()).tolist()


@pytest.mark.eager
@each_proposer("mtp")
def test_its_cache_counts_against_the_budget(case):
    def needed(decoder):
        with pytest.raises(ValueError, match="kv_budget") as refusal:
            decoder.generate(PROMPTS[:1], max_new_tokens=30)
        return int(str(refusal.value).split("need ")[1].split()[0].replace(",", ""))

    budget = needed(decoder_for(case, kv_budget=1))
    assert budget > needed(Decoder(case.target, kv_budget=1))
    decoder = decoder_for(case, kv_budget=budget)
    assert_drafts_as_oracle(case, decoder, PROMPTS[:2], new_tokens=6)
    assert decoder.stats.peak_kv_bytes <= budget


def test_the_automatic_k_knows_the_costs(cases):
    block, chain = (
        decoder_for(cases(kind), num_draft_tokens="auto")._parts.lengths._cost for kind in ("dflash", "mtp")
    )
    assert (block.per_token, block.max_tokens) == (False, oracles.BLOCK - 1)
    assert chain.per_token and chain.max_tokens > 8
    assert 0 < block.share < 1 and 0 < chain.share < 1


@pytest.mark.eager
@each_proposer("eagle3")
def test_rows_come_and_go(case):
    """Each row gets a random k, so that rows also sit out drafts and must be current afterwards."""
    generator, rows = random.Random(0), prompts([1 + 5 * i % 17 for i in range(7)])
    answers, results = expected(case.target, rows, max_new_tokens=8), {}
    decoder = decoder_for(case, window=4)
    decoder._parts.lengths.choose = lambda rows, loop: [
        generator.randrange(min(4, row.remaining)) for row in rows
    ]
    with recording(answers) as drafted, decoder.engine(max_new_tokens=8) as engine:
        waiting = list(rows)
        while waiting or engine.num_unfinished:
            if waiting and generator.random() < 0.6:
                engine.add(waiting.pop(0))
            if generator.random() < 0.15:
                engine.abort(generator.randrange(len(rows)))
            results |= {update.index: update.result for update in engine.step() if update.result}
        proposer = engine._core._loop.proposer
        pool = proposer.caches[0]._pool
        assert len(pool.free) + len(pool.idle) == pool.total
        assert not getattr(proposer, "_last", None)
    assert {result.finish_reason for result in results.values()} == {"abort", "length"}
    for index, result in results.items():
        assert result.token_ids == answers[index][: len(result.token_ids)]
    assert drafted
    for found in drafted:
        torch.testing.assert_close(found.logits, oracle_logits(case, found), rtol=0, atol=5e-4)


def test_the_target_is_left_as_found_and_may_be_cast(case):
    model = copy.deepcopy(case.target)

    def state():
        return [(set(vars(part)), list(part._forward_hooks), part.training) for part in model.modules()]

    before, decoder = state(), decoder_for(dataclasses.replace(case, target=model))
    decoder.generate(PROMPTS, max_new_tokens=4)
    assert state() == before
    for cast, autocast in ((torch.float32, True), (torch.bfloat16, False)):
        model.to(cast)
        with torch.autocast("cpu", enabled=autocast):
            decoder.generate(PROMPTS, max_new_tokens=4)
        assert decoder.stats.num_draft_tokens


@pytest.mark.parametrize("family", ["opt", "bloom", "lfm2"])
def test_targets_whose_layers_are_not_llamas(family, tmp_path):
    case = oracles.assistant(tmp_path, target(family))
    assert_drafts_as_oracle(case, decoder_for(case), new_tokens=6)


@pytest.mark.eager
def test_on_a_cpu_a_head_runs_on_int8_layers(case):
    answers = expected(case.target, PROMPTS, max_new_tokens=5)
    with recording(answers) as drafted:
        assert (
            tokens(decoder_for(case, draft_quantization="auto").generate(PROMPTS, max_new_tokens=5))
            == answers
        )
        pairs = [(found.logits, oracle_logits(case, found)) for found in drafted]
    errors = torch.stack(
        [(ours - theirs).nan_to_num().norm() / theirs.nan_to_num(neginf=0).norm() for ours, theirs in pairs]
    )
    assert 1e-3 < errors.median() < 0.08
