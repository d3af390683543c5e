"""Ctrl-C at any moment loses nothing, and leaves torch's modes as they were."""

import contextlib
import itertools
import random
import signal
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _device

import batchspec
from batchspec import Request, signals
from tests.decoding.models import oracle, prompts, target, tokens
from tests.decoding.support import PROMPTS, Scripted, answers, every_layout, forwards, make

_PACKAGE = str(Path(batchspec.__file__).parent)
_SWITCHES_MODES = ("grad_mode.py", "overrides.py", "_device.py", "contextlib.py")


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A shell starts a background job with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def modes():
    return (
        *(_get_current_function_mode_stack(), _device.CURRENT_DEVICE, torch._C._len_torch_dispatch_stack()),
        *(
            torch.is_inference_mode_enabled(),
            torch.is_grad_enabled(),
            torch.backends.cuda.cudnn_sdp_enabled(),
        ),
    )


def interrupted(work, moment):
    """The result of `work`, or None if Ctrl-C ended it, and how many moments it had.

    Python runs a handler at calls and loops alone. The moments are the calls in our code, and in that which
    enters and leaves modes.
    """
    moments = itertools.count()

    def profile(frame, event, value):
        file = frame.f_code.co_filename
        watched = file.startswith(_PACKAGE) or file.endswith(_SWITCHES_MODES)
        if watched and event in ("call", "c_return") and next(moments) == moment:
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(profile)
        result = work()
    except KeyboardInterrupt:
        result = None
    finally:
        sys.setprofile(None)
    return result, next(moments)


@pytest.mark.parametrize(
    "around", [BaseTorchFunctionMode, lambda: torch.device("meta")], ids=["mode", "device"]
)
def test_modes_stay_as_they_were(around):
    decoder = make(target(num_hidden_layers=1), None, exact=True)

    def decode():
        return tokens(decoder.generate([[3]], max_new_tokens=1, logprobs=True))

    wanted = decode()
    with around():
        before, (_, count) = modes(), interrupted(decode, None)
        for moment in random.Random(0).sample(range(count * 9 // 10), 40):
            assert interrupted(decode, moment)[0] is None
            assert modes() == before, moment
        assert decode() == wanted


@every_layout
def test_every_update_arrives_once(layout):
    """Half of the moments are a step's first and last, where it hands its results over."""
    model, generator = target(num_hidden_layers=1), random.Random(1)
    wanted, said, ended, count, hits = (
        oracle(model, PROMPTS, max_new_tokens=3) * 12,
        defaultdict(list),
        [],
        1,
        0,
    )
    with make(model, Scripted(wanted, lambda row: row.index % 2), layout=layout).engine(
        max_new_tokens=3
    ) as engine:
        for prompt in PROMPTS * 12:
            engine.add(prompt)
        while engine.num_unfinished:
            anywhere, at_an_end = generator.randrange(count), generator.randrange(-150, 40) % count
            updates, seen = interrupted(engine.step, generator.choice([anywhere, at_an_end, None]))
            count, hits = seen if seen > 500 else count, hits + (updates is None)
            for update in updates or ():
                assert update.index not in ended
                said[update.index] += update.token_ids
                ended += [update.index] if update.result else []
    assert [said[index] for index in sorted(ended)] == wanted and hits > 10


def test_a_long_prefill_is_left_between_two_forwards():
    model, rows = target(max_position_embeddings=4096), prompts([2000])
    with make(model, None).engine(max_new_tokens=2) as engine, forwards(model) as seen:
        engine.add(rows[0])
        engine.reset_prefix_cache()
        ctrl_c = model.lm_head.register_forward_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
        with ctrl_c, pytest.raises(KeyboardInterrupt):
            engine.step()
        assert len(seen) == 1
        assert [engine.step()[0].token_ids[0] for _ in range(2)] == oracle(model, rows, max_new_tokens=2)[0]


def test_a_later_ctrl_c_gets_out_of_a_callback_that_hangs(monkeypatch):
    monkeypatch.setattr(signals, "_PATIENCE", 0)
    reached = []

    def hang(ids, scores):
        for turn in range(3):
            reached.append(turn)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        make().generate(PROMPTS, stopping_criteria=[hang])
    assert reached == [0, 1] and signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("failing", range(1, 5))
@pytest.mark.parametrize("last", [3, 9])
def test_a_criterion_that_raises_is_asked_again_and_no_other_is(failing, last):
    heard, faults = defaultdict(list), [failing]

    def criterion(name):
        def check(ids, scores):
            new = ids.shape[1] - len(PROMPTS[0])
            if name == "second" and new in faults:
                raise OSError(faults.pop())
            heard[name].append(new)
            return name == "second" and new == last

        return check

    results = {}
    with make().engine(max_new_tokens=4) as engine:
        engine.add(PROMPTS[0], stopping_criteria=[criterion("first"), criterion("second")])
        engine.add(PROMPTS[1])
        for _ in range(6):
            with contextlib.suppress(OSError):
                results |= {update.index: update.result for update in engine.step() if update.result}
    length = min(last, 4)
    assert tokens([results[0], results[1]]) == [answers()[0][:length], answers()[1][:4]]
    assert heard["first"] == heard["second"] == list(range(1, length + 1))
    assert bool(faults) == (failing > length)


def test_a_processor_that_raises_shows_no_other_row_s_processor_a_history_twice():
    heard, faults, results = defaultdict(list), [2], {}

    def processor(index):
        def process(ids, scores):
            if index == 1 and len(heard[1]) in faults:
                raise OSError(faults.pop())
            heard[index].append(ids.shape[1] - len(PROMPTS[index]))
            return scores

        return process

    with make().engine(max_new_tokens=6) as engine:
        for index in range(3):
            engine.add(Request(PROMPTS[index], logits_processor=[processor(index)]))
        while engine.num_unfinished:
            with contextlib.suppress(OSError):
                results |= {update.index: update.result for update in engine.step() if update.result}
    assert not faults and [results[i].token_ids for i in range(3)] == [row[:6] for row in answers()[:3]]
    assert list(heard.values()) == [list(range(6))] * 3


@pytest.mark.parametrize("patience", [0, 60])
def test_no_held_signal_is_lost_to_another(patience, monkeypatch):
    monkeypatch.setattr(signals, "_PATIENCE", patience)
    heard = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: heard.append(number))
    try:
        with pytest.raises(KeyboardInterrupt), signals.Held():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard == [signal.SIGTERM]
