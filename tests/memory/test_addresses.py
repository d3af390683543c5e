"""A large cache's memory goes back to the driver between calls, and its graphs serve again."""

import ctypes
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from batchspec.cache import addresses, memory
from batchspec.cache.addresses import Block
from batchspec.cache.memory import Heads, Memory
from batchspec.engine import budget
from batchspec.runtime.workspace import Workspace
from batchspec.sampling.sampler import Sampler
from bench.host_work import counting_replays
from tests.decoding.models import prompts, target
from tests.decoding.support import PROMPTS, assert_stock, every_layout, make
from tests.heads import oracles
from tests.heads.support import decoder_for
from tests.kernels.cuda_host.build import run

pytestmark = pytest.mark.filterwarnings("error:.*without CUDA graphs")
CPU = torch.device("cpu")
HEADS = [Heads(2, 64, torch.bfloat16, CPU)] * 4  # a row of 16 columns takes 4 KiB, a quarter of a unit
OUT_OF_MEMORY, NOT_SUPPORTED = 2, 801
BUDGETS = {"ragged": (200_000, 280_000, 170_000, 80_000), "aligned": (400_000, 800_000, 300_000, 80_000)}
SHORT = {"prompts": PROMPTS[:3], "max_new_tokens": 5}


@pytest.fixture
def counts():
    with counting_replays(made := Counter(), "cpu"):
        yield made


def allocated(rows=8, heads=HEADS):
    made = Memory(lasting=True)
    made.allocate(heads, rows, 16)
    return made


def assert_graphs_outlast_the_memory(decoder, driver, counts):
    for first in (True, False):
        counts.clear()
        driver["peak"] = 0
        assert_stock(decoder, **SHORT)
        assert counts["replays"] and bool(counts["captures"]) == first
        assert driver["peak"] >= decoder.stats.peak_kv_bytes > 0 == driver["held"]
    decoder.release_memory()
    assert not driver["reserved"]


@pytest.mark.parametrize(
    ("family", "layout"), [("llama", "ragged"), ("llama", "aligned"), ("lfm2", "ragged")]
)
def test_the_second_call_captures_nothing_and_nothing_is_held_between(driver, counts, family, layout):
    drafter = "model" if family == "llama" else "ngram"
    decoder = make(target(family), drafter, layout=layout, cuda_graphs=True, num_draft_tokens=1)
    assert_graphs_outlast_the_memory(decoder, driver, counts)


def test_a_head_keeps_its_graphs(driver, counts, tmp_path):
    decoder = decoder_for(oracles.assistant(tmp_path, target()), cuda_graphs=True)
    assert_graphs_outlast_the_memory(decoder, driver, counts)


@pytest.mark.parametrize("family", ["lfm2", "mamba2"])
def test_a_call_with_fewer_rows_finds_the_states_where_they_were(driver, counts, family):
    decoder = make(target(family), None, cuda_graphs=True)
    assert_stock(decoder, **SHORT)
    assert_stock(decoder, PROMPTS[:1], max_new_tokens=3)
    counts.clear()
    assert_stock(decoder, **SHORT)
    assert counts["replays"] and not counts["captures"]


@every_layout
def test_graphs_survive_a_budget_that_is_measured_anew(driver, counts, layout, monkeypatch):
    """The cache gets less than it would like, so its size follows the budget's unless it is held fast."""
    decoder, sizes = make(drafter=None, layout=layout, cuda_graphs=True), []
    for free in BUDGETS[layout]:
        monkeypatch.setattr(budget, "default_budget", lambda device, free=free: free)
        counts.clear()
        assert_stock(decoder, prompts((20, 21, 22, 23, 24)), max_new_tokens=3)
        sizes.append((decoder.stats.peak_kv_bytes, counts["captures"]))
    assert sizes[1:-1] == [(sizes[0][0], 0)] * 2
    assert sizes[-1][0] < sizes[0][0]


@every_layout
def test_a_small_call_leaves_room_for_others_after_one_that_took_it_all(driver, counts, layout, monkeypatch):
    monkeypatch.setattr(Workspace, "graph_bytes", 0)
    rows = prompts(range(20, 28))
    options = {"drafter": None, "layout": layout, "cuda_graphs": True, "batch_size": 8}
    total = 8 * {"ragged": 64, "aligned": 128}[layout] * 256  # rows, their tokens, and a token's bytes
    decoder = make(kv_budget=total, **options)
    for first in (True, False):
        counts.clear()
        assert_stock(decoder, rows, max_new_tokens=2)
        assert decoder.stats.peak_kv_bytes == total and bool(counts["captures"]) == first
    with decoder.engine(max_new_tokens=9) as engine:
        engine.add(rows[0])
        engine.step()
        engine.step()
        assert_stock(decoder, rows[:2], max_new_tokens=2)
        assert decoder.stats.rounds == 2


def test_a_round_on_another_stream_waits_for_the_last_in_a_small_cache_too(driver, monkeypatch):
    """A round ends with work that nobody waits for: rolling states back, and feeding a head."""
    monkeypatch.setattr(memory, "IDLE_BYTES", 1 << 30)
    with make(drafter=None).engine(max_new_tokens=5) as engine:
        engine.add(PROMPTS[0])
        engine.step()
        driver.switch_stream()
        engine.step()
        with torch.cuda.device(CPU):
            driver.stream.synchronize()
        assert not driver.busy and not driver["peak"]


def test_ctrl_c_is_not_lost_while_memory_goes_back(driver):
    kept = allocated()
    interrupted = mock.patch.object(driver.stream, "synchronize", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        kept.close()
    kept.close()
    assert not driver["held"]


def test_an_engine_may_change_its_thread_and_stream(driver, counts):
    engine = make(drafter=None, cuda_graphs=True).engine(max_new_tokens=5)
    engine.add(PROMPTS[0])
    for call in (engine.step, engine.step, engine.close):
        driver.switch_stream()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(call).result()
    assert driver["peak"] and not driver["held"]


def test_a_failed_call_and_a_dropped_decoder_leave_nothing(driver, counts, monkeypatch):
    decoder = make(drafter=None, cuda_graphs=True)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Sampler, "commit", lambda *_: 1 / 0)
        decoder.generate(PROMPTS[:1], max_new_tokens=2)
    assert driver["peak"] and not driver["reserved"]
    assert_stock(decoder, **SHORT)
    assert driver["reserved"]
    del decoder
    assert not driver["reserved"]


def test_any_order_of_growing_and_closing(driver):
    """The version changes just when an address or a size does, and no content is lost."""
    rng, kept, seen = random.Random(0), Memory(lasting=True), {}
    for value in range(200):
        version, sizes, rows = kept.version, (kept.last_size, kept.last_slots), rng.choice([3, 8])
        action, held = rng.choice(["tensors", "states", "close"]), kept.size[0]
        if action == "close":
            kept.close()
        elif action == "states" and not kept.states:
            kept.allocate_states([Block((2, rows, depth), torch.float32, CPU) for depth in (5, 0)])
        elif action == "tensors" and held:
            kept.add_rows(HEADS, held + rows)
            assert all((tensor[:held] == value - 1).all() for tensor in kept.tensors)
        elif action == "tensors":
            kept.allocate(HEADS, rows, 16)
            assert all(tensor.isnan().all() for tensor in kept.tensors)
        assert (kept.version is version) == (sizes == (kept.last_size, kept.last_slots))
        for name in ("tensors", "states"):
            if found := [(part.fill_(value).data_ptr(), part.shape) for part in getattr(kept, name)]:
                assert seen.setdefault((kept.version, name), found) == found
        assert 0 <= driver["held"] - kept.nbytes <= len(kept.tensors + kept.states) << 14
        driver.queue_work()
    del kept
    assert not driver["reserved"]


def test_growth_holds_one_old_tensor_beside_the_new_ones(driver):
    kept = allocated(rows=8)
    kept.add_rows(HEADS, 32)
    assert driver["peak"] == kept.nbytes + HEADS[0].block(8, 16).nbytes
    assert driver["held"] == driver["reserved"] == kept.nbytes


def test_a_view_keeps_its_memory_to_itself(driver):
    kept = allocated()
    view, version = kept.tensors[0][1].fill_(3), kept.version
    kept.close()
    kept.allocate(HEADS, 8, 16)
    kept.tensors[0].zero_()
    assert kept.version is not version
    del kept
    assert (view == 3).all()
    del view
    assert not driver["reserved"]


def test_a_small_cache_and_one_without_graphs_are_left_to_torch(driver, monkeypatch):
    Memory().allocate(HEADS, 8, 16)
    monkeypatch.setattr(memory, "IDLE_BYTES", 4 * HEADS[0].block(8, 16).nbytes)
    (kept := allocated()).close()
    assert kept.tensors and not driver["peak"]
    kept.add_rows(HEADS, 9)
    assert driver["held"] >= kept.nbytes


def test_a_lack_of_memory_first_empties_torch_s_cache(driver, caplog):
    driver["capacity"] = 3 * HEADS[0].block(8, 16).nbytes
    kept = allocated()
    assert driver.emptied == 1 and driver["held"] == kept.nbytes and not caplog.records


@pytest.mark.parametrize("code", [OUT_OF_MEMORY, NOT_SUPPORTED])
@pytest.mark.parametrize("call", ["GetAllocationGranularity", "AddressReserve", "Create", "Map", "SetAccess"])
def test_a_refusal_falls_back_to_torch_with_one_reason(driver, caplog, call, code):
    driver.refuse(f"cuMem{call}", code)
    kept = allocated()
    assert all((tensor.fill_(2) == 2).all() for tensor in kept.tensors)
    assert not driver["held"] and bool(driver.emptied) == (code == OUT_OF_MEMORY)
    driver.refuse("", 0)
    kept.close()
    kept.allocate(HEADS, 8, 16)
    assert driver["held"] == kept.nbytes
    (message,) = caplog.messages
    assert f"cuMem{call} failed with CUDA error {code}" in message
    del kept
    assert not driver["reserved"]


@pytest.mark.parametrize("cause", ["cannot open", "cuMemGetAllocationGranularity", "ROCm", "fraction"])
def test_so_does_a_driver_that_cannot_be_used(driver, caplog, monkeypatch, tmp_path, cause):
    if cause == "ROCm":
        monkeypatch.setattr(torch.version, "hip", "7.0")
    elif cause == "fraction":
        monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 0.5)
    else:
        path = str(tmp_path / "absent.so") if cause == "cannot open" else "libm.so.6"
        monkeypatch.setattr(addresses, "ctypes", SimpleNamespace(CDLL=lambda name: ctypes.CDLL(path)))
    assert allocated().nbytes and not driver["peak"]
    (message,) = caplog.messages
    assert cause in message


AT_EXIT = """
import contextlib, os, runpy, sys
from unittest.mock import Mock

class Library:
    def __getattr__(self, name):
        if name == "cuMemGetAllocationGranularity":
            return lambda unit, *_: setattr(unit._obj, "value", 8)
        if name == "cuMemAddressReserve":
            return lambda start, *_: setattr(start._obj, "value", 8)
        return lambda *_, write=os.write: not write(1, name.encode() + b" ")

sys.modules["torch"] = torch = Mock(Tensor=object, dtype=object, device=object)
module = runpy.run_path(sys.argv[1])
module["ctypes"].CDLL, torch.as_tensor = lambda name: Library(), lambda lease, device: lease
torch.cuda.device = contextlib.nullcontext
lease = lambda: module["_Range"](module["_Driver"](Mock(index=0)), 8).map()
lease()
sys.modules["holder"] = type(sys)("holder")
sys.modules["holder"].kept = lease()  # dropped early in the exit, while its calls could still be seen
"""


def test_the_driver_is_left_alone_at_exit():
    mapping = ["cuMemCreate", "cuMemMap", "cuMemRelease", "cuMemSetAccess"]
    calls = run(sys.executable, "-c", AT_EXIT, addresses.__file__).split()
    assert calls == [*mapping, "cuMemUnmap", "cuMemAddressFree", *mapping]
