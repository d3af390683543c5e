"""The microbenchmark runs, compares like with like, and counts bytes honestly."""

import json

import pytest
import torch

from bench import kernel_cases, kernels, report, small_ops
from specdec_kernels import available_backends


@pytest.mark.parametrize("build", [kernel_cases.after_a_round, kernel_cases.every_slot_moves])
def test_contenders_agree_and_traffic_is_what_changes(build):
    model, cpu = kernel_cases.Model("tiny", 1, 2, 8, 10), torch.device("cpu")
    workload = build(model, 6, 40, cpu, ["reference", "cpu"])
    calls = workload.calls | workload.eager_calls
    kv = calls["reference"].args[0]
    before = torch.arange(1, 2 * kv[0].numel() + 1, dtype=torch.int16).view(2, *kv[0].shape)

    def result(name):
        for tensor, content in zip(kv, before, strict=True):
            tensor.view(torch.int16).copy_(content)
        out = calls[name]()
        return torch.stack([tensor.view(torch.int16) for tensor in getattr(out, "kv", out)])

    expected = result("reference")
    after = torch.stack([tensor.view(torch.int16) for tensor in kv])
    written, zeroed = int((after != before).sum()), int((after == 0).sum())
    assert workload.traffic == 2 * (2 * written - zeroed) > 0
    for name in ("cpu", "torch_gather", "torch_rows", "allocate_per_row"):
        assert torch.equal(result(name), expected), name


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu, id="gpu")])
def test_a_quick_run_writes_its_report(device, tmp_path):
    kernels.main(["--quick", "--repeats", "2", "--device", device, "--output", str(tmp_path / "out.json")])
    payload = json.loads((tmp_path / "out.json").read_text())
    assert payload["environment"]["versions"]["torch"] == torch.__version__
    assert len(payload["results"]) == 5
    native = {"cpu"} if device == "cpu" else {"cuda", "triton"} & set(available_backends())
    for result in payload["results"]:
        assert set(result["backends"]) == {"reference", *native}
        assert set(result["seconds"]) == ({"call"} if device == "cpu" else {"call", "device"})


def test_each_small_op_takes_its_shapes():
    for case in (*small_ops.cases(2, "cpu"), *small_ops.layer_cases(2)):
        out = case.call(*map(torch.ones, case.shapes), backend="reference")
        assert (out if isinstance(out, torch.Tensor) else out[0]).shape[0] == case.shapes[0][0]


def test_interleave_takes_turns_and_drops_the_warmup():
    order, seconds = [], iter([100, 100, 1, 10, 2, 20, 3, 30])

    def timer(call):
        call()
        return next(seconds)

    times = report.interleave({name: lambda name=name: order.append(name) for name in "ab"}, 3, timer=timer)
    assert "".join(order) == "abababab"
    assert times["a"] == pytest.approx({"median": 2, "p10": 1.2, "p90": 2.8})
    assert times["b"]["median"] == 20
