"""What the ops promise on any backend: refusals, registration with torch, and memory use."""

import mmap
import subprocess
import sys

import pytest
import torch

from specdec_kernels import accept, gather_rows, realign, rebuild
from tests.kernels.realign_cases import Cases, assert_same_memory, assert_same_values, twins

KEEP = torch.tensor([[1, 1, 1, 0, 0], [0, 1, 0, 1, 0]])
IDS = torch.arange(10).view(2, 5)
LOGITS, DRAFT = Cases(0).logits(2, 2, 7), torch.zeros(2, 2, dtype=torch.int64)


def cache():
    cases = Cases(0)
    return [cases.bits((2, 2, 5, 4), torch.int16) for _ in range(2)]


def assert_refused(call, error, message):
    kv = cache()
    with pytest.raises(error, match=message):
        call(kv)
    assert_same_memory(kv, cache())


def misaligned():
    return torch.frombuffer(bytearray(321), dtype=torch.int16, offset=1).view(2, 2, 5, 8)


BAD_TENSORS = {
    "not a tensor": (lambda kv: None, TypeError, r"kv\[1\] must be a tensor"),
    "three dimensions": (lambda kv: kv[1][0], ValueError, r"kv\[1\] must have shape \[B, H, S, D\]"),
    "other B": (lambda kv: kv[1][:1], ValueError, "same B and S"),
    "other S": (lambda kv: kv[1][:, :, :4], ValueError, "same B and S"),
    "meta": (lambda kv: kv[1].to("meta"), ValueError, "dense tensor"),
    "sparse": (lambda kv: kv[1].to_sparse(), ValueError, "dense tensor"),
    "twice": (lambda kv: kv[0], ValueError, r"kv\[0\] and kv\[1\] share memory"),
    "part of another": (lambda kv: kv[0][:, 1:, :, 3:], ValueError, "share memory"),
    "another as bytes": (lambda kv: kv[0].view(torch.uint8)[..., 1::2], ValueError, "share memory"),
    "expanded rows": (lambda kv: kv[1][:1].expand(2, 2, 5, 4), ValueError, r"kv\[1\] is expanded"),
    "expanded heads": (lambda kv: kv[1][:, :1].expand(2, 3, 5, 4), ValueError, "expanded"),
    "sliding": (lambda kv: kv[1].as_strided((2, 2, 5, 4), (40, 20, 2, 1)), ValueError, "overlaps itself"),
    "misaligned": (lambda kv: misaligned()[..., ::2], ValueError, r"kv\[1\] .* aligned to its element size"),
}


@pytest.mark.parametrize("case", BAD_TENSORS)
def test_bad_tensors_are_refused(case):
    bad, error, message = BAD_TENSORS[case]
    assert_refused(lambda kv: realign([kv[0], bad(kv)], KEEP), error, message)
    assert_refused(lambda kv: gather_rows([kv[0], bad(kv)], [1, 0]), error, message)


BAD_CALLS = {
    "one tensor": (lambda kv: realign(kv[0], KEEP), TypeError, "not one tensor"),
    "keep list": (lambda kv: realign(kv, KEEP.tolist()), TypeError, "keep must be a tensor"),
    "keep rank": (lambda kv: realign(kv, KEEP[0]), ValueError, r"\[B, S\]"),
    "keep rows": (lambda kv: realign(kv, KEEP[:1]), ValueError, r"\[2, 5\], not \[1, 5\]"),
    "keep slots": (lambda kv: realign(kv, KEEP[:, :4]), ValueError, r"\[2, 5\], not \[2, 4\]"),
    "keep meta": (lambda kv: realign(kv, KEEP.to("meta"), width=3), ValueError, "dense tensor"),
    "narrow": (lambda kv: realign(kv, KEEP, width=2), ValueError, "a row has 3 live slots"),
    "wide": (lambda kv: realign(kv, KEEP, width=6), ValueError, "does not fit"),
    "negative width": (lambda kv: realign(kv, KEEP, width=-1), ValueError, "does not fit"),
    "float width": (lambda kv: realign(kv, KEEP, width=3.0), TypeError, "integer"),
    "late start": (lambda kv: realign(kv, KEEP, start=3), ValueError, "does not fit"),
    "negative start": (lambda kv: realign(kv, KEEP, start=-1), ValueError, "does not fit"),
    "float start": (lambda kv: realign(kv, KEEP, start=0.0), TypeError, "integer"),
    "backend": (lambda kv: realign(kv, KEEP, "fast"), ValueError, "backend must be"),
    "backend type": (lambda kv: realign(kv, KEEP, 3), TypeError, "backend must be"),
    "index high": (lambda kv: gather_rows(kv, [1, 2]), ValueError, "index 2 is out of range"),
    "index negative": (lambda kv: gather_rows(kv, torch.tensor([1, -1])), ValueError, "out of range"),
    "index long": (lambda kv: gather_rows(kv, [1, 0, 0]), ValueError, "cannot gather 3 rows"),
    "index mask": (lambda kv: gather_rows(kv, torch.tensor([True, False])), TypeError, "not a mask"),
    "index float": (lambda kv: gather_rows(kv, [1.0]), TypeError, "integer"),
    "index rank": (lambda kv: gather_rows(kv, torch.tensor(1)), ValueError, "index must have shape"),
    "ids dtype": (lambda _: rebuild(IDS.int(), KEEP, 0), TypeError, "must be int64"),
    "ids shape": (lambda _: rebuild(IDS[:, :4], KEEP, 0), ValueError, "but keep is"),
    "ids width": (lambda _: rebuild(IDS, KEEP, 0, width=2), ValueError, "3 live slots"),
    "no pad": (lambda _: rebuild(IDS, KEEP, None), TypeError, "integer"),
    "logits dtype": (lambda _: accept(LOGITS.long(), DRAFT), TypeError, "must be floats"),
    "draft dtype": (lambda _: accept(LOGITS, DRAFT.int()), TypeError, "draft int64"),
    "logits rank": (lambda _: accept(LOGITS[0], DRAFT), ValueError, "logits must have shape"),
    "draft length": (lambda _: accept(LOGITS, DRAFT[:, :1]), ValueError, "must have shapes"),
    "draft rows": (lambda _: accept(LOGITS, DRAFT[:1]), ValueError, "must have shapes"),
    "no vocabulary": (lambda _: accept(LOGITS[..., :0], DRAFT), ValueError, "must have shapes"),
    "registered op": (
        lambda kv: torch.ops.specdec_kernels.realign_([kv[0], kv[1][:1]], KEEP, 3, 0, "auto"),
        ValueError,
        "same B and S",
    ),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_bad_calls_are_refused(case):
    assert_refused(*BAD_CALLS[case])


def test_a_misaligned_tensor_moves_if_its_slots_are_contiguous():
    tensor = misaligned().copy_(torch.cat(cache(), dim=3))
    assert torch.equal(realign([tensor], KEEP).kv[0], torch.cat(realign(cache(), KEEP).kv, dim=3))


def test_more_rows_than_a_step_can_number_are_refused():
    tensor = torch.empty(2**30 + 1, 1, 1, 1, dtype=torch.uint8)  # never touched
    with pytest.raises(ValueError, match="too many"):
        gather_rows([tensor], [2**30])


def test_no_layer_moves_unless_the_plan_reaches_every_device(monkeypatch):
    first, second = torch.device("cpu"), torch.device("cpu", 0)

    def upload(plan, device):
        if device == second:
            raise torch.OutOfMemoryError("full")
        return plan

    monkeypatch.setattr("specdec_kernels.ops.realign.by_device", lambda kv: {first: kv[:1], second: kv[1:]})
    monkeypatch.setattr("specdec_kernels.ops.realign.upload", upload)
    assert_refused(lambda kv: realign(kv, KEEP), torch.OutOfMemoryError, "full")


def test_a_stacked_cache_and_an_iterator_of_rows_are_taken():
    stacked, expected = torch.stack(cache()), gather_rows(realign(cache(), KEEP).kv, [1, 0])
    actual = gather_rows(realign(stacked, KEEP).kv, reversed(range(2)))
    assert torch.equal(torch.stack(actual), torch.stack(expected))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(("op", "argument"), [(realign, KEEP), (gather_rows, [1, 0])])
def test_autograd_notices_the_writes(op, argument, backend):
    tensor = torch.ones(2, 1, 5, 2, requires_grad=True).exp()  # saves its result for the backward pass
    op([tensor], argument, backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tensor.sum().backward()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_inference_tensors_move_outside_inference_mode(backend):
    with torch.inference_mode():
        kv = [tensor.clone() for tensor in cache()]
    assert torch.equal(realign(kv, KEEP, backend).kv[1], realign(cache(), KEEP, "reference").kv[1])


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_opcheck(backend):
    ops, kv = torch.ops.specdec_kernels, [tensor.float() for tensor in cache()]
    torch.library.opcheck(ops.realign_.default, (kv, KEEP, 3, 1, backend))
    torch.library.opcheck(ops.gather_rows_.default, (kv, [1, 0], backend))
    torch.library.opcheck(ops.rebuild.default, (IDS, KEEP, 0, 4, backend))
    torch.library.opcheck(ops.accept.default, (LOGITS, DRAFT, backend))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_round_compiles_as_one_graph(dynamic):
    def step(kv, keep, ids, logits, draft):
        out = realign(kv, keep, width=keep.shape[1] - 1)
        rebuilt = rebuild(ids, keep, 9, width=keep.shape[1] - 1)
        return *gather_rows(out.kv, [1, 0]), *out[1:], *rebuilt, *accept(logits, draft)

    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    kv = [tensor.clone() for tensor in cache()]
    actual, expected = compiled(kv, KEEP, IDS, LOGITS, DRAFT), step(cache(), KEEP, IDS, LOGITS, DRAFT)
    assert_same_values([tensor.contiguous() for tensor in actual], expected, "cpu")
    assert torch.equal(kv[0][:, :, :4], expected[0])


def test_cpu_moves_allocate_nothing_of_the_caches_size():
    cases = Cases(1)
    kv, keep = [cases.bits((4, 8, 256, 128))], cases.round_keep(4, 256)

    def largest_allocation(backend):
        tensors = twins(kv, "cpu")
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
        ) as run:
            gather_rows(realign(tensors, keep, backend).kv, [1, 2, 0], backend)
        return max(event.cpu_memory_usage for event in run.events())

    assert largest_allocation("cpu") < kv[0].nbytes / 100 < largest_allocation("reference")


@pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux counts page faults")
def test_cpu_moves_touch_no_memory_but_the_rows_that_move():
    """A copy of the rows that stay, or any scratch buffer, would have to fault its pages in."""
    import resource

    memory = mmap.mmap(-1, 2**26)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    tensor = torch.frombuffer(memory, dtype=torch.uint8).view(64, 4, 64, 4096)
    keep = torch.ones(64, 64, dtype=torch.bool)
    keep[0, -1] = False
    gather_rows(realign(cache(), KEEP, "cpu").kv, [1, 0], "cpu")  # loads the code

    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    gather_rows(realign([tensor], keep, "cpu").kv, [1, 0, *range(2, 64)], "cpu")
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    assert faults < len(memory) / mmap.PAGESIZE / 4


def test_the_kernels_do_not_import_transformers():
    program = (
        "import sys, torch, specdec_kernels as kernels, specdec_kernels.compat\n"
        "kernels.available_backends()\n"
        "kernels.realign([torch.ones(1, 1, 2, 1)], torch.ones(1, 2))\n"
        "assert not {'transformers', 'batchspec'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
