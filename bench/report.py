"""What the benchmarks share: a record of the machine, fair timing, and JSON output."""

import datetime
import importlib.metadata
import json
import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch

import specdec_kernels

Key = TypeVar("Key")
Call = Callable[[], object]


def environment() -> dict[str, Any]:
    """The hardware and versions that a figure depends on."""
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    return {
        "date": datetime.date.today().isoformat(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu_name(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "cores": psutil.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "gpus": [{"name": gpu.name, "memory_gib": round(gpu.total_memory / 2**30, 1)} for gpu in gpus],
        "backends": specdec_kernels.available_backends(),
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            **{name: _version(name) for name in ("batchspec", "transformers", "triton")},
        },
    }


def wall_seconds(call: Call) -> float:
    """The time until a call's work is done, on the current GPU too."""
    begin = now()
    call()
    return now() - begin


def now() -> float:
    """The clock, once the current GPU has done its work."""
    _synchronize()
    return time.perf_counter()


def interleave(
    calls: Mapping[Key, Call], repeats: int, *, warmup: int = 1, timer: Callable[[Call], float] = wall_seconds
) -> dict[Key, dict[str, float]]:
    """The "median", "p10" and "p90" seconds of each call.

    The calls take turns, so that drift in the machine's speed falls on all alike.
    """
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, not {repeats}")
    samples: dict[Key, list[float]] = {name: [] for name in calls}
    for _ in range(warmup + repeats):
        for name, call in calls.items():
            samples[name].append(timer(call))
    return {name: percentiles(seconds[warmup:]) for name, seconds in samples.items()}


def percentiles(samples: list[float]) -> dict[str, float]:
    return dict(zip(("median", "p10", "p90"), np.percentile(samples, (50, 10, 90)).tolist(), strict=True))


def write(path: str | Path, payload: Mapping[str, Any]) -> None:
    """Write JSON, with `environment()` under "environment" unless the payload has its own."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"environment": environment(), **payload}, indent=1) + "\n")


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    name = fields.get("model name", platform.processor())
    # A virtual machine may give every generation the same name.
    return (
        f"{name} (family {fields['cpu family']}, model {fields['model']})" if "cpu family" in fields else name
    )


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
