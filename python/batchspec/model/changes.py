"""Notices that the caller has changed a model. All that we derive from one rests on a `Snapshot`."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from batchspec import hf_private
from batchspec.model.modes import autocast_dtypes, matmul_precisions
from specdec_kernels.ops.quantized import checksum

_T = TypeVar("_T")


class Snapshot:
    """What some modules are like now.

    Attributes:
        kind: what the probes rest on: device, dtype, autocast and the kernels that the config names. With
            `exact`, also the class of each layer and weight, and each hook.
        wiring: what a copy of the modules and its graphs rest on: the weights' addresses, and each module's
            code and settings, which a switch of adapter changes.
        hooks: the forward hooks, which graphs and compiled layers would skip.
        contents: what a copy of the weights rests on: a number for each weight, by its `id`. It is empty
            unless a `checksum_backend` is given, and without `matrices` it has only norms and biases.
    """

    def __init__(
        self,
        *roots: nn.Module,
        exact: bool = False,
        checksum_backend: str | None = None,
        matrices: bool = True,
    ) -> None:
        self._modules = modules = [module for root in roots for module in root.modules()]
        self._weights = [w for module in modules for w in module._parameters.values() if w is not None]
        self._addresses = list(map(Tensor.data_ptr, self._weights))
        self._pinned: list[Tensor] = []
        self._next_hook, self.hooks = RemovableHandle.next_id, _hooks(modules)
        self.kind = [_kind(root) for root in roots], exact and (list(map(_classes, modules)), self.hooks)
        self.wiring = _wiring(modules)
        followed = [weight for weight in self._weights if matrices or weight.dim() < 2]
        self.contents = _contents(followed, checksum_backend) if checksum_backend else {}

    @property
    def has_live_hooks(self) -> bool:
        return not all(map(hf_private.is_idle_hook, self.hooks))

    def pin(self) -> None:
        """Keeps the weights' memory alive, so that `is_outdated` need only look for a move of them all."""
        self._pinned += [weight.detach() for weight in self._weights]
        del self._weights[1:], self._addresses[1:]

    def is_outdated(self) -> bool:
        """Whether weights have moved, or a hook has been added. This is quick enough for every round."""
        if (next_hook := RemovableHandle.next_id) != self._next_hook:  # which spares most rounds a walk
            if _hooks(self._modules) != self.hooks:
                return True
            self._next_hook = next_hook
        return list(map(Tensor.data_ptr, self._weights)) != self._addresses


class Derived(Generic[_T]):
    """A value that is made again whenever what it rests on differs."""

    def __init__(self) -> None:
        self._held: tuple[object, _T] | None = None

    def get(self, basis: object, make: Callable[[], _T]) -> _T:
        if self._held is None or self._held[0] != basis:
            self._held = None  # so that the two are never in memory together
            self._held = basis, make()
        return self._held[1]


def hooks(model: nn.Module) -> list[Callable[..., object]]:
    """The forward hooks that a call of the model runs, the global ones included."""
    return _hooks(list(model.modules()))


def _hooks(modules: list[nn.Module]) -> list[Callable[..., object]]:
    everywhere = [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]
    own = [table for module in modules for table in (module._forward_pre_hooks, module._forward_hooks)]
    return [hook for table in everywhere + own for hook in table.values()]


def _kind(root: nn.Module) -> object:
    if not isinstance(root, PreTrainedModel):
        return None
    embeddings, config = root.get_input_embeddings().weight, root.config
    kernels = hf_private.attention_name(config), hf_private.experts_name(config)
    return embeddings.device, embeddings.dtype, embeddings.shape, autocast_dtypes(), kernels


def _classes(module: nn.Module) -> Hashable:
    return type(module), vars(module).get("forward"), *map(type, module._parameters.values())


def _wiring(modules: list[nn.Module]) -> int:
    plain, standard = (bool, int, float, str, list, dict), vars(nn.Module()).keys()
    configs = {id(config): config for module in modules if (config := vars(module).get("config"))}
    settings = [
        (name, repr(value))
        for part in (*modules, *configs.values())
        for name, value in getattr(part, "__dict__", {}).items()
        if name not in standard and type(value) in plain
    ]
    # A quantized weight may be a tensor subclass, whose address is always zero.
    tensors = [
        (id(tensor), tensor.data_ptr(), tensor.dtype, tensor.stride())
        for module in modules
        for tensor in (*module._parameters.values(), *module._buffers.values())
        if tensor is not None
    ]
    code = [(id(module), vars(module).get("forward"), type(module).forward) for module in modules]
    return hash((*settings, *tensors, *code, matmul_precisions()))


def _contents(weights: list[nn.Parameter], backend: str) -> dict[int, Hashable]:
    """Checksums on a CPU, which also see writes through `.data`. Elsewhere, torch's count of writes."""
    backend = "auto" if backend == "triton" else backend  # which has no checksum

    def of(weight: Tensor) -> Hashable:
        if weight.is_cpu:
            return checksum(weight, backend), weight.shape, weight.stride(), weight.dtype
        return None if weight.is_inference() else weight._version

    distinct = {id(weight): weight for weight in weights if type(weight) is nn.Parameter}
    return {key: of(weight) for key, weight in distinct.items()}
