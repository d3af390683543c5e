"""The choice of backend, the self-check behind it, and `python -m specdec_kernels`."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from specdec_kernels import __main__ as report
from specdec_kernels import available_backends, backends, realign
from specdec_kernels.cpu import realign as cpu_kernels
from specdec_kernels.reference import realign as reference_kernels

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def no_remembered_choices():
    caches = (backends.why_unusable, backends._named, backends._best, backends._warn_once)

    def forget():
        backends._passed_over.clear()
        for cache in caches:
            cache.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture
def not_built(monkeypatch):
    monkeypatch.setitem(sys.modules, "specdec_kernels._cpu", None)


@pytest.fixture
def gpu(monkeypatch):
    """A pretended GPU, on which `select` returns a backend's name and the self-checks in `broken` fail."""
    state = SimpleNamespace(broken=set(), missing=set(), checked=[], capturing=False)

    def check(name, device):
        state.checked.append(name)
        if name in state.broken:
            raise RuntimeError("no kernel image")

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("specdec_kernels.selfcheck.realign.check", check)
    monkeypatch.setattr(backends, "why_unusable", lambda name: "absent" if name in state.missing else None)
    monkeypatch.setattr(backends, "load", lambda name, family: name)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)
    return state


def choose_twice(device):
    """The choice of "auto", and the warnings that two uses give."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        choice = backends.select("auto", "realign", device)
        assert backends.select("auto", "realign", device) == choice
    return choice, [str(warning.message) for warning in caught]


def test_auto_takes_the_native_cpu_backend_silently():
    assert available_backends()[:2] == ["reference", "cpu"]
    assert choose_twice(CPU) == (cpu_kernels, [])


def test_the_slow_path_is_announced_once(not_built):
    choice, (message,) = choose_twice(CPU)
    assert choice is reference_kernels
    assert "slow" in message and "not built" in message
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        backends.select("auto", "linear", CPU)


def test_a_named_backend_that_is_missing_is_an_error(not_built):
    assert "cpu" not in available_backends()
    with pytest.raises(ValueError, match=r"'cpu' is not available: .* not built"):
        realign([torch.ones(1, 1, 2, 1)], torch.ones(1, 2), "cpu")


def test_a_named_backend_takes_only_its_own_device_and_families(gpu):
    with pytest.raises(ValueError, match="takes cuda tensors, not cpu tensors"):
        backends.select("cuda", "realign", CPU)
    with pytest.raises(ValueError, match="takes cpu tensors, not cuda tensors"):
        backends.select("cpu", "realign", GPU)
    with pytest.raises(ValueError, match="has no linear kernel"):
        backends.select("cuda", "linear", GPU)


def test_a_gpu_backend_is_checked_once(gpu):
    assert choose_twice(GPU) == ("triton", [])
    assert gpu.checked == ["triton"]


def test_without_triton_a_gpu_gets_the_cuda_module(gpu):
    gpu.missing = {"triton"}
    assert choose_twice(GPU) == ("cuda", [])


def test_a_failed_self_check_warns_with_the_cause_and_takes_the_next(gpu):
    gpu.broken = {"triton"}
    choice, (message,) = choose_twice(GPU)
    assert choice == "cuda"
    assert "'triton' failed" in message and "no kernel image" in message
    gpu.capturing = True
    assert choose_twice(GPU) == ("cuda", [])


def test_the_reference_is_the_last_resort(gpu):
    gpu.broken = {"triton", "cuda"}
    choice, messages = choose_twice(GPU)
    assert choice == "reference"
    assert len(messages) == 3 and "slow" in messages[2]


def test_a_capture_defers_the_self_check(gpu):
    gpu.capturing = True
    assert choose_twice(GPU) == ("triton", []) and gpu.checked == []
    gpu.capturing = False
    assert choose_twice(GPU) == ("triton", []) and gpu.checked == ["triton"]


def test_a_later_capture_avoids_what_failed_since_the_first(gpu):
    gpu.broken, gpu.capturing = {"triton"}, True
    assert choose_twice(GPU)[0] == "triton"
    for gpu.capturing in (False, True):
        assert choose_twice(GPU)[0] == "cuda"


def test_acceptance_takes_the_cuda_kernel_if_there_is_one(gpu):
    assert backends.select("auto", "realign", GPU, first="cuda") == "cuda"
    assert backends.select("auto", "realign", CPU, first="cuda") == "cpu"
    gpu.missing = {"cuda"}
    assert backends.select("auto", "realign", torch.device("cuda", 1), first="cuda") == "triton"


@pytest.mark.parametrize("value", ["1", "true", "ON", "yes", "y"])
def test_the_interpreter_never_gets_gpu_addresses(gpu, monkeypatch, value):
    gpu.missing = {"cuda"}
    monkeypatch.setenv("TRITON_INTERPRET", value)
    choice, (message,) = choose_twice(GPU)
    assert choice == "reference" and "interpreter" in message and gpu.checked == []


def test_the_self_check_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    assert backends.self_check("cpu", "realign", CPU) is None
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("kernel", "fault", "op"),
    [
        ("move_slots", lambda kv, plan, start: None, "realign"),
        ("move_rows", lambda kv, steps: None, "gather_rows"),
        ("plan_slots", lambda *args: reference_kernels.plan_slots(*args[:-1], 0), "rebuild"),
        ("accept", lambda logits, draft: reference_kernels.accept(logits.nan_to_num(), draft), "accept"),
    ],
)
def test_the_self_check_catches_a_wrong_kernel(monkeypatch, kernel, fault, op):
    monkeypatch.setattr(cpu_kernels, kernel, fault)
    assert f"{op} differs from the reference" in backends.self_check("cpu", "realign", CPU)


@pytest.fixture
def run_report(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["specdec_kernels"])
    monkeypatch.setattr(backends, "FAMILIES", {"reference": ("realign",), "cpu": ("realign",)})
    return lambda: (report.main(), capsys.readouterr().out)


def test_the_report_gives_versions_and_self_checks(run_report):
    status, text = run_report()
    assert status == 0 and torch.__version__ in text
    assert "backend cpu: usable\n  realign on cpu: self-check passed" in text


def test_the_report_says_why_a_backend_is_unusable(run_report, not_built):
    status, text = run_report()
    assert status == 0 and "backend cpu: not usable, because its module was not built" in text


def test_the_report_fails_with_a_self_check(run_report, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "move_rows", lambda kv, steps: None)
    status, text = run_report()
    assert status == 1 and "FAILED: RuntimeError: gather_rows differs" in text
