"""Seeded inputs for the realign family, and raw views of their memory. Everything is made on the CPU."""

import math

import torch

DTYPES = (
    torch.bool,
    torch.int8,
    torch.float8_e4m3fn,
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.int64,
    torch.float64,
    torch.complex128,
)
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Cases:
    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator)

    def between(self, low, high):
        return int(self.integers(low, high + 1))

    def pick(self, options):
        return options[self.between(0, len(options) - 1)]

    def bits(self, shape, dtype=torch.bfloat16):
        """Random bytes, none of them zero, with unused ones on both sides to show a stray store."""
        size = math.prod(shape) * dtype.itemsize
        memory = torch.randint(1, 256, (size + 128,), generator=self.generator, dtype=torch.uint8)
        return memory.view(dtype)[64 // dtype.itemsize :][: math.prod(shape)].view(shape)

    def views(self, layout, shape, dtype=torch.bfloat16):
        """One or two `[B, H, S, D]` tensors in one of the LAYOUTS."""
        return LAYOUTS[layout](lambda *sizes: self.bits(sizes, dtype), *shape)

    def keep(self, rows, slots, density=0.6):
        return torch.rand(rows, slots, generator=self.generator) < density

    def round_keep(self, rows, slots, drafts=5):
        """As after a round of decoding: padding, then live slots, then rejected drafts."""
        columns = torch.arange(slots)
        first, rejected = self.integers(0, slots // 3 + 1, rows, 1), self.integers(0, drafts + 1, rows, 1)
        return (columns >= first) & (columns < slots - rejected)

    def logits(self, rows, drafts, vocabulary, dtype=torch.float32):
        return torch.randn(rows, drafts + 1, vocabulary, generator=self.generator).to(dtype)

    def draft(self, logits):
        """Right, but for one token at a different place in each row. The first row is wholly right."""
        draft = logits.argmax(-1)[:, :-1].clone()
        for row in range(1, len(draft) if draft.numel() else 0):
            draft[row, (row - 1) % draft.shape[1]] += self.pick((1, -1, 2**32))
        return draft


LAYOUTS = {
    "contiguous": lambda new, b, h, s, d: [new(b, h, s, d)],
    "window": lambda new, b, h, s, d: [new(b + 1, h + 1, s + 5, d)[1:, :h, 3 : 3 + s]],
    "slots_outside_heads": lambda new, b, h, s, d: [new(b, s, h, d).transpose(1, 2)],
    "slots_outermost": lambda new, b, h, s, d: [new(s, b, h, d).permute(1, 2, 0, 3)],
    "slots_innermost": lambda new, b, h, s, d: [new(b, h, d, s).transpose(2, 3)],
    "off_by_one": lambda new, b, h, s, d: [new(b * h * s * d + 1)[1:].view(b, h, s, d)],
    "padded_slots": lambda new, b, h, s, d: [new(b, h, s, d + 3)[..., 2 : 2 + d]],
    "every_other": lambda new, b, h, s, d: [new(b, h, 2 * s, 2 * d)[:, :, ::2, 1::2]],
    "fused": lambda new, b, h, s, d: list(new(b, h, s, 2, d).unbind(3)),
    "interleaved": lambda new, b, h, s, d: list(new(b, h, s, d, 2).unbind(4)),
}


def raw(tensor):
    """Every byte of a tensor's storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def twins(tensors, device):
    """Copies on a device, with the same strides, offsets, sharing and surrounding bytes."""
    storages, copies = {}, []
    for tensor in tensors:
        key = tensor.untyped_storage().data_ptr()
        if key not in storages:
            storages[key] = raw(tensor).to(device, copy=True).untyped_storage()
        copy = torch.empty(0, dtype=tensor.dtype, device=device)
        copies.append(copy.set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride()))
    return copies


def describe(tensor):
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def assert_same_memory(actual, expected):
    assert [describe(tensor) for tensor in actual] == [describe(tensor) for tensor in expected]
    for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        wrong = (raw(ours).cpu() != raw(theirs).cpu()).nonzero().flatten().tolist()
        assert not wrong, f"{len(wrong)} bytes differ from byte {wrong[0]} of kv[{i}], {describe(ours)}"


def assert_same_values(actual, expected, device):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.device.type == torch.device(device).type
        assert ours.is_contiguous()
        assert ours.dtype == theirs.dtype and torch.equal(ours.cpu(), theirs), f"{ours} is not {theirs}"
