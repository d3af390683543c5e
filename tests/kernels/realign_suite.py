"""Bit identity with the reference, through the public ops, for any backend of the realign family.

Each of CHECKS is called as `check(backend, device)`. The defaults are small enough for an interpreter;
`rounds` above 1 adds more and larger cases. The reference always runs on the CPU.
"""

import mmap

import torch

from specdec_kernels import accept, gather_rows, realign, rebuild
from tests.kernels.realign_cases import (
    DTYPES,
    FLOATS,
    LAYOUTS,
    Cases,
    assert_same_memory,
    assert_same_values,
    raw,
    twins,
)

INF, NAN = float("inf"), float("nan")
# From column 2, the first row has zeros, then slots that move right, stay and move left.
BOTH_WAYS = torch.tensor([[1, 1, 0, 0, 0, 1, 1, 0, 1, 0, 1], [0, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0]])


def compare_realign(backend, device, kv, keep, *, keep_device=None, **options):
    keep_device = keep_device or device
    ours, theirs, (our_keep,) = twins(kv, device), twins(kv, "cpu"), twins([keep], keep_device)
    actual = realign(ours, our_keep, backend, **options)
    if "width" in options and our_keep.device.type != "cpu":
        options.setdefault("start", 0)
    expected = realign(theirs, keep, "reference", **options)
    assert_same_memory(ours, theirs)
    assert_same_memory([*actual.kv, our_keep], [*expected.kv, keep])
    assert_same_values(actual[1:], expected[1:], keep_device)


def compare_rebuild(backend, device, ids, keep, pad, **options):
    ours = twins([ids, keep], device)
    actual = rebuild(*ours, pad, backend, **options)
    assert_same_values(actual, rebuild(ids, keep, pad, "reference", **options), device)
    assert_same_memory(ours, [ids, keep])


def compare_gather(backend, device, kv, index):
    ours, theirs = twins(kv, device), twins(kv, "cpu")
    assert_same_memory(gather_rows(ours, index, backend), gather_rows(theirs, index, "reference"))


def compare_accept(backend, device, logits, draft):
    actual = accept(*twins([logits, draft], device), backend)
    assert_same_values(actual, accept(logits, draft, "reference"), device)


def compare_moves(backend, device, kv):
    """For tensors with the B and S of BOTH_WAYS."""
    compare_realign(backend, device, kv, BOTH_WAYS, width=7, start=2)
    compare_gather(backend, device, kv, [1, 0])


def check_dtypes(backend, device, rounds=1):
    cases = Cases(1)
    for size in (3, 16, 1, 2, 40)[: rounds + 1]:
        compare_moves(backend, device, [cases.bits((2, 1, 11, size), dtype) for dtype in DTYPES])


def check_nan_payloads(backend, device, rounds=1):
    cases, kv = Cases(2), []
    for dtype, integer in zip(FLOATS, (torch.int32, torch.int16, torch.int16, torch.int64), strict=True):
        exponent = torch.tensor(INF, dtype=dtype).view(integer)
        kv.append(cases.bits((2, rounds, 11, 8), integer).bitwise_or_(exponent).view(dtype))
        assert kv[-1].isnan().any()
    compare_moves(backend, device, kv)


def check_layouts(backend, device, rounds=1):
    cases = Cases(3)
    for dtype in (torch.bfloat16, *DTYPES)[:rounds]:
        kv = [view for layout in LAYOUTS for view in cases.views(layout, (2, 2, 11, 8), dtype)]
        compare_moves(backend, device, kv)


def check_head_sizes(backend, device, rounds=1):
    cases = Cases(4)
    for shapes in (
        [(3, 8), (1, 128), (2, 24), (1, 80)],  # one access width, but H and D differ
        [(1, 1), (2, 7), (1, 6), (1, 20), (1, 33)],
        [(1, 2056 * rounds), (1, 8)],  # a slot of more accesses than a block has threads
        [(1, 261 * rounds)],
    ):
        compare_moves(backend, device, [cases.bits((2, heads, 11, size)) for heads, size in shapes])


def check_many_tensors(backend, device, rounds=1):
    cases = Cases(5)
    kv = [cases.bits((2, 1, 11, 8)) for _ in range(260 if rounds == 1 else 1100)]
    compare_realign(backend, device, [tensor[:1] for tensor in kv], BOTH_WAYS[:1], width=7, start=2)
    compare_gather(backend, device, kv, [1])


def check_long_rows(backend, device, rounds=1):
    """Shifts shorter and longer than a tile, each way, and both ways in one row."""
    cases, slots = Cases(6), 700 * rounds
    keep = torch.ones(6, slots, dtype=torch.bool)
    keep[0, -2:] = False  # right by one
    keep[1, :1] = False  # left by one
    keep[2, slots // 2 :] = False
    keep[3, slots // 3 : slots // 3 + 2] = False  # right by one, then left by one
    keep[4:] = cases.keep(2, slots, 0.8)
    for size in (64, 3, 128, 8)[: rounds + 1]:
        kv = [cases.bits((6, min(rounds, 3), slots, size))]
        compare_realign(backend, device, kv, keep, width=slots - 1, start=0)
    keep[:, : slots // 2] = False
    compare_realign(backend, device, [cases.bits((2, 1, slots, 64))], keep[3:5], start=0)  # far to the left
    compare_gather(backend, device, [cases.bits((3, 1, slots, 40))], [1, 0, 0])


def check_decoding_rounds(backend, device, rounds=1):
    cases = Cases(7)
    for turn in range(rounds):
        rows, heads, slots = (8, 8, 100 * turn) if turn else (4, 2, 40)
        kv = [cases.bits((rows, heads, slots + 9, 128))[:, :, 4 : 4 + slots] for _ in range(2)]
        compare_realign(backend, device, kv, cases.round_keep(rows, slots))


def check_width_and_start(backend, device, rounds=1):
    kv = [Cases(8).bits((2, rounds, 11, 8))]
    for options in ({}, {"width": 7}, {"width": 9}, {"width": 11}, {"start": 4}, {"width": 8, "start": 3}):
        compare_realign(backend, device, kv, BOTH_WAYS, **options)
        compare_realign(backend, device, kv, BOTH_WAYS, keep_device="cpu", **options)


def check_keep_types(backend, device, rounds=1):
    cases = Cases(9)
    live = cases.keep(2, 13 * rounds)
    kv, ids = [cases.bits((2, 1, 13 * rounds, 8))], cases.integers(0, 99, *live.shape)
    keeps = [
        live,
        live.to(torch.uint8) * 128,
        live.short() * 256,  # nonzero in the high bytes alone
        live.int() * -(2**31),
        live.long() << 40,
        torch.where(live, 0.25, -0.0).half(),
        torch.where(live, NAN, -0.0),
        live.long().T.contiguous().T,
        live.repeat_interleave(3, dim=1)[:, 1::3],
        live[:1].expand_as(live),
    ]
    for keep in keeps:
        compare_realign(backend, device, kv, keep)
        compare_rebuild(backend, device, ids, keep, 0)


def check_empty(backend, device, rounds=1):
    cases = Cases(10)
    for rows, slots in ((0, 5), (2, 0), (0, 0), (2, 5 * rounds)):
        kv = [cases.bits((rows, heads, slots, size)) for heads, size in ((1, 8), (0, 8), (1, 0))]
        keep = torch.zeros(rows, slots, dtype=torch.bool)
        for options in ({}, {"width": slots}):
            compare_realign(backend, device, kv, keep, **options)
            compare_realign(backend, device, [], keep, **options)
            compare_rebuild(backend, device, cases.integers(0, 9, rows, slots), keep, 7, **options)
        compare_gather(backend, device, kv, [])
        compare_gather(backend, device, kv, list(reversed(range(rows))))
    keep = torch.tensor([[0, 0, 0], [1, 1, 1], [0, 0, 1]])
    compare_realign(backend, device, [cases.bits((3, 1, 3, 8))], keep)
    compare_realign(backend, device, [cases.bits((1, 1, 1, 1))], torch.ones(1, 1))
    compare_accept(backend, device, cases.logits(0, 2, 5), torch.zeros(0, 2, dtype=torch.int64))


def check_random(backend, device, rounds=1):
    for seed in range(100, 100 + 4 * rounds**2):
        cases = Cases(seed)
        rows, slots, kv = cases.between(1, 2 + rounds), cases.between(1, 40 * rounds), []
        for _ in range(cases.between(1, 2)):
            shape = (rows, cases.between(1, 2), slots, cases.pick((1, 5, 8, 12, 32)))
            kv += cases.views(cases.pick(list(LAYOUTS)), shape, cases.pick(DTYPES))
        keep = cases.keep(rows, slots, cases.pick((0.1, 0.5, 0.9, 0.98)))
        width = cases.between(int(keep.sum(1).max()), slots)
        compare_realign(backend, device, kv, keep, width=width, start=cases.between(0, slots - width))
        compare_gather(backend, device, kv, cases.integers(0, rows, cases.between(1, rows)).tolist())


def check_rebuild(backend, device, rounds=1):
    cases = Cases(11)
    for slots in (1, 31, 33, 256, 1025, 4200 * rounds):
        ids, keep = cases.integers(-(2**62), 2**62, 3, slots), cases.keep(3, slots)
        keep[1], keep[2] = False, slots % 2
        compare_rebuild(backend, device, ids, keep, 2**40 + 1)
    ids, keep = cases.integers(0, 3, 40, 6), cases.keep(3, 20)
    compare_rebuild(backend, device, ids.T[::2, 1::2], keep, 1)  # the pad is also a live token
    compare_rebuild(backend, device, ids.T[:1, :20].expand(3, 20), keep, -1, width=20)


def check_gather_rows(backend, device, rounds=1):
    cases = Cases(12)
    kv = [cases.bits((5, 2, 7 * rounds, 16)), cases.bits((5, 1, 9 * rounds, 3))[:, :, : 7 * rounds]]
    for index in ([0, 1, 2, 3, 4], [0, 2, 4], [4], [1, 2, 3, 4, 0], [1, 0, 3, 2], [2] * 5, [1, 0, 0, 2, 3]):
        compare_gather(backend, device, kv, index)
    rows = 300 if rounds == 1 else 1500  # more steps than the arguments of one launch can hold
    index = torch.randperm(rows, generator=cases.generator).tolist()
    compare_gather(backend, device, [cases.bits((rows, 1, 1, 8))], index)


def spread(tensor, dim, device):
    """A copy whose last index along `dim` is over 2**31 elements in. The memory between is never touched."""
    strides = list(tensor.contiguous().stride())
    strides[dim] = (2**31 // (tensor.shape[dim] - 1) // 64 + 64) * 64
    if device != "cpu":
        return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device).copy_(tensor)
    # A sanitizer would take seconds to mark so much memory from the heap.
    memory = mmap.mmap(-1, (strides[dim] * (tensor.shape[dim] - 1) + tensor.numel()) * tensor.itemsize)
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)


def check_large_offsets(backend, device, rounds=1):
    """Each stride fits in 32 bits, but not its product with an index."""
    cases = Cases(13)
    keep = torch.tensor([[1, 0, 1], [0, 1, 0], [1, 1, 0]], dtype=torch.bool)
    for dtype in (torch.uint8, torch.int16):
        for dim in range(4):
            expected = cases.bits((3, 3, 3, 3 if dim == 3 else 16), dtype).clone()
            actual = spread(expected, dim, device)
            for name, tensor in ((backend, actual), ("reference", expected)):
                realign([tensor], keep.to(tensor.device), name, width=3, start=0)
                gather_rows([tensor], [2, 0, 1], name)
            assert torch.equal(raw(actual.contiguous()).cpu(), raw(expected)), (dtype, dim)
            del actual
    for dim in range(2):
        actual = realign([], spread(keep, dim, device), backend, width=2, start=0)
        assert_same_values(actual[1:], realign([], keep, "reference")[1:], device)
    logits = cases.logits(3, 2, 3, torch.float16)
    draft = logits.argmax(-1)[:, :-1]
    for dim in range(3):
        actual = accept(spread(logits, dim, device), draft.to(device), backend)
        assert_same_values(actual, accept(logits, draft, "reference"), device)


def check_accept(backend, device, rounds=1):
    cases = Cases(14)
    shapes = [(3, 0, 17), (2, 2, 1), (5, 4, 257), (2, 1, 4096), (2, 1, 9001), (2, 40, 5)]
    for turn in range(min(rounds, len(FLOATS))):
        for i, shape in enumerate(shapes + [(8, 5, 50257), (3, 2, 151936)] * (rounds > 1)):
            logits = cases.logits(*shape, FLOATS[(i + turn) % len(FLOATS)])
            compare_accept(backend, device, logits, cases.draft(logits))
    logits = cases.logits(1, 1, 70001, torch.bfloat16)
    logits[0, 0, 65537] = logits[0, 1, -1] = 9
    compare_accept(backend, device, logits, cases.draft(logits))
    compare_accept(backend, device, logits[..., -9:], torch.tensor([[-1]]))


def check_accept_layouts(backend, device, rounds=1):
    cases = Cases(15)
    for dtype in (torch.bfloat16, torch.float32, torch.float16, torch.float64)[:rounds]:
        whole = cases.logits(3, 4, 96, dtype)
        for logits in (
            whole[:, -3:],
            whole[:, :2, 1:70],
            whole[:, ::2, ::3],
            whole[:, :, :3].permute(2, 0, 1),
            whole[:1, :2].expand(3, 2, 96),
        ):
            draft = cases.draft(logits).T.repeat_interleave(2, dim=0)[::2].T
            compare_accept(backend, device, logits, draft)


def check_argmax_rules(backend, device, rounds=1):
    """Each row is a background with two marked values, which fall in different lanes, warps and tiles."""
    cases = Cases(16)
    for dtype in FLOATS:
        tiny = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
        rows = [
            (0.0, 1.0, 1.0),
            (1.0, INF, NAN),
            (-1.0, NAN, INF),
            (1.0, -NAN, NAN),
            (1.0, NAN, -NAN),
            (0.0, INF, INF),
            (-1.0, -0.0, 0.0),
            (-1.0, 0.0, -0.0),
            (-INF, -INF, -INF),
            (NAN, NAN, NAN),
            (-INF, -3.0, -2.0),
            (0.0, -tiny, tiny),
            (0.0, 1.0, 1.0 + torch.finfo(dtype).eps),
        ]
        for size in (4500 if dtype == torch.bfloat16 else 300, 2, 33, 70001, 1025, 9000)[:rounds]:
            logits = torch.empty(len(rows), 1, size, dtype=dtype)
            for row, (background, first, second) in zip(logits[:, 0], rows, strict=True):
                row.fill_(background)
                places = [cases.between(0, size // 2 - 1), cases.between(size // 2, size - 1)]
                row[places] = torch.tensor([first, second], dtype=torch.float64).to(dtype)
            logits[3, 0].view(torch.uint8)[dtype.itemsize - 1 :: dtype.itemsize][: size // 2] |= 128  # sign
            compare_accept(backend, device, logits, torch.zeros(len(rows), 0, dtype=torch.int64))


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]
