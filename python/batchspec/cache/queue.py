"""A round's device work, held back until the host has planned all of it, so that one upload serves."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from specdec_kernels.transfer import upload

_T = TypeVar("_T")
_U = TypeVar("_U")


@dataclass(eq=False)
class Later(Generic[_T]):
    """The result of queued work."""

    _queue: "Queue"
    _value: Any = None
    _done: bool = False

    def get(self) -> _T:
        """Runs the queue first, if need be. That launches the work, and does not wait for a GPU."""
        if not self._done:
            self._queue.flush()
        assert self._done, "its work was dropped after an error"
        value: _T = self._value
        return value

    def then(self, function: Callable[[_T], _U]) -> "Later[_U]":
        return self._queue.put(function, self)


Input = Tensor | np.ndarray | Later[Tensor]  # an array is int64


class Queue:
    """Work runs in the order in which it was put. Whoever touches its memory at once must `flush` first."""

    def __init__(self) -> None:
        self._work: deque[tuple[Callable[..., Any], tuple[Any, ...], Later[Any]]] = deque()
        self._arrays: dict[torch.device, list[tuple[np.ndarray, Later[Tensor]]]] = defaultdict(list)

    def put(self, work: Callable[..., _T], *args: Any) -> Later[_T]:
        """`work` gets the value of each `Later`. It runs at once if there is nothing to wait for."""
        result: Later[_T] = Later(self)
        self._work.append((work, args, result))
        if len(self._work) == 1 and not self._arrays:
            self.flush()
        return result

    def send(self, value: Input, device: torch.device) -> Tensor | Later[Tensor]:
        """An array joins the next upload to that device, and must not change until then."""
        if not isinstance(value, np.ndarray):
            return value
        sent: Later[Tensor] = Later(self)
        self._arrays[device].append((value, sent))
        return sent

    def drop(self) -> None:
        """Unfinished work refers to its queue, so it would hold its tensors until a garbage collection."""
        self._work.clear()
        self._arrays.clear()

    def flush(self) -> None:
        work, self._work = self._work, deque()
        while self._arrays:
            device, sent = self._arrays.popitem()
            whole = torch.from_numpy(np.concatenate([array.ravel() for array, _ in sent], dtype=np.int64))
            parts = upload(whole, device).split([array.size for array, _ in sent])
            for (array, later), part in zip(sent, parts, strict=True):
                later._value, later._done = part if array.ndim == 1 else part.view(array.shape), True
        while work:  # which lets go of each result as soon as its last user has run
            function, args, result = work.popleft()
            result._value, result._done = function(*map(now, args)), True


def now(value: Any) -> Any:
    return value.get() if isinstance(value, Later) else value
