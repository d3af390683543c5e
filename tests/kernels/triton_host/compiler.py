"""Compilation for GPUs that are not there, through the real launchers and so with their specialisation."""

import functools
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
_KNOWN = TARGETS | {"sm_100": ("cuda", 100, 32)}  # the first with paired fp32 arithmetic


class Kernel(NamedTuple):
    """One launch. `assembly` is SASS or AMDGCN, and launches with the same `hash` share a compilation."""

    name: str
    hash: str
    grid: tuple
    assembly: str
    registers: int
    spills: bool
    shared_bytes: int

    @property
    def wide_loads(self):
        """The count of 128-bit loads from global memory."""
        return len(re.findall(r"LDG(?:STS)?\.E\S*\.128|(?:global|buffer)_load_dwordx4", self.assembly))

    @property
    def fused_products(self):
        """The fp32 multiply-adds that add anything but zero."""
        found = re.findall(r"(?:\bFFMA|v_(?:pk_)?(?:fma|mac|mad)\w*_f32).*", self.assembly)
        return [line for line in found if not re.search(r", (?:RZ(?:\.F32)? ;|0(?: op_sel.*)?)$", line)]

    @property
    def wide_stores(self):
        return len(re.findall(r"STG\.E\S*\.128|(?:global|buffer)_store_dwordx4", self.assembly))


class _Driver:
    """As much of a driver as compilation asks for. Kernels are cached per device, so each target is one."""

    def __init__(self, target):
        self._target = target

    def get_current_device(self):
        return list(_KNOWN).index(self._target)

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget(*_KNOWN[self._target])


def launches(target, function, *args, **kwargs):
    """Call a function that launches kernels on CPU tensors. Each is compiled, and none is run."""
    from triton.runtime import JITFunction, driver

    run, kernels = JITFunction.run, []

    def compile_only(self, *args, grid, warmup, **kwargs):
        binary = run(self, *args, grid=grid, warmup=True, **kwargs)
        asm = binary.asm
        code = _inspect_amd(asm["amdgcn"]) if "amdgcn" in asm else _inspect_nvidia(asm["cubin"])
        grid = None if callable(grid) else tuple(grid)
        kernels.append(Kernel(binary.name, binary.hash, grid, *code, binary.metadata.shared))
        return binary

    driver.set_active(_Driver(target))
    with mock.patch.object(JITFunction, "run", compile_only):
        function(*args, **kwargs)
    return kernels


@functools.cache
def _inspect_nvidia(binary):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary)
        cubin.flush()
        usage, sass = (
            subprocess.run([tool.path, flag, cubin.name], capture_output=True, text=True, check=True).stdout
            for tool, flag in [(knobs.nvidia.cuobjdump, "-res-usage"), (knobs.nvidia.nvdisasm, "-c")]
        )
    registers, stack, local = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK", "LOCAL"))
    return sass, registers, stack + local > 0


def _inspect_amd(text):
    keys = "vgpr_count", "vgpr_spill_count", "private_segment_fixed_size"
    registers, spilled, scratch = (int(re.search(rf"\.{key}:\s+(\d+)", text)[1]) for key in keys)
    return text, registers, spilled + scratch > 0
