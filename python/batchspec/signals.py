"""Holds Ctrl-C back while state is being changed, so that it strikes only where an exception does no harm."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]
_PATIENCE = 1.0  # seconds after a signal, from which another goes through at once


class Held:
    """Inside it, the Python handlers of the signals that end a program run at its end, or in `deliver`.

    Python runs them on the main thread alone, so elsewhere there is nothing to hold.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, _Handler] = {}
        self._pending: list[tuple[int, float]] = []
        self._holding = False

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)) and not _holds(handler):
                    self._handlers[number] = handler
                    signal.signal(number, self)
            self._holding = True

    def __exit__(self, *exception: object) -> None:
        self._holding = False  # should a signal cut the rest short, this object passes all later ones on
        for number, handler in self._handlers.items():
            if (current := signal.signal(number, handler)) is not self:  # a callback has set its own
                signal.signal(number, current)
        self._deliver()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if self._holding and not (self._pending and now - self._pending[0][1] > _PATIENCE):
            self._pending.append((number, now))
        else:
            self._pending.clear()
            self._handlers[number](number, frame)

    def _deliver(self) -> None:
        pending, self._pending = self._pending, []
        for number in dict.fromkeys(number for number, _ in pending):
            self._handlers[number](number, None)


def deliver() -> None:
    """Runs the handlers that are being held. Long work calls it wherever it could as well raise."""
    if threading.current_thread() is threading.main_thread():
        for handler in map(signal.getsignal, _SIGNALS):
            if isinstance(handler, Held):
                handler._deliver()


def _holds(handler: object) -> bool:
    return isinstance(handler, Held) and handler._holding
