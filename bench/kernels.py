"""Microbenchmark of the realign family, on every backend that takes the device's tensors.

"call" is the time of a whole eager call. On a GPU, "device" is that of its replay as a CUDA graph, and both
start from a cold L2 cache. Bandwidth counts the bytes that have to be read and written: a slot that moves
counts twice, a zeroed one once, and one that stays not at all.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch

from bench import kernel_cases, report
from bench.kernel_cases import Model, Workload
from specdec_kernels import available_backends, backends

TARGETS = (
    Model("Qwen3-8B", 36, 8, 128, 151936),
    Model("Vicuna-7B", 32, 32, 128, 32000),
    Model("GLM-4-9B", 40, 2, 128, 151552),
)
QWEN_DRAFT, SMOL_DRAFT = Model("Qwen3-0.6B", 28, 8, 128, 151936), Model("SmolLM2-135M", 30, 3, 64, 49152)

Times = dict[str, dict[str, float]]


class Case(NamedTuple):
    build: Callable[[Model, int, int, torch.device, list[str]], Workload]
    model: Model
    batch: int
    length: int


def cases(length: int, quick: bool) -> Iterator[Case]:
    moves = (kernel_cases.after_a_round, kernel_cases.every_slot_moves)
    others = (kernel_cases.gather_rows, kernel_cases.rebuild, kernel_cases.accept)
    if quick:
        yield from (Case(build, SMOL_DRAFT, 4, 32) for build in moves + others)
        return
    for shape in ((QWEN_DRAFT, 8, 512), (SMOL_DRAFT, 8, 256), (SMOL_DRAFT, 32, 256)):
        yield from (Case(build, *shape) for build in moves)
    for model in TARGETS:
        yield from (Case(kernel_cases.after_a_round, model, batch, length) for batch in (1, 2, 4, 8, 16, 32))
        yield from (Case(kernel_cases.every_slot_moves, model, batch, length) for batch in (1, 8))
    yield from (Case(build, TARGETS[0], batch, length) for build in others for batch in (2, 8, 32))


def measure(workload: Workload, device: torch.device, repeats: int) -> dict[str, Times]:
    """Seconds by clock ("call", and on a GPU "device"), then by contender."""
    calls = workload.calls | workload.eager_calls
    if device.type == "cpu":
        return {"call": report.interleave(calls, repeats)}
    scratch = torch.zeros(2**26, device=device)  # several times any L2 cache
    eager = report.interleave(calls, repeats, timer=partial(_gpu_seconds, scratch=scratch, idle=True))
    replays = {name: _capture(call).replay for name, call in workload.calls.items()}
    timer = partial(_gpu_seconds, scratch=scratch, idle=False)
    return {"call": eager, "device": report.interleave(replays, repeats, timer=timer)}


def _capture(call: report.Call) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph


def _gpu_seconds(call: report.Call, scratch: torch.Tensor, idle: bool) -> float:
    """From an idle device the host's share counts too. Otherwise the flush hides it."""
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(1 if idle else 4):
        scratch.sum()  # a read leaves no dirty lines for the call to write back
    if idle:
        torch.cuda.synchronize()
    begin.record()
    call()
    end.record()
    end.synchronize()
    return float(begin.elapsed_time(end)) / 1e3


def copy_bandwidth(device: torch.device, size: int, repeats: int) -> float:
    """Bytes read plus written per second by a large `copy_`."""
    source = torch.ones(size // 4, device=device)
    times = measure(
        Workload(2 * size, {"copy": partial(torch.zeros_like(source).copy_, source)}), device, repeats
    )
    return 2 * size / min(clock["copy"]["median"] for clock in times.values())


def figures(times: Times, name: str, traffic: int, bandwidth: float) -> dict[str, float]:
    """A backend's rates, and its ratios to the contenders that were timed by the same clock."""
    medians = {contender: seconds["median"] for contender, seconds in times.items()}
    ours = medians[name]
    result = {"gb_per_s": traffic / ours / 1e9, "share_of_copy_bandwidth": traffic / ours / bandwidth}
    pytorch = [medians[other] for other in ("reference", "torch_gather", "torch_rows") if other in medians]
    result["speedup_over_best_pytorch"] = min(pytorch) / ours
    if "copy" in medians:
        result["time_over_copy"] = ours / medians["copy"]
    if "allocate_per_row" in medians:
        result["speedup_over_allocate_per_row"] = medians["allocate_per_row"] / ours
    return result


def run(case: Case, device: torch.device, names: list[str], repeats: int, bandwidth: float) -> dict[str, Any]:
    size = case.model.cache_bytes(case.batch, case.length)
    result = {
        "workload": case.build.__name__,
        "model": case.model._asdict(),
        "batch": case.batch,
        "length": case.length,
        "cache_bytes": size,
    }
    if 4 * size > _free_memory(device):  # the cache, its copy, a baseline's result, and room to spare
        return result | {"skipped": "not enough free memory"}
    workload = case.build(case.model, case.batch, case.length, device, names)
    seconds = measure(workload, device, repeats)
    rates = {
        name: {clock: figures(times, name, workload.traffic, bandwidth) for clock, times in seconds.items()}
        for name in names
    }
    return result | {"traffic_bytes": workload.traffic, "seconds": seconds, "backends": rates}


def _free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return int(psutil.virtual_memory().available)
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def show(result: dict[str, Any]) -> None:
    title = (
        f"{result['workload']:<17}{result['model']['name']:<13}{result['batch']:>3} x {result['length']:<5}"
    )
    if "skipped" in result:
        print(title, "skipped:", result["skipped"])
    labels = {
        "gb_per_s": "{:7.1f} GB/s",
        "share_of_copy_bandwidth": "{:4.0%} of copy bandwidth",
        "time_over_copy": "{:5.2f} of a copy's time",
        "speedup_over_best_pytorch": "{:5.1f}x PyTorch",
        "speedup_over_allocate_per_row": "{:5.1f}x per row",
    }
    for name, clocks in result.get("backends", {}).items():
        for clock, rates in clocks.items() if name != "reference" or len(result["backends"]) == 1 else ():
            cells = [label.format(rates[key]) for key, label in labels.items() if key in rates]
            milliseconds = result["seconds"][clock][name]["median"] * 1e3
            print(f"{title}{name:<7}{clock:<7}{milliseconds:8.3f} ms", *cells, flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.kernels", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: a GPU if there is one")
    parser.add_argument("--length", type=int, help="slots per row of the targets (GPU: 512, CPU: 128)")
    parser.add_argument("--repeats", type=int, help="timed calls of each contender (GPU: 7, CPU: 5)")
    parser.add_argument("--batch", type=int, help="only the cases of this batch size")
    parser.add_argument("--quick", action="store_true", help="one tiny shape, as a smoke test")
    parser.add_argument("--output", help="a JSON file for the results")
    options = parser.parse_args(arguments)
    gpu = torch.cuda.is_available() and options.device != "cpu"
    length = options.length if options.length is not None else 512 if gpu else 128
    repeats = options.repeats if options.repeats is not None else 7 if gpu else 5
    if options.device == "cuda" and not gpu:
        parser.error("torch sees no GPU")
    if length < 16 or repeats < 1:
        parser.error("--length must be at least 16, and --repeats at least 1")
    device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")

    native = [name for name in (("cuda", "triton") if gpu else ("cpu",)) if name in available_backends()]
    failures = {name: why for name in native if (why := backends.self_check(name, "realign", device))}
    names = ["reference", *(name for name in native if name not in failures)]
    bandwidth = copy_bandwidth(device, 2**24 if options.quick else 2**30, repeats)
    print(f"{device}: a large copy reads plus writes {bandwidth / 1e9:.1f} GB/s")
    results: list[dict[str, Any]] = []
    payload = {
        "device": device.type,
        "dtype": str(kernel_cases.DTYPE),
        "repeats": repeats,
        "copy_gb_per_s": bandwidth / 1e9,
        "failed_self_checks": failures,
        "results": results,
    }
    try:
        for case in cases(length, options.quick):
            if options.batch in (None, case.batch):
                results.append(run(case, device, names, repeats, bandwidth))
                show(results[-1])
    finally:
        if options.output:
            report.write(options.output, payload)
    if failures:
        raise SystemExit(f"these backends failed their self-check and were not timed: {failures}")


if __name__ == "__main__":
    main()
