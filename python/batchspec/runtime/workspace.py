"""What one call leaves to the next, and how to tell that the model has changed in between."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from batchspec.cache.memory import Memory
from batchspec.cache.queue import Queue
from batchspec.model.modes import matmul_precisions
from batchspec.runtime.graphs import Eager, Graphs


@dataclass(eq=False)
class Workspace:
    """Graphs, and the module copies and memory that they point into. One engine uses it at a time."""

    failures: dict[str, str]  # of captures, by any of the decoder's workspaces
    required: bool = False
    watched: list["Watch"] = field(default_factory=list)  # by the engine that has it
    queue: Queue = field(default_factory=Queue)  # empty between rounds
    _graphs: dict[torch.device, Graphs] = field(default_factory=dict)
    _kept: dict[str, tuple[object, Any, Memory]] = field(default_factory=dict)

    @property
    def graph_bytes(self) -> int:
        return sum(graphs.nbytes for graphs in self._graphs.values())

    @property
    def num_captures(self) -> int:
        return sum(graphs.num_captures for graphs in self._graphs.values())

    def eager(self, device: torch.device) -> Eager:
        return Eager(device, queue=self.queue)

    def graphs(self, device: torch.device) -> Graphs:
        if device not in self._graphs:
            self._graphs[device] = Graphs(device, self.failures, self.required, queue=self.queue)
        return self._graphs[device]

    def keep(self, name: str, version: object, make: Callable[[], Any]) -> tuple[Any, Memory]:
        """What was made for this version, and its memory. New memory also ends the graphs of the old."""
        if name not in self._kept or self._kept[name][0] != version:
            self._kept.pop(name, None)
            self._kept[name] = version, make(), Memory(lasting=True)
        return self._kept[name][1:]


class Watch:
    """Notices between two rounds that graphs or compiled code would read freed weights, or skip a hook."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._weights = model, list(model.parameters())
        self._addresses = list(map(torch.Tensor.data_ptr, self._weights))
        self._next_hook, self._hooks = RemovableHandle.next_id, hooks(model)

    def changed(self) -> bool:
        if (next_hook := RemovableHandle.next_id) != self._next_hook:  # which spares most rounds a walk
            if hooks(self._model) != self._hooks:
                return True
            self._next_hook = next_hook
        return list(map(torch.Tensor.data_ptr, self._weights)) != self._addresses


def fingerprint(model: nn.Module) -> int:
    """Changes with the weights' addresses or a module's code or settings, as by a switch of adapter."""
    plain, standard = (bool, int, float, str, list, dict), vars(nn.Module())
    modules = list(model.modules())
    configs = {id(config): config for module in modules if (config := vars(module).get("config"))}
    settings = [
        (name, repr(value))
        for part in (*modules, *configs.values())
        for name, value in getattr(part, "__dict__", {}).items()
        if type(value) in plain and name not in standard
    ]
    # A quantized weight may be a tensor subclass, whose address is always zero.
    weights = [(id(t), t.data_ptr(), t.dtype, t.stride()) for t in (*model.parameters(), *model.buffers())]
    code = [(id(module), vars(module).get("forward"), type(module).forward) for module in modules]
    return hash((*settings, *weights, *code, matmul_precisions()))


def hooks(model: nn.Module) -> list[Any]:
    """Compiled layers would skip them: Dynamo does not guard on their absence, and a graph runs no Python."""
    everywhere = [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]
    own = [table for part in model.modules() for table in (part._forward_pre_hooks, part._forward_hooks)]
    return [hook for table in everywhere + own for hook in table.values()]
