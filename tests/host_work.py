"""Counts what the host issues in a round."""

import statistics
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from batchspec.runtime.capture import CAPTURES
from tests.stand_in import graphs_on_cpu


@contextmanager
def counting_replays(counts, device):
    """Counts the captures and replays of the decoders that are made inside."""
    with graphs_on_cpu() if device == "cpu" else nullcontext():
        original = CAPTURES[device].capture

        def capture(self, work):
            replay = original(self, work)
            counts["captures"] += 1
            return lambda: (counts.update(ops=1, replays=1), replay())[1]

        with mock.patch.object(CAPTURES[device], "capture", capture):
            yield


def one_round(engine, counts):
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            counts["ops"] += 1
            return func(*args, **kwargs or {})

    class Downloads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            counts["downloads"] += func in (Tensor.tolist, Tensor.item, Tensor.__bool__, Tensor.__int__)
            return func(*args, **kwargs or {})

    counts.clear()
    with Downloads(), Ops():
        engine.step()
    return counts.copy()


def decode_round(decoder, counts, rows, **settings):
    """The medians over three rounds that admit no row and capture nothing."""
    with decoder.engine(max_new_tokens=200, **settings) as engine:
        for row in range(rows):
            engine.add(torch.arange(3 + row, 13 + 2 * row))
        engine.step()
        later = (one_round(engine, counts) for _ in range(20))
        settled = (work for work in later if not work["captures"])
        rounds = [next(settled) for _ in range(3)]
    return Counter({kind: statistics.median(one[kind] for one in rounds) for kind in rounds[0]})
