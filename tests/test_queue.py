"""The queue of device work, against running each piece at once."""

import random
import weakref

import numpy as np
import pytest
import torch

from batchspec.cache import queue as queueing
from batchspec.cache.meter import Meter
from batchspec.cache.queue import Queue
from batchspec.stats import Stats

CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(5))
def test_work_keeps_its_order_and_its_arrays_share_an_upload(seed, monkeypatch):
    rng, queue, uploads, ran = random.Random(seed), Queue(), [], []
    monkeypatch.setattr(queueing, "upload", lambda tensor, device: uploads.append(device) or tensor)
    results, wanted, unsent = [queue.put(int)], [0], False

    def work(number, earlier, plan):
        ran.append(number)
        return 3 * earlier % 1009 + (0 if plan is None else int(plan[..., -1:].sum()))

    for number in range(200):
        source, shape = rng.randrange(len(results)), rng.choice([None, (0,), (3,), (2, 0), (2, 3, 1), (4, 2)])
        plan = None if shape is None else np.arange(np.prod(shape)).reshape(shape).T + number
        results.append(queue.put(work, number, results[source], queue.send(plan, CPU)))
        wanted.append(3 * wanted[source] % 1009 + (0 if plan is None else plan[..., -1:].sum()))
        unsent |= plan is not None
        assert not uploads and (len(ran) <= number) == unsent
        if rng.random() < 0.2:
            assert results[-1].get() == wanted[-1] and len(uploads) == unsent
            unsent = False
            uploads.clear()
    assert [result.get() for result in results] == wanted and ran == list(range(200))


def test_a_result_that_nobody_holds_is_freed_before_the_next_work_runs():
    queue, seen = Queue(), []
    first = queue.put(lambda plan: plan + 1, queue.send(np.arange(3), CPU))
    first.then(lambda tensor: seen.append(weakref.ref(tensor)))
    del first
    assert queue.put(lambda: seen[0]() is None).get()


def test_an_error_drops_the_work_behind_it():
    queue = Queue()
    failing = queue.put(lambda plan: 1 // len(plan), queue.send(np.arange(0), CPU))
    behind = queue.put(pytest.fail)
    with pytest.raises(ZeroDivisionError):
        behind.get()
    with pytest.raises(AssertionError, match="dropped"):
        failing.get()
    assert queue.put(int).get() == 0


def test_queued_work_is_timed_in_the_stage_that_queued_it(monkeypatch):
    clock, meter = [0], Meter(CPU, Queue(), Stats())
    monkeypatch.setattr("time.perf_counter", lambda: sum(clock))
    for name, seconds in (("draft", 2), ("verify", 5)):
        with meter.stage(name):
            meter.queue.put(lambda plan: clock.append(int(plan)), meter.queue.send(np.array([seconds]), CPU))
    meter.queue.flush()
    assert meter.end_round() == {("draft",): 2, ("verify",): 5}
