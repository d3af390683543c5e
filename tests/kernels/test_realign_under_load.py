"""The realign family on a busy GPU, and from a thread that has never used one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from specdec_kernels import backends, gather_rows, realign
from tests.kernels.realign_cases import Cases
from tests.kernels.realign_suite import compare_accept, compare_realign

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["cuda", "triton"])
def backend(request):
    if reason := backends.why_unusable(request.param):
        pytest.skip(reason)
    return request.param


def test_a_new_thread_can_launch(backend):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(backends.self_check, backend, "realign", torch.device("cuda", 0)).result() is None


@pytest.mark.parametrize(("rows", "heads", "slots", "size"), [(1, 576, 2000, 128), (16, 180, 700, 64)])
def test_a_cache_that_fills_the_device(backend, rows, heads, slots, size):
    """Warps drift apart only under load, so this is where a missing barrier would show."""
    generator = torch.Generator("cuda").manual_seed(0)
    ours = torch.randint(
        2**15, (rows, heads, slots, size), generator=generator, dtype=torch.int16, device="cuda"
    )
    theirs, cases = ours.clone(), Cases(0)
    for start in (0, 1, 2):
        keep = cases.keep(rows, slots, 0.995)
        keep[:, [0, -1]] = False
        for name, tensor in ((backend, ours), ("reference", theirs)):
            realign([tensor], keep.cuda(), name, width=slots - 2, start=start)
            gather_rows([tensor], [*range(1, rows), 0], name)
        assert torch.equal(ours, theirs)


def test_more_rows_than_a_grid_is_deep(backend):
    """Only a grid's first dimension can exceed 65535."""
    cases, rows = Cases(1), 66_000
    compare_realign(backend, "cuda", [cases.bits((rows, 1, 5, 8))], cases.keep(rows, 5), width=5, start=0)
    compare_accept(backend, "cuda", cases.logits(rows, 2, 3), cases.integers(0, 3, rows, 2))
