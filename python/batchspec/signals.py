"""Holds Ctrl-C back while state is being changed, so that it strikes only where an exception does no harm."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]
_PATIENCE = 1.0  # seconds after a signal, from which another lets both through


class Held:
    """Inside it, the Python handlers of the signals that end a program run at its end, or in `deliver`.

    Python runs them on the main thread alone, so elsewhere there is nothing to hold.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, _Handler] = {}
        self._pending: dict[int, FrameType | None] = {}
        self._since = 0.0  # when the first of those came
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
        if self._pending:
            self._deliver()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self._pending:
            self._since = time.monotonic()
        overdue = bool(self._pending) and time.monotonic() - self._since >= _PATIENCE
        self._pending[number] = frame
        if overdue or not self._holding:
            self._deliver()

    def _deliver(self) -> None:
        """Runs each waiting handler, even after another has raised."""
        pending, self._pending = self._pending, {}
        with ExitStack() as handlers:
            for number, frame in reversed(pending.items()):
                handlers.callback(self._handlers[number], number, frame)


def deliver() -> None:
    """Runs the handlers that are being held. Long work calls it wherever it could as well raise."""
    if threading.current_thread() is threading.main_thread():
        for handler in map(signal.getsignal, _SIGNALS):
            if isinstance(handler, Held):
                handler._deliver()


def _holds(handler: object) -> bool:
    return isinstance(handler, Held) and handler._holding
