"""The public engine: requests in, updates out."""

import threading
from collections.abc import Callable

from batchspec import signals
from batchspec.engine.core import EngineCore
from batchspec.messages import Update, as_request
from batchspec.sampling.sequence import Sequence


class Engine:
    """Decodes requests that are added at any time. Get one from `Decoder.engine`, and close it after use.

    Every method may be called from any thread. `add` and `abort` never wait for a round.
    """

    def __init__(self, core: EngineCore, describe: Callable[[Sequence], Update]) -> None:
        self.stats = core.stats
        self._core, self._describe = core, describe
        self._updates: list[Update] = []  # made, and not yet returned
        self._stepping = threading.RLock()

    def add(self, prompt: object, **settings: object) -> int:
        """Checks a prompt or `Request` and queues it. Indices count from 0, and a refusal uses none up."""
        return self._core.add(as_request(prompt, settings))[0].index

    def step(self) -> list[Update]:
        """Runs one round, and returns what it added to each sequence. Empty when nothing is unfinished.

        If it raises, Ctrl-C included, nothing is lost: the next step returns what this one would have.
        """
        with signals.Held(), self._stepping:
            for row in () if self._updates else self._core.step():
                if (update := self._describe(row)).token_ids or update.result:
                    self._updates.append(update)
                self._core.take(row)
        # Python runs a signal's handler only at a call or a loop, so none comes between here and the caller.
        updates, self._updates = self._updates, []
        return updates

    def abort(self, index: int) -> None:
        """Ends a request in the next step, with the tokens so far. One that is not running is ignored."""
        self._core.abort(index)

    @property
    def num_unfinished(self) -> int:
        """The requests whose last update `step` has yet to return."""
        running = self._core.unfinished
        return len(running) + len({update.index for update in self._updates if update.index not in running})

    def reset_prefix_cache(self) -> None:
        """Makes unfinished requests read their text again. Call it after changing weights or adapters."""
        self._core.reset()

    def close(self) -> None:
        """Drops the unfinished requests and frees the memory."""
        with signals.Held(), self._stepping:
            self._updates = []
            self._core.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def has_room(engine: Engine) -> bool:
    """Whether a lazy source should be read further before the engine's next step."""
    return engine._core.has_room
