"""The progress bar and the summary, both on standard error."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tqdm import tqdm

from .output import Output

_LOG_SECONDS = 30


class Tokens(NamedTuple):
    generated: int = 0
    drafted: int = 0
    accepted: int = 0

    @classmethod
    def of(cls, stats: Any) -> "Tokens":
        return cls(stats.num_generated_tokens, stats.num_draft_tokens, stats.num_accepted_draft_tokens)

    def rates(self, seconds: float) -> str:
        speed = f"{self.generated / max(seconds, 1e-9):,.1f} tok/s"
        return f"{speed}, acceptance {self.accepted / self.drafted:.0%}" if self.drafted else speed


@contextmanager
def report(output: Output, total: int | None, tokens: Callable[[], Tokens], quiet: bool) -> Iterator[None]:
    """A thread draws the bar, so it moves between rows too and costs the rows nothing."""
    earlier, start = output.num_rows, time.monotonic()
    bar = tqdm(total=total, initial=earlier, unit="row", disable=quiet, smoothing=0, dynamic_ncols=True)
    stop = threading.Event()

    def draw() -> None:
        bar.n = output.num_rows
        bar.set_postfix_str(tokens().rates(time.monotonic() - start))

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
        bar.close()
    if not quiet:
        seconds, rows = time.monotonic() - start, output.num_rows - earlier
        print(
            f"{rows:,} row{'s' * (rows != 1)}{f' (and {earlier:,} before)' if earlier else ''}, "
            f"{tokens().generated:,} tokens in {seconds:,.1f} s: {tokens().rates(seconds)}",
            file=sys.stderr,
        )
