"""Each stand-in of `exact=True` computes what torch does, with bits that depend on the row alone."""

import pytest
import torch
from torch.nn import functional
from transformers import generation

from batchspec.exact.mode import Invariant
from specdec_kernels.reference.sampling import gumbel
from tests.decoding.test_exact import conditions, each_device, each_dtype

FUNCTIONS = {
    "silu": functional.silu,
    "silu_in_place": lambda x: (functional.silu(y := x.clone(), inplace=True), y)[1],
    "silu_of_a_slice": lambda x: functional.silu(x[:, 1::2]),
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "mish": functional.mish,
    "softplus": functional.softplus,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "exp": torch.exp,
    "cos": torch.cos,
    "sin_": lambda x: x.clone().sin_(),
    "log": lambda x: x.abs().log(),
    "log1p": lambda x: x.abs().log1p(),
    "rsqrt": lambda x: x.abs().rsqrt(),
    "square": lambda x: x.pow(2),
    "cube": lambda x: torch.pow(x, 3.0),
    "power": lambda x: x.abs() ** 0.3,
    "alpha": lambda x: torch.add(x, x[:, :1], alpha=0.3),
    "arithmetic": lambda x: (0.3 * x + 0.7) / 1.7 - x * x[:, :1] / (1.1 - x.abs().neg()),
    "mixed_dtypes": lambda x: (x.float() * 0.3 * x + x).to(x.dtype),
    "sum": lambda x: x.sum(-1),
    "sum_of_columns": lambda x: x.T.contiguous().sum(0),
    "sum_of_two_dims": lambda x: torch.stack([x, x.abs()]).sum((0, 2), keepdim=True)[0],
    "nansum": lambda x: x.masked_fill(x > 1, torch.nan).nansum(-1),
    "mean": lambda x: torch.mean(x, dim=1, keepdim=True),
    "var": lambda x: x.var(-1, unbiased=False),
    "norm": lambda x: x.norm(dim=-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "softmax": lambda x: functional.softmax(x, dim=-1, dtype=x.dtype),
    "log_softmax": lambda x: x.log_softmax(-1),
    "cumsum": lambda x: (x.abs() / 64).cumsum(-1),
    "topk": lambda x: x.topk(3).values,
    "layer_norm": lambda x: functional.layer_norm(x, x.shape[1:]),
    "rms_norm": lambda x: functional.rms_norm(x, x.shape[1:], eps=1e-5),
}
WARPERS = [
    generation.TemperatureLogitsWarper(0.7),
    generation.TopKLogitsWarper(5),
    generation.TopPLogitsWarper(0.8),
    generation.MinPLogitsWarper(0.1),
    generation.TopHLogitsWarper(0.4),
    generation.TypicalLogitsWarper(0.8),
    generation.EpsilonLogitsWarper(1e-3),
    generation.EtaLogitsWarper(1e-3),
]


def rows(shape, dtype, device):
    return (2 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(device, dtype)


def together_and_alone(function, x):
    with Invariant():
        with conditions(3, None):
            together = function(x)
        with conditions(1, None):
            return together, torch.cat([function(row.clone()) for row in x.split(1)])


@each_device
@each_dtype
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, dtype, device):
    for shape in ((40, 7), (37, 61), (18, 4096), (3, 33_001)):
        x = rows(shape, dtype, device)
        together, alone = together_and_alone(FUNCTIONS[name], x)
        assert torch.equal(together, alone)
    truth, tolerance = FUNCTIONS[name](x.double()), 8 * torch.finfo(dtype).eps
    rounded, stock = truth.to(dtype), FUNCTIONS[name](x)
    finite = rounded.isfinite()
    assert torch.equal(together.isfinite(), finite) and together.dtype == dtype
    assert torch.equal(together[~finite], rounded[~finite])

    def worst(found):
        """The largest error, as a multiple of the tolerance."""
        error, size = (found.double() - rounded.double())[finite].abs(), truth[finite].abs()
        return (error / (tolerance * (size + size.mean()))).max().item()

    # Some processors' vector code, such as oneDNN's GELU for AVX-512, is itself outside the tolerance.
    assert worst(together) <= max(1, worst(stock))


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="needs vector loops")
def test_without_the_mode_the_bits_differ():
    x = rows((40, 7), torch.float32, "cpu")
    assert not torch.equal(functional.silu(x), torch.stack([functional.silu(row) for row in x]))


@each_device
@pytest.mark.parametrize("warper", WARPERS, ids=lambda warper: type(warper).__name__)
def test_warpers_on_tied_logits(warper, device):
    if isinstance(warper, generation.EtaLogitsWarper):
        warper = type(warper)(1e-3, device=device)
    x = rows((19, 3001), torch.bfloat16, device).float()
    together, alone = together_and_alone(lambda scores: warper(None, scores), x)
    assert torch.equal(together, alone)
    assert (together != warper(None, x)).float().mean() < 0.01


@each_device
def test_noise(device):
    keys = torch.arange(5) * 12_345_678_901
    together, alone = together_and_alone(lambda some: gumbel(some.to(device), 33_001), keys)
    assert torch.equal(together, alone)


@pytest.mark.gpu
def test_the_stand_ins_can_be_captured_in_a_graph():
    x = rows((5, 4099), torch.bfloat16, "cuda")
    with Invariant():
        expected = [function(x) for function in FUNCTIONS.values()]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = [function(x) for function in FUNCTIONS.values()]
    graph.replay()
    assert all(map(torch.equal, found, expected))
