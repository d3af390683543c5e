"""Ctrl-C leaves torch's modes as they were, even if it strikes while one is being entered or left."""

import contextlib
import itertools
import sys
from pathlib import Path

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _device

from tests.decoding.models import target, tokens
from tests.decoding.support import make

_FILES = ("modes.py", "mode.py", "grad_mode.py", "overrides.py", "_device.py")
_SWITCHING = ("decorated", "decoding", "call_under_mode", "__enter__", "__exit__", "_push_mode", "_pop_mode")


def modes():
    return (
        *(_get_current_function_mode_stack(), _device.CURRENT_DEVICE, torch._C._len_torch_dispatch_stack()),
        *(torch.is_inference_mode_enabled(), torch.is_grad_enabled()),
    )


@contextlib.contextmanager
def interrupt_at(moment):
    """Counts the lines, calls and returns of the code that switches modes."""
    moments = itertools.count()

    def trace(frame, event, value):
        if frame.f_code.co_name not in _SWITCHING or Path(frame.f_code.co_filename).name not in _FILES:
            return None
        if next(moments) == moment:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


@pytest.mark.parametrize(
    ("around", "stride"),
    [(BaseTorchFunctionMode, 1), (lambda: torch.device("meta"), 3)],
    ids=["mode", "device"],
)
def test_an_interrupt_at_every_moment(around, stride):
    decoder = make(target(num_hidden_layers=1), None, exact=True)

    def decode():
        return tokens(decoder.generate([[3]], max_new_tokens=1, logprobs=True))

    wanted = decode()
    with around():
        before = modes()
        for moment in itertools.count(0, stride):
            try:
                with interrupt_at(moment):
                    assert decode() == wanted
                break
            except KeyboardInterrupt:
                assert modes() == before, moment
            assert modes() == before, moment  # now that the traceback is gone
    assert moment > 40
