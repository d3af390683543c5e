"""The bit-identity suite on each native backend's own hardware."""

import pytest
import torch

from specdec_kernels import backends
from tests.kernels.realign_suite import CHECKS

each_check = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)


@pytest.fixture(params=[1, 3], ids="{}-threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@each_check
def test_cpu(check, threads):
    check("cpu", "cpu", rounds=6 if threads == 1 else 2)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
@each_check
def test_gpu(check, backend):
    if reason := backends.why_unusable(backend):
        pytest.skip(reason)
    check(backend, "cuda", rounds=4)
    torch.cuda.empty_cache()  # the large offsets reserve gigabytes that parallel test processes need
