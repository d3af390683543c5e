"""The default KV budget."""

from pathlib import Path

import psutil
import torch

# Under half, because a buffer that grows is held twice for a moment, and activations need room too.
_SHARE = 0.45
_CGROUP = Path("/sys/fs/cgroup")


def default_budget(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(_SHARE * (torch.cuda.mem_get_info(device)[0] + idle))
    return int(_SHARE * min(psutil.virtual_memory().available, _container_room()))


def _container_room() -> float:
    """psutil reports the host's memory, of which a container may get far less."""
    try:
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return int((_CGROUP / "memory.max").read_text()) - int(usage["anon"])
    except (OSError, ValueError, KeyError):  # no cgroup, or no limit
        return float("inf")
