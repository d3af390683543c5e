"""The progress bar of jobs and of `progress=True`, on standard error."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from batchspec.stats import Stats

_LOG_SECONDS = 30


def rates(stats: Stats, seconds: float) -> str:
    speed = f"{stats.num_generated_tokens / max(seconds, 1e-9):,.1f} tok/s"
    return f"{speed}, acceptance {stats.draft_acceptance_rate:.0%}" if stats.num_draft_tokens else speed


@contextmanager
def bar(
    done: Callable[[], int], total: int | None, stats: Callable[[], Stats], quiet: bool
) -> Iterator[None]:
    """A thread draws it, so it moves between rows too and costs the rows nothing."""
    if quiet:
        yield
        return
    start, stop = time.monotonic(), threading.Event()
    shown = tqdm(total=total, initial=done(), unit="row", smoothing=0, dynamic_ncols=True)

    def draw() -> None:
        shown.n = done()
        shown.set_postfix_str(rates(stats(), time.monotonic() - start))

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
