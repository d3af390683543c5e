"""Stands in for a Ray worker's `Answerer`. It imports no torch, so that a worker starts quickly."""

import os
import signal
import time
import warnings
from types import SimpleNamespace

from batchspec.jobs.errors import JobError
from batchspec.stats import Stats


class Answerer:
    """Kills its process in the middle of a task, once, and keeps the last row until a record is written."""

    def __init__(self, folder, last):
        self.folder, self.last = folder, last
        self.decoder = SimpleNamespace(stats=None)

    def answer(self, rows, emit):
        self.decoder.stats = Stats(num_generated_tokens=len(rows))
        for row in rows:
            warnings.warn("every row says this", stacklevel=1)
            if row.number == 20 and not (self.folder / "killed").exists():
                (self.folder / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            deadline = time.monotonic() + 300
            while row.number == self.last and not (self.folder / "written").exists():
                assert time.monotonic() < deadline, "records are held back until the job ends"
                time.sleep(0.02)
            emit({"row": row.number, "worker": os.getpid()})


class Echo:
    """Answers each row with its images."""

    decoder = SimpleNamespace(stats=Stats())

    def answer(self, rows, emit):
        for row in rows:
            emit({"images": row.images})


def refuse():
    raise JobError("the decoder cannot be loaded")
