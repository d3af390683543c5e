"""The same on a real driver. Other tests share the device, so its free memory is read in several tries."""

import copy
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from batchspec import load_draft
from batchspec.cache import memory
from batchspec.cache.memory import Heads, Memory
from batchspec.runtime.capture import CudaCapture
from bench.host_work import counting_replays
from specdec_kernels import available_backends, gather_rows
from tests.decoding.models import draft, target
from tests.decoding.support import assert_stock, make
from tests.heads import oracles
from tests.kernels.cuda_host.build import run

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*without CUDA graphs")]
MIB = 1 << 20


@pytest.fixture(autouse=True)
def no_fallback(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if "captured again" in record.getMessage()]


def allocate(kept, rows=128):
    """Two tensors, in which a row takes 4 MiB."""
    kept.allocate([Heads(8, 128, torch.bfloat16, torch.device("cuda", 0))] * 2, rows, 2048)
    return kept


@pytest.mark.parametrize(
    ("kind", "layout"), [("model", "ragged"), ("model", "aligned"), ("hybrid", "ragged"), ("head", "ragged")]
)
def test_the_second_call_captures_nothing(kind, layout, monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "IDLE_BYTES", 0)
    model = target("lfm2" if kind == "hybrid" else "llama")
    on_gpu, drafter = copy.deepcopy(model).cuda(), "ngram"
    if kind == "model":
        drafter = copy.deepcopy(draft()).cuda()
    elif kind == "head":
        drafter = load_draft(oracles.assistant(tmp_path, model).draft, on_gpu)
    with counting_replays(counts := Counter(), "cuda"):
        decoder, others = make(on_gpu, drafter, layout=layout, cuda_graphs=True, draft_quantization=None), []
        for first in (True, False, False):
            counts.clear()
            assert_stock(decoder, model=model)
            assert counts["replays"] and bool(counts["captures"]) == first
            for _, _, kept in decoder._parts._idle[0]._kept.values():
                ranges = kept._addresses._ranges.values()
                assert ranges and not any(place.mapped for place in ranges)
            torch.cuda.empty_cache()
            others += [torch.full((size,), torch.nan, device="cuda") for size in (99, 9999, 9 * MIB)]
        assert all(other.isnan().all() for other in others)


def test_the_driver_gets_its_memory_back():
    kept, changes, versions = Memory(lasting=True), [], set()
    torch.zeros(1, device="cuda")
    reserved = torch.cuda.memory_reserved()
    for _ in range(21):
        before = torch.cuda.mem_get_info()[0]
        versions.add(allocate(kept).version)
        during = torch.cuda.mem_get_info()[0]
        kept.close()
        changes.append(((before - during) / MIB, (torch.cuda.mem_get_info()[0] - during) / MIB))
    assert torch.tensor(changes).median(0).values.tolist() == pytest.approx([1024, 1024], abs=64)
    assert len(versions) == 1 and torch.cuda.memory_reserved() <= reserved


@torch.inference_mode()
def test_every_backend_takes_the_tensors():
    kept = allocate(Memory(lasting=True))
    for backend in set(available_backends()) - {"cpu"}:
        rows = [tensor[:2] for tensor in kept.tensors]
        for tensor in rows:
            tensor[0], tensor[1] = 1, 2
        gather_rows(rows, [1, 0], backend)
        assert all((tensor[0] == 2).all() and (tensor[1] == 1).all() for tensor in rows)


def test_unmapping_waits_for_the_work_of_another_stream():
    kept = allocate(Memory(lasting=True))
    with torch.cuda.stream(torch.cuda.Stream()):
        kept.follow_stream()
        torch.cuda._sleep(200_000_000)
        total = kept.tensors[0][0, 0, 0].fill_(1).sum()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(kept.close).result()
    torch.cuda.synchronize()
    assert total.item() == 128


def test_a_new_thread_maps_and_unmaps_during_a_capture():
    kept, count = Memory(lasting=True), torch.zeros(1, device="cuda")

    def work():
        count.add_(1)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(lambda: allocate(kept).close()).result()
        count.add_(1)

    CudaCapture(count.device).capture(work)()
    assert count.item() == 2


def test_a_process_ends_cleanly_with_memory_mapped():
    code = f"import {__name__} as t; kept = t.allocate(t.Memory(lasting=True)); kept.tensors[0].zero_()"
    run(sys.executable, "-c", code)
