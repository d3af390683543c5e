"""Compilation for GPUs that are not there, through the real launchers and so with their specialisation."""

import functools
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_100": ("cuda", 100, 32),  # the first with paired fp32 arithmetic
    "gfx942": ("hip", "gfx942", 64),
}
_WIDE = r"\S*\.(?:v4\.b32|v[24]\.b64|v8\.b32)"


class Kernel(NamedTuple):
    """One launch. `assembly` is PTX or AMDGCN, and launches with the same `hash` share a compilation."""

    name: str
    hash: str
    grid: tuple
    assembly: str
    cubin: bytes | None
    spills: bool
    shared_bytes: int

    @property
    def machine_code(self):
        """SASS or AMDGCN, for what NVIDIA's assembler decides. To disassemble takes as long as to compile."""
        return _run_tool("nvdisasm", "-c", self.cubin) if self.cubin else self.assembly

    @property
    def wide_loads(self):
        """The count of 128-bit loads from global memory."""
        copies = r"cp\.async\.c[ag]\.shared\.global.*, (?:0x10|16)\b"
        return len(re.findall(rf"ld\.global{_WIDE}|{copies}|(?:global|buffer)_load_dwordx4", self.assembly))

    @property
    def wide_stores(self):
        return len(re.findall(rf"st\.global{_WIDE}|(?:global|buffer)_store_dwordx4", self.assembly))

    @property
    def narrow_loads(self):
        """The count of 16-bit loads from global memory."""
        return len(re.findall(r"ld\.global\S*16\b|_load_(?:ushort|short)", self.assembly))

    @property
    def matrix_instructions(self):
        return set(re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma)\S*", self.assembly))

    @property
    def fused_products(self):
        """The fp32 multiply-adds that add anything but zero."""
        found = re.findall(r"(?:\bFFMA|v_(?:pk_)?(?:fma|mac|mad)\w*_f32).*", self.machine_code)
        return [line for line in found if not re.search(r", (?:RZ(?:\.F32)? ;|0(?: op_sel.*)?)$", line)]


class _Driver:
    """As much of a driver as compilation asks for. Kernels are cached per device, so each target is one."""

    def __init__(self, target):
        self._target = target

    def get_current_device(self):
        return list(TARGETS).index(self._target)

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget(*TARGETS[self._target])


def launches(target, function, *args, **kwargs):
    """Call a function that launches kernels on CPU tensors. Each is compiled, and none is run."""
    from triton.runtime import JITFunction, driver

    from specdec_kernels.triton.products import architecture

    run, kernels = JITFunction.run, []

    def compile_only(self, *args, grid, warmup, **kwargs):
        binary = run(self, *args, grid=grid, warmup=True, **kwargs)
        asm = binary.asm
        code = _inspect_amd(asm["amdgcn"]) if "amdgcn" in asm else _inspect_nvidia(asm["ptx"], asm["cubin"])
        grid = None if callable(grid) else tuple(grid)
        kernels.append(Kernel(binary.name, binary.hash, grid, *code, binary.metadata.shared))
        return binary

    driver.set_active(_Driver(target))
    architecture.cache_clear()  # every target here has the same device, the CPU
    with mock.patch.object(JITFunction, "run", compile_only):
        function(*args, **kwargs)
    return kernels


@functools.cache
def _run_tool(name, flag, binary):
    tool = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin" / name
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary)
        cubin.flush()
        return subprocess.run([tool, flag, cubin.name], capture_output=True, text=True, check=True).stdout


def _inspect_nvidia(text, binary):
    usage = _run_tool("cuobjdump", "-res-usage", binary)
    return text, binary, any(int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("STACK", "LOCAL"))


def _inspect_amd(text):
    keys = "vgpr_spill_count", "private_segment_fixed_size"
    return text, None, any(int(re.search(rf"\.{key}:\s+(\d+)", text)[1]) for key in keys)
