"""Rounds that replay graphs: real ones on a GPU, and their stand-in on the CPU."""

import copy
import functools
import itertools
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.multiprocessing.reductions import StorageWeakRef

from batchspec import Request, UnsupportedModelError, hf_private
from batchspec.cache import memory, ragged
from batchspec.model.probe.screen import why_not_grouped
from batchspec.runtime import eligibility
from batchspec.runtime.capture import CAPTURES
from batchspec.runtime.graphs import Graphs
from batchspec.runtime.step import Step
from tests.decoding.models import build, draft, oracle, prompts, target, tokens
from tests.decoding.support import (
    LAYOUTS,
    PROMPTS,
    Scripted,
    answers,
    assert_stock,
    every_layout,
    expected,
    in_two_modes,
    make,
    poison_new_memory,
    sampled,
)
from tests.host_work import counting_replays, decode_round, one_round
from tests.stand_in import StandIn

pytestmark = pytest.mark.filterwarnings("error:.*without CUDA graphs")
CPU = torch.device("cpu")
SAMPLED = {"do_sample": True, "temperature": 0.9, "top_p": 0.9, "seed": 3, "max_new_tokens": 12}


class Bench:
    """Makes decoders that must use graphs, and counts their captures and replays."""

    def __init__(self, device):
        self.device, self.counts = device, Counter()

    def place(self, model):
        return copy.deepcopy(model).to(self.device) if isinstance(model, torch.nn.Module) else model

    def make(self, model=None, drafter="model", **options):
        drafter = self.place(draft() if drafter == "model" else drafter)
        return make(self.place(model or target()), drafter, **{"cuda_graphs": True} | options)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def bench(request):
    made = Bench(request.param)
    with counting_replays(made.counts, made.device):
        yield made


@in_two_modes
def test_greedy_and_sampled_output_is_unchanged_and_graphs_serve_the_next_call(bench, mode, monkeypatch):
    poison_new_memory(monkeypatch)
    decoder = bench.make(**mode)
    assert_stock(decoder, model=target())
    assert 0 < decoder.stats.draft_acceptance_rate < 1
    assert bench.counts["captures"]
    bench.counts.clear()
    assert_stock(decoder, model=target())
    assert not bench.counts["captures"] and bench.counts["replays"] > 2 * decoder.stats.rounds

    plain = make(drafter=None, cuda_graphs=False)
    assert tokens(decoder.generate(PROMPTS, **SAMPLED)) == tokens(plain.generate(PROMPTS, **SAMPLED))


@every_layout
def test_rows_whose_settings_no_graph_can_hold(bench, layout):
    rows = [
        Request(PROMPTS[0], **SAMPLED),
        Request(PROMPTS[1], **SAMPLED | {"top_p": 0.5, "typical_p": 0.9}),
        Request(PROMPTS[2], repetition_penalty=1.5),
        PROMPTS[3],
    ]
    settings = {"max_new_tokens": 8, "logprobs": True}
    found = bench.make(layout=layout).generate(rows, **settings)
    wanted = make(drafter=None, cuda_graphs=False).generate(rows, **settings)
    assert tokens(found) == tokens(wanted)
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("gemma2", "ragged"), ("gpt2", "ragged"), ("mistral", "aligned"), ("gpt2", "aligned")],
)
def test_windows_and_position_tables_up_to_the_end_of_the_context(bench, family, layout):
    rows = prompts((240, 3, 100))
    decoder = bench.make(target(family), "ngram", layout=layout, cuda_graphs="auto")
    assert_stock(decoder, rows, target(family), max_new_tokens=17)
    assert bench.counts["replays"]


@sampled(layout=LAYOUTS, family=["qwen3_5_text", "mamba2", "lfm2"])
def test_recurrent_state_advances_once_however_often_a_step_runs(bench, family, layout, monkeypatch):
    """LFM2's journal is too short for a token and 7 drafts, so some of its rounds are not replayed."""
    poison_new_memory(monkeypatch)
    k = 7 if family == "lfm2" else 3
    options = {"layout": layout, "num_draft_tokens": k, "draft_quantization": None}
    decoder = bench.make(target(family), draft(family), **options)
    eager = make(target(family), draft(family), cuda_graphs=False, **options)
    assert_stock(eager)
    for _ in range(2):
        bench.counts.clear()
        assert_stock(decoder, model=target(family))
        assert decoder.stats.num_accepted_draft_tokens == eager.stats.num_accepted_draft_tokens
    assert bench.counts["replays"] and not bench.counts["captures"]


def test_an_aligned_row_that_sits_a_round_out_keeps_its_keys(bench, monkeypatch):
    poison_new_memory(monkeypatch)
    rows = prompts((3, 9, 1, 14, 6, 30, 2, 5))
    wanted = expected(target(), rows, max_new_tokens=24)
    drafter = Scripted(wanted, lambda row: (row.index + len(row.tokens)) % 4)
    decoder = bench.make(drafter=drafter, layout="aligned", batch_size=5, window=8)
    assert tokens(decoder.generate(rows, max_new_tokens=24)) == wanted


def test_exact_output_is_the_same_with_graphs_and_without(bench):
    settings = SAMPLED | {"logprobs": True, "max_new_tokens": 6}
    graphed, eager = bench.make(exact=True), bench.make(drafter=None, exact=True, cuda_graphs=False)
    assert graphed.generate(PROMPTS, **settings) == eager.generate(PROMPTS, **settings)


@sampled(layout=LAYOUTS, settings=[{}, {"do_sample": True, "top_p": 0.9, "logprobs": True}])
def test_a_decode_round_issues_few_ops_and_waits_once(bench, layout, settings):
    decoder = bench.make(layout=layout, num_draft_tokens=8, batch_size=4)
    work = decode_round(decoder, bench.counts, 4, **settings)
    assert work["ops"] <= 100 and (work["replays"], work["downloads"]) == (8 + 2, 1)


@sampled(layout=LAYOUTS, settings=[{}, {"do_sample": True, "top_p": 0.9, "logprobs": True}])
def test_a_round_without_graphs_waits_once_too(bench, layout, settings):
    work = decode_round(bench.make(layout=layout, cuda_graphs=False), bench.counts, 3, **settings)
    assert work["ops"] > 100 and (work["replays"], work["downloads"]) == (0, 1)


@every_layout
def test_the_round_that_admits_a_row_still_replays_for_the_others(bench, layout):
    with bench.make(drafter=None, layout=layout).engine(max_new_tokens=9) as engine:
        for prompt in prompts([30, 40]):
            engine.add(prompt)
            bench.counts.clear()
            engine.step()
            assert bench.counts["replays"] == 2 + (layout == "ragged")  # which replays the prompt too


@pytest.mark.parametrize("options", [{}, {"exact": True}], ids=list)
def test_prompts_replay_in_a_few_sizes_and_the_longest_in_chunks(bench, options, monkeypatch):
    poison_new_memory(monkeypatch)
    monkeypatch.setattr(ragged, "_MOST_PADDED", 128)
    eager, run = [], Graphs.run
    monkeypatch.setattr(
        Graphs, "run", lambda *args: eager.extend([args[1]] * (args[1].key is None)) or run(*args)
    )
    decoder = bench.make(layout="ragged", batch_size=2, **options)
    for seed, lengths in enumerate([(100, 20, 40, 70, 200), (90, 25, 50, 80, 180)]):
        rows = prompts(lengths, seed=seed)
        rows[3][:30] = rows[0][:30]
        budgets = [2, 9, 2, 2, 2]  # so that the others are admitted one by one
        requests = [Request(row, max_new_tokens=n) for row, n in zip(rows, budgets, strict=True)]
        wanted = [row[:n] for row, n in zip(expected(target(), rows, max_new_tokens=9), budgets, strict=True)]
        assert tokens(decoder.generate(requests)) == wanted
        assert decoder.stats.num_cached_prompt_tokens == 30
        (graphs,) = decoder._parts._idle[0]._graphs.values()
        for name in ("target's prefill", "draft's prefill"):
            assert {key[0][0] for key in graphs.groups[name].graphs} <= {64, 128}
            assert graphs.groups[name].graphs
        assert not eager


def test_experts_that_copy_their_weights_for_each_token_read_prompts_eagerly(bench):
    """A graph would keep those copies' memory for good."""
    experts = build("qwen3_moe")
    experts.set_experts_implementation("batched_mm")
    decoder = bench.make(experts, None, layout="ragged")
    assert_stock(decoder, prompts([40]), experts, max_new_tokens=3)
    (graphs,) = decoder._parts._idle[0]._graphs.values()
    assert set(graphs.groups) == {"target", "sampler"}


def test_experts_that_would_change_their_kernel_in_a_capture_are_not_captured(bench, monkeypatch):
    """In fp32 they would copy their weights for each token at any size, which a check is too small to see."""
    experts = build("qwen3_moe")
    if hf_private.experts_name(experts.config) != "auto":
        pytest.skip("this transformers never chooses by size")
    if bench.device == "cpu":
        assert bench.make(experts, None)
        on_gpu = partial(SimpleNamespace, is_cuda=True, device=None)
        monkeypatch.setattr(eligibility, "why_not_grouped", lambda t: why_not_grouped(on_gpu(dtype=t.dtype)))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
        assert bench.make(copy.deepcopy(experts).bfloat16(), None)
    with pytest.raises(UnsupportedModelError, match="its experts copy offsets to the host"):
        bench.make(experts, None)


def test_a_prompt_that_cannot_be_captured_leaves_the_rounds_their_graphs(bench, monkeypatch):
    decoder, rows = bench.make(drafter=None, cuda_graphs="auto"), prompts([40, 3])
    capture, turns = CAPTURES[bench.device].capture, itertools.count()
    monkeypatch.setattr(
        CAPTURES[bench.device], "capture", lambda *given: (capture if next(turns) else out_of_memory)(*given)
    )
    with pytest.warns(UserWarning, match="the target's prefill runs without CUDA graphs"):
        assert_stock(decoder, rows, target())
    assert bench.counts["replays"] == 2 * decoder.stats.rounds
    monkeypatch.undo()


@sampled(layout=LAYOUTS, drafter=[None, "ngram", "model"])
def test_a_round_waits_once_whatever_its_draft_and_its_moves(bench, layout, drafter):
    decoder = bench.make(drafter=drafter, layout=layout, window=4)
    with decoder.engine(max_new_tokens=20) as engine:
        for prompt in PROMPTS[:4]:
            engine.add(prompt * 2)
        rounds = [one_round(engine, bench.counts) for _ in range(18)]
    assert decoder.stats.kv_bytes_moved or layout == "ragged"
    settled = [work for work in rounds[1:] if work["replays"] and not work["captures"]]
    assert {work["downloads"] for work in settled} == {1}


@every_layout
def test_changes_to_the_model_between_calls(bench, layout):
    model, rows = bench.place(target()), PROMPTS[:2]
    decoder, seen = make(model, None, layout=layout), []

    def check(replays=True):
        bench.counts.clear()
        seen.append(oracle(model, rows, max_new_tokens=5))
        assert tokens(decoder.generate(rows, max_new_tokens=5)) == seen[-1]
        assert bool(bench.counts["replays"]) == replays

    check()
    model.load_state_dict(build(seed=4).state_dict())
    check()
    assert not bench.counts["captures"]
    model.load_state_dict(bench.place(build(seed=5)).state_dict(), assign=True)
    check()
    with model.model.layers[1].mlp.register_forward_hook(lambda module, args, out: -9 * out):
        check(replays=False)
    model(torch.tensor([[3]], device=bench.device), output_hidden_states=True)  # it leaves idle hooks
    model.enable_input_require_grads()
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_alpha=64)
    adapted = get_peft_model(model, config)
    adapted.add_adapter("other", config)
    check()
    adapted.set_adapter("other")
    check()
    assert len(set(map(repr, seen))) == len(seen)


def test_weights_that_move_during_a_stream(bench):
    decoder = bench.make(drafter=None)
    updates = decoder.stream(PROMPTS[:1], max_new_tokens=12)
    found, old = [*next(updates).token_ids, *next(updates).token_ids], []
    for weight in decoder.target.parameters():
        old.append(weight.data)
        weight.data = weight.data.clone()
        old[-1].fill_(torch.nan)  # as if another tensor had taken its memory
    assert found + [token for update in updates for token in update.token_ids] == answers()[0]


def test_a_drafts_graphs_keep_a_replaced_weight_alive_and_follow_a_move_of_all(bench):
    decoder = bench.make()
    model, updates = decoder._parts.draft.source.module, decoder.stream(PROMPTS[:1], max_new_tokens=12)
    found, last = next(updates).token_ids, model.model.norm.weight
    memory = StorageWeakRef(last.untyped_storage())
    last.data = last.data.clone()
    found = found + next(updates).token_ids
    assert not memory.expired()
    model.double()
    assert found + [token for update in updates for token in update.token_ids] == answers()[0]


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"compile": True, "cuda_graphs": False}], ids=str)
@pytest.mark.filterwarnings("ignore:.*uncompiled while it has hooks")
def test_a_hook_that_is_added_during_a_stream(bench, options, monkeypatch):
    if bench.device == "cpu":  # the stand-in can record only what Dynamo traces
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    decoder = bench.make(drafter=None, **{"cuda_graphs": "auto"} | options)
    updates = decoder.stream(PROMPTS[:1], max_new_tokens=12)
    found = [token for _ in range(4) for token in next(updates).token_ids]
    assert found == answers()[0][:4] and bool(bench.counts["replays"]) == options.get("cuda_graphs", True)
    with decoder.target.model.layers[1].mlp.register_forward_hook(lambda module, args, out: -9 * out):
        wanted = oracle(decoder.target, [PROMPTS[0] + found], max_new_tokens=4)[0]
        assert [token for _ in range(4) for token in next(updates).token_ids] == wanted != answers()[0][4:8]


@every_layout
@pytest.mark.parametrize("large", [False, True])
def test_what_an_idle_decoder_keeps(bench, layout, large, monkeypatch):
    monkeypatch.setattr(memory, "IDLE_BYTES", 1000 if large else 10**9)
    decoder = bench.make(drafter=None, layout=layout)

    def held():
        return sum(kept.nbytes for space in decoder._parts._idle for kept in space._memory.values())

    for _ in range(2):
        assert_stock(decoder, model=target(), max_new_tokens=4)
        assert held() == (0 if large else decoder.stats.peak_kv_bytes)
        assert decoder._parts._idle[0].graph_bytes
    decoder.release_memory()
    assert not decoder._parts._idle
    assert_stock(decoder, model=target(), max_new_tokens=4)


def test_calls_at_the_same_time_have_graphs_of_their_own(bench):
    decoder = bench.make(drafter="ngram")
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda rows: decoder.generate(rows, max_new_tokens=12), (PROMPTS, PROMPTS[::-1]))
        assert list(map(tokens, found)) == [answers(), answers()[::-1]]


def test_a_model_that_reads_its_data_on_the_host_is_never_captured(bench, caplog):
    experts = build("qwen3_moe")
    experts.set_experts_implementation("eager")
    with pytest.raises(
        UnsupportedModelError, match=r"cuda_graphs=True cannot serve the target: .*(host|data)"
    ):
        bench.make(experts)
    assert_stock(bench.make(experts, None, cuda_graphs="auto"), model=experts, max_new_tokens=3)
    assert not bench.counts["captures"] and "without CUDA graphs" in caplog.text
    assert_stock(bench.make(drafter=experts, cuda_graphs="auto"), model=target(), max_new_tokens=3)
    assert bench.counts["replays"]


@pytest.mark.eager
def test_graphs_are_refused_where_there_are_none():
    with pytest.raises(
        UnsupportedModelError, match="cuda_graphs=True cannot serve the target: it is on the cpu"
    ):
        make(cuda_graphs=True)


def test_tensor_parallel_ranks_are_not_left_to_choose_k(monkeypatch):
    monkeypatch.setattr(type(target()), "tp_size", 2)
    with pytest.raises(ValueError, match="tensor parallelism needs a fixed num_draft_tokens"):
        make(num_draft_tokens="auto")
    assert_stock(make())


def out_of_memory(self, work):
    raise torch.OutOfMemoryError("no room")


@pytest.mark.parametrize(
    ("capture", "cause"), [(out_of_memory, "no room"), (lambda self, work: lambda: None, "other results")]
)
def test_a_bad_capture_costs_one_warning_and_no_token(bench, capture, cause, monkeypatch):
    monkeypatch.setattr(CAPTURES[bench.device], "capture", capture)
    decoder = bench.make(cuda_graphs="auto", batch_size=5)  # which graphs would pad to 6
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plain = make(drafter=None, cuda_graphs=False)
        assert tokens(decoder.generate(PROMPTS, **SAMPLED)) == tokens(plain.generate(PROMPTS, **SAMPLED))
        assert_stock(decoder, model=target())
        assert_stock(decoder, model=target())
    messages = [str(warning.message) for warning in caught if "graphs" in str(warning.message)]
    assert len(messages) == len(set(messages)) <= 3 and all(cause in message for message in messages)
    assert messages[0].startswith("the draft runs without CUDA graphs")
    with pytest.raises(UnsupportedModelError, match=cause):
        bench.make().generate(PROMPTS)
    monkeypatch.undo()


@pytest.mark.parametrize(
    ("work", "fault"),
    [
        (lambda x: x.sum().item(), "reads a value"),
        (lambda x: bool(x[0]), "reads a value"),
        (lambda x: x.tolist(), "reads a value"),
        (lambda x: x[x > 0], "shape depends"),
        (lambda x: torch.where(x > 0), "shape depends"),
        (lambda x: x + torch.tensor([1, 2]), "copies between"),
        (lambda x: x + torch.tensor(1.0, device=x.device), "copies between"),
    ],
)
@torch.inference_mode()
def test_the_stand_in_refuses_what_a_capture_would(work, fault):
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match=fault):
        StandIn(CPU).capture(lambda: work(x))


def test_the_stand_in_runs_no_python_and_notices_a_stale_address():
    state, out = {"factor": 2, "weight": torch.ones(3)}, torch.zeros(3)
    replay = StandIn(CPU).capture(lambda: out.copy_(state["weight"] * state["factor"]))
    state["factor"] = 5
    state["weight"] += 1
    replay()
    assert out.tolist() == [4, 4, 4]
    state["weight"] = torch.ones(3)
    with pytest.raises(RuntimeError, match="stale address"):
        replay()


def test_a_step_is_captured_again_when_its_memory_moves(bench):
    graphs = Graphs(torch.empty(0, device=bench.device).device, {})
    for value in (1, 2):
        table, version = torch.full((2,), value, device=bench.device), object()
        for plan in ([1, 2], [3, 4]):
            step = Step("sum", "key", lambda plan, table=table: (plan + table,), np.array(plan), version)
            assert graphs.run(step)[0].tolist() == [entry + value for entry in plan]
    assert bench.counts["captures"] == 2


def test_eager_attention_is_captured_in_the_aligned_layout(bench):
    """transformers 5.17 builds its mask from `torch.tensor(0.0, device=...)`."""
    model = target(attn_implementation="eager")
    assert_stock(bench.make(model, None, layout="aligned"), PROMPTS[:2], model, max_new_tokens=3)
    assert bench.counts["replays"]


def test_a_window_that_goes_by_the_width_of_the_cache_is_never_padded(bench):
    model, rows = build("gpt_neo", window_size=200, max_position_embeddings=1024), prompts([260])
    assert_stock(bench.make(model, None, cuda_graphs="auto"), rows, model, max_new_tokens=6)
    with pytest.raises(UnsupportedModelError, match="a mask of its own"):
        bench.make(model, None)


@pytest.mark.parametrize(("family", "layout"), [("llama", "ragged"), ("lfm2", "aligned")])
def test_reference_kernels_are_never_captured(bench, family, layout):
    with pytest.raises(UnsupportedModelError, match="reads lengths on the host"):
        bench.make(target(family), None, layout=layout, backend="reference")


def test_tf32_as_trainer_turns_it_on(bench):
    model = bench.place(target())
    decoder = make(model, None)
    decoder.generate(PROMPTS[:1], max_new_tokens=2)
    bench.counts.clear()
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        decoder.generate(PROMPTS[:1], max_new_tokens=2)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
    assert bench.counts["captures"]
