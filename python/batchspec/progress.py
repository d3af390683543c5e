"""The progress bar of jobs and of `progress=True`, on standard error."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tqdm import tqdm

_LOG_SECONDS = 30


class Tokens(NamedTuple):
    generated: int = 0
    drafted: int = 0
    accepted: int = 0
    prompt: int = 0
    cached: int = 0

    @classmethod
    def of(cls, stats: Any) -> "Tokens":
        kinds = ("generated", "draft", "accepted_draft", "prompt", "cached_prompt")
        return cls(*(getattr(stats, f"num_{kind}_tokens") for kind in kinds))

    def rates(self, seconds: float) -> str:
        speed = f"{self.generated / max(seconds, 1e-9):,.1f} tok/s"
        return f"{speed}, acceptance {self.accepted / self.drafted:.0%}" if self.drafted else speed


@contextmanager
def bar(
    done: Callable[[], int], total: int | None, tokens: Callable[[], Tokens], quiet: bool = False
) -> Iterator[None]:
    """A thread draws it, so it moves between rows too and costs the rows nothing."""
    if quiet:
        yield
        return
    start, stop = time.monotonic(), threading.Event()
    shown = tqdm(total=total, initial=done(), unit="row", smoothing=0, dynamic_ncols=True)

    def draw() -> None:
        shown.n = done()
        shown.set_postfix_str(tokens().rates(time.monotonic() - start))

    def keep_drawing() -> None:
        while not stop.wait(0.5 if sys.stderr.isatty() else _LOG_SECONDS):
            draw()

    thread = threading.Thread(target=keep_drawing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        draw()
        shown.close()
