"""Every op refuses, in any place, a tensor whose elements a kernel could not address, and changes nothing."""

import pytest
import torch

import specdec_kernels
from specdec_kernels import RaggedBatch
from specdec_kernels.ops import fusions, sampling
from tests.kernels.numerics import normal


def attention(query, key, value, key_pages, value_pages, table, sinks):
    batch = RaggedBatch(table, 2, 2, 1)
    return specdec_kernels.ragged_attention(query, key, value, key_pages, value_pages, batch, sinks=sinks)


def calls():
    """For each op, a function of tensors alone and tensors that it takes."""
    draw = normal(0)

    def floats(*shapes):
        return [draw(torch.float32, *shape) for shape in shapes]

    keep, ids = torch.tensor([[1, 0, 1], [0, 1, 0]]), torch.arange(6).view(2, 3)
    table, kv = RaggedBatch.plan([0], [2], [[0]]).table, floats(*[(2, 1, 3, 4)] * 2)
    return {
        "realign": (lambda a, b, keep: specdec_kernels.realign([a, b], keep), [*kv, keep]),
        "rebuild": (lambda ids, keep: specdec_kernels.rebuild(ids, keep, 0), [ids, keep]),
        "gather_rows": (lambda a, b, i: specdec_kernels.gather_rows([a, b], i), [*kv, torch.tensor([1, 0])]),
        "accept": (specdec_kernels.accept, [*floats((2, 4, 5)), ids]),
        "gumbel_argmax": (specdec_kernels.gumbel_argmax, [*floats((2, 3, 5)), ids, keep.bool()]),
        "keep_top_k": (sampling.keep_top_k, [*floats((2, 5)), torch.tensor([1, 2])]),
        "drop_tail": (sampling.drop_tail, [*floats((2, 5)), torch.tensor([0.1, 0.5])]),
        "linear": (specdec_kernels.linear, floats((2, 4), (3, 4), (3,))),
        "rms_norm": (lambda *args: fusions.rms_norm(*args, 0.0, "wide", "reference"), floats((2, 4), (4,))),
        "rotary": (
            lambda *args: fusions.rotary(*args, "reference"),
            floats(*[(1, 2, 3, 4)] * 2, *[(1, 3, 4)] * 2),
        ),
        "add_rms_norm": (
            lambda *args: fusions.add_rms_norm(*args, 0.0, "wide", "reference"),
            floats((2, 4), (2, 4), (4,)),
        ),
        "norm_rotary": (
            lambda *args: fusions.norm_rotary(*args, 0.0, "wide", "reference"),
            floats(*[(1, 2, 3, 4)] * 2, *[(1, 3, 4)] * 2, (4,), (4,)),
        ),
        "qkv_linear": (
            lambda x, bias, *weights: fusions.qkv_linear(x, list(weights), [bias] * 3, "reference"),
            floats((2, 4), (3,), *[(3, 4)] * 3),
        ),
        "gated": (lambda *args: fusions.gated(*args, "silu", "reference"), floats((2, 4), (2, 4))),
        "ragged_attention": (
            attention,
            [*floats((2, 2, 4), (2, 1, 4), (2, 1, 4), *[(1, 1, 64, 4)] * 2), table, *floats((2,))],
        ),
    }


def shrunk(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


def misaligned(tensor):
    memory = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1)
    return memory.view(tensor.shape).copy_(tensor)


FAULTS = {
    "meta": lambda tensor: tensor.to("meta"),
    "sparse": lambda tensor: tensor.to_sparse(),
    "freed": lambda tensor: shrunk(tensor, 0),
    "shrunk": lambda tensor: shrunk(tensor, tensor.nbytes - 1),
    "shrunk under a view": lambda t: shrunk(torch.stack([t, t], -1)[..., 1], 2 * t.nbytes - 1),
}


def assert_refused_in_each_place(op, fault, message):
    for place, right in enumerate(calls()[op][1]):
        if fault is misaligned and right.itemsize == 1:
            continue
        function, tensors = calls()[op]
        tensors[place] = fault(tensors[place])
        # Outside `pytest.raises`, whose report of a failure would print the tensor and so crash.
        try:
            function(*tensors)
            refusal = "none"
        except ValueError as error:
            refusal = str(error)
        del tensors[place]
        assert message in refusal, place
        untouched = calls()[op][1]
        assert all(map(torch.equal, tensors, untouched[:place] + untouched[place + 1 :]))


@pytest.mark.parametrize("op", calls())
@pytest.mark.parametrize("fault", FAULTS)
def test_a_tensor_without_memory_for_its_elements_is_refused(op, fault):
    function, tensors = calls()[op]
    function(*tensors)
    assert_refused_in_each_place(op, FAULTS[fault], "dense" if fault in ("meta", "sparse") else "storage")


@pytest.mark.parametrize("op", sorted(set(calls()) - {"realign", "rebuild", "gather_rows", "accept"}))
def test_an_op_that_computes_refuses_misaligned_elements(op):
    assert_refused_in_each_place(op, misaligned, "aligned")


@pytest.mark.parametrize("op", ["accept", "gumbel_argmax", "linear", "ragged_attention"])
def test_a_lazy_negation_is_carried_out(op):
    (function, tensors), plain = calls()[op], calls()[op][1]
    lazy = function(torch._neg_view(-tensors[0]), *tensors[1:])
    torch.testing.assert_close(lazy, function(*plain), rtol=0, atol=0)


def test_shapes_can_still_be_inferred_on_the_meta_device():
    x, weight = torch.empty(2, 4, device="meta"), torch.empty(3, 4, device="meta")
    assert specdec_kernels.linear(x, weight).shape == (2, 3)
