"""Print versions, devices, and each backend's state. Exits with 1 if a self-check fails."""

import argparse
import importlib.metadata
import platform
import sys

import torch

from specdec_kernels import backends


def main() -> int:
    argparse.ArgumentParser("python -m specdec_kernels", description=__doc__).parse_args()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    _print_machine(gpus)
    failed = False
    for name, families in backends.FAMILIES.items():
        reason = backends.why_unusable(name)
        print(f"\nbackend {name}: " + (f"not usable, because {reason}" if reason else "usable"))
        if reason:
            continue
        for device in gpus if backends.device_type(name) == "cuda" else [torch.device("cpu")]:
            for family in families:
                failure = backends.self_check(name, family, device)
                print(
                    f"  {family} on {device}: self-check " + (f"FAILED: {failure}" if failure else "passed")
                )
                failed |= failure is not None
    return int(failed)


def _print_machine(gpus: list[torch.device]) -> None:
    print(f"batchspec {_version('batchspec')}, Python {platform.python_version()}")
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda or 'absent'}"
    print(f"torch {torch.__version__}, {runtime}, Triton {_version('triton')}")
    vectors = torch.backends.cpu.get_cpu_capability()
    print(f"cpu: {platform.system()} {platform.machine()}, {vectors}, threads: {torch.get_num_threads()}")
    for device in gpus:
        gpu = torch.cuda.get_device_properties(device)
        print(f"{device}: {gpu.name}, capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB")


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


if __name__ == "__main__":
    sys.exit(main())
