"""Checks of the ops on recurrent state, for any backend. Each takes the backend's name and a device."""

import random

import torch

from specdec_kernels import backends
from specdec_kernels.ops.state import (
    StateBatch,
    StateRow,
    causal_conv,
    entry_size,
    gated_scan,
    roll_back_state,
)

SLOTS, DEPTH = 4, 5


class Layers:
    """A convolution and a scan. Journals begin as NaN, so that reading an unwritten entry shows."""

    def __init__(self, backend, device, shape=(2, 4, 6, 20), channels=21, width=4, dtype=torch.float32):
        self.backend, self.device, self.shape, self.dtype = backend, device, shape, dtype
        self.generator = torch.Generator().manual_seed(0)
        self.weight, self.bias = self.floats(channels, width).to(dtype), self.floats(channels).to(dtype)
        self.states = [
            torch.zeros(1, SLOTS, width - 1, channels, dtype=dtype, device=device),
            torch.zeros(1, SLOTS, *shape[1:], device=device),
        ]
        self.journals = [
            state.new_full((1, SLOTS, DEPTH, size), torch.nan)
            for state, size in zip(self.states, (channels, entry_size(*shape)), strict=True)
        ]

    def floats(self, *shape):
        return (torch.rand(shape, generator=self.generator) - 0.5).to(self.device)

    def tokens(self, count):
        """The input of the convolution, then the query, key, value, decay and beta."""
        groups, heads, key_dim, value_dim = self.shape
        x = self.floats(count, len(self.weight)).to(self.dtype)
        vectors = [self.floats(count, groups, key_dim) * 2 / key_dim**0.5 for _ in range(2)]
        gates = [self.floats(count, heads) / 2 + 0.7 for _ in range(2)]
        return [x, *vectors, self.floats(count, heads, value_dim), *gates]

    def forward(self, tokens, rows, delta=True):
        batch, (x, *inputs, beta) = StateBatch.plan(rows).to(self.device), tokens
        conv, scan = (
            (s[0], j[0], batch, self.backend) for s, j in zip(self.states, self.journals, strict=True)
        )
        return causal_conv(x, self.weight, self.bias, *conv), gated_scan(
            *inputs, beta if delta else None, *scan
        )


def by_definition(layers, tokens, delta):
    """One row's outputs in float64."""
    x, query, key, value, decay, beta = (tensor.cpu().double() for tensor in tokens)
    weight, bias = layers.weight.cpu().double(), layers.bias.cpu().double()
    convolved = torch.conv1d(x.T[None], weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(bias))
    groups, heads, key_dim, value_dim = layers.shape
    query, key = (tensor.repeat_interleave(heads // groups, 1) for tensor in (query, key))
    state, outputs = torch.zeros(heads, key_dim, value_dim, dtype=torch.float64), []
    for t in range(len(x)):
        state = state * decay[t, :, None, None]
        write = (
            beta[t, :, None] * (value[t] - torch.einsum("hk,hkv->hv", key[t], state)) if delta else value[t]
        )
        state = state + torch.einsum("hk,hv->hkv", key[t], write)
        outputs.append(torch.einsum("hk,hkv->hv", query[t], state))
    return convolved[0].T[: len(x)], torch.stack(outputs)


def check_against_the_definition(backend, device):
    for delta, shape, channels, width, dtype in [
        (True, (1, 2, 9, 70), 260, 4, torch.bfloat16),
        (False, (1, 1, 130, 40), 7, 3, torch.float32),
        (True, (1, 1, 1, 1), 16, 1, torch.float16),
    ]:
        layers = Layers(backend, device, shape, channels, width, dtype)
        tokens = layers.tokens(21)
        rows = [StateRow(0, 18, 2, 16, 0), StateRow(0, 0, 2, 0, 0), StateRow(19, 1, 0, 1, 0)]
        outputs = layers.forward(tokens, rows, delta)
        for span in (slice(0, 18), slice(19, 20)):
            wanted = by_definition(layers, [tensor[span] for tensor in tokens], delta)
            for out, expected in zip(outputs, wanted, strict=True):
                error = 1e-5 + torch.finfo(out.dtype).eps
                torch.testing.assert_close(out[span].cpu().double(), expected, rtol=error, atol=1e-5)
        assert not any(out[[18, 20]].any() for out in outputs)


def check_drafts_leave_no_trace(backend, device):
    """Rows draft over two forwards and keep a part. The kept tokens alone give the same bits."""
    for seed, delta in enumerate((True, False)):
        choose = random.Random(seed)
        layers, plain = (Layers(backend, device, (1, 2, 6, 20)) for _ in range(2))
        kept = {slot: [] for slot in (3, 0, 1)}
        for _ in range(4):
            drafts = {slot: [] for slot in choose.sample(list(kept), 2)}
            for step in range(2):
                rows = []
                for slot, pending in drafts.items():
                    firm = 0 if step else choose.randint(1, 3)
                    first = rows[-1].first + rows[-1].new if rows else 0
                    rows.append(StateRow(first, firm + choose.randint(step, 2), slot, firm, len(pending)))
                tokens = layers.tokens(sum(row.new for row in rows))
                seen = list(zip(*tokens, *layers.forward(tokens, rows, delta), strict=True))
                for row in rows:
                    kept[row.slot] += seen[row.first :][: row.firm]
                    drafts[row.slot] += seen[row.first :][row.firm : row.new]
            counts = [choose.randint(0, len(pending)) for pending in drafts.values()]
            roll_back_state(layers.states, layers.journals, list(drafts), counts, backend)
            for (slot, pending), count in zip(drafts.items(), counts, strict=True):
                kept[slot] += pending[:count]
        for slot, seen in kept.items():
            if seen:
                *tokens, convolved, scanned = map(torch.stack, zip(*seen, strict=True))
                outputs = plain.forward(tokens, [StateRow(0, len(seen), slot, len(seen), 0)], delta)
                assert torch.equal(outputs[0], convolved) and torch.equal(outputs[1], scanned)
        assert all(map(torch.equal, layers.states, plain.states))


def check_rollback_has_the_bits_of_the_reference(backend, device):
    generator = torch.Generator().manual_seed(0)
    kinds = [((3, 150), 150, torch.bfloat16), ((1, 5), 5, torch.float32), ((0, 4), 4, torch.float16)]
    kinds += [(shape[1:], entry_size(*shape), torch.float32) for shape in [(2, 4, 5, 70), (1, 1, 130, 33)]]
    states = [torch.randn(2, SLOTS, *shape, generator=generator).to(dtype) for shape, _, dtype in kinds]
    journals = [torch.randn(2, SLOTS, DEPTH, size, generator=generator).to(dtype) for _, size, dtype in kinds]
    slots, counts = [3, 1, 0], [DEPTH, 0, 2]
    for journal in journals:
        journal[:, 1:3] = journal[:, 0, 2:] = torch.nan
    found, before = [state.to(device, copy=True) for state in states], states[3].clone()
    roll_back_state(found, [journal.to(device) for journal in journals], slots, counts, backend)
    roll_back_state(states, journals, slots, counts, "reference")
    assert all(torch.equal(ours.cpu(), theirs) for ours, theirs in zip(found, states, strict=True))
    assert [torch.equal(states[3][:, slot], before[:, slot]) for slot in range(SLOTS)] == [0, 1, 1, 0]


def check_the_self_check(backend, device):
    assert backends.self_check(backend, "state", torch.device(device)) is None


CHECKS = [
    check_against_the_definition,
    check_drafts_leave_no_trace,
    check_rollback_has_the_bits_of_the_reference,
    check_the_self_check,
]
