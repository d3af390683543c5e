"""A simulated decoder, whose clock is the sum of the costs that it makes up."""

import math
import random
from bisect import bisect
from dataclasses import dataclass, field

from batchspec.drafters.proposer import DraftCost
from batchspec.engine.draft_length import DraftLength, Ratio, Round, Row


def curve(points):
    """Milliseconds by tokens: straight between the points, and on past the last."""
    sizes = list(points)

    def milliseconds(tokens):
        above = min(bisect(sizes, tokens), len(sizes) - 1)
        low, high = sizes[above - 1], sizes[above]
        return points[low] + (points[high] - points[low]) * (tokens - low) / (high - low)

    return milliseconds


@dataclass(frozen=True)
class Machine:
    target: object
    draft: object
    device: str = "cpu"
    noise: float = 0.1
    eager: float = 0  # the least that a forward takes outside a graph, if it has graphs
    first_use: float = 0  # what compiling or capturing adds to the first forward of a size


# The CPUs' targets follow timings of SmolLM2-1.7B on 2 cores. The other curves are estimates.
XEON = curve({1: 195, 4: 205, 8: 224, 16: 370, 32: 846, 512: 11000})
ZEN3 = curve({1: 185, 4: 253, 8: 372, 16: 664, 32: 1290, 512: 16900})
ZEN5 = curve({1: 112, 4: 118, 8: 140, 16: 175, 32: 277, 512: 3450})
H100 = curve({1: 7.4, 32: 8.2, 128: 10, 256: 13.5, 2048: 62})
SMALL_MODEL = DraftCost(0.08)
MACHINES = {
    "xeon": Machine(XEON, curve({1: 11, 4: 13, 32: 60, 512: 850})),
    "zen3": Machine(ZEN3, curve({1: 11, 4: 16, 32: 90, 512: 1400})),
    "zen3-slow-draft": Machine(ZEN3, curve({1: 42, 4: 60, 32: 190, 512: 2900})),
    "zen5": Machine(ZEN5, curve({1: 7, 4: 8, 32: 26, 512: 330})),
    "h100": Machine(H100, curve({1: 1.4, 32: 1.7, 2048: 9}), "cuda", 0.02, eager=35, first_use=100),
}


@dataclass
class Request:
    agrees: list  # by position, whether the draft has the target's token there
    unread: int  # by the target
    backlog: int
    made: int = 0
    acceptance: Ratio = field(default_factory=Ratio)


@dataclass
class Simulation:
    machine: Machine
    agreement: float = 0.72
    cost: DraftCost = SMALL_MODEL
    reads_prompts: bool = True  # a head does not
    seed: int = 0

    def __post_init__(self):
        self.rng, self.speed, self.seen = random.Random(self.seed), 0.0, set()
        self.read, self.lengths = 0, []

    def policy(self):
        return DraftLength(self.cost, self.machine.device)

    def forward(self, model, tokens, steady=True):
        """The milliseconds that the clock counts, and those, with noise and first uses, that are told."""
        if self.machine.eager and steady:
            tokens = 2 ** math.ceil(math.log2(tokens))
        true = max(model(tokens), 0 if steady else self.machine.eager)
        size = model, tokens if steady else 0
        once = self.machine.first_use * (size not in self.seen)
        self.seen.add(size)
        stall = 2.5 if self.rng.random() < self.machine.noise / 5 else 1
        return true, true * stall * math.exp(self.speed + self.rng.gauss(0, self.machine.noise)) + once

    def request(self, index, prompt, budget):
        """Rows differ in how often the draft agrees, and it agrees in runs."""
        rng, p = random.Random(f"{self.seed} {index}"), self.agreement
        rate = rng.betavariate(25 * p, 25 * (1 - p)) if 0 < p < 1 else p
        agrees = [rng.random() < rate]
        while len(agrees) < budget:
            agrees.append(agrees[-1] if rng.random() < 0.1 else rng.random() < rate)
        prompt = round(prompt * rng.uniform(0.6, 1.4))
        return Request(agrees, prompt, prompt * self.reads_prompts)

    def tokens_per_second(self, policy, batch, requests=60, prompt=60, budget=48):
        queue = [self.request(index, prompt, budget) for index in range(requests)]
        live, clock = [], 0.0
        while queue or live:
            while queue and len(live) < batch:
                live.append(queue.pop())
            clock += self.round(policy, live)
            live = [request for request in live if request.made < budget]
        return 1000 * requests * budget / clock

    def round(self, policy, live):
        self.speed = 0.98 * self.speed + self.rng.gauss(0, self.machine.noise / 3)
        rows = [Row(len(one.agrees) - one.made, one.backlog, one.acceptance) for one in live]
        fixed = isinstance(policy, int)
        asked = [min(policy, row.remaining - 1) for row in rows] if fixed else policy.choose(rows)
        assert all(0 <= count < row.remaining for count, row in zip(asked, rows, strict=True))
        self.lengths.append(max(asked))

        backlogs = [row.backlog for row, count in zip(rows, asked, strict=True) if count]
        behind = sum(backlogs) > 2 * len(backlogs)
        self.read += sum(backlogs) * behind
        sizes = [sum(count > step for count in asked) for step in range(max(asked))]
        steps = [self.forward(self.machine.draft, sum(backlogs), steady=False)] if behind else []
        for size in sizes[behind : None if self.cost.per_token else 1]:
            steps.append(self.forward(self.machine.draft, size))
        fed = sum(one.unread for one in live) + sum(asked)
        verify = self.forward(self.machine.target, fed, steady=fed == len(live) + sum(asked))

        accepted = []
        for one, count in zip(live, asked, strict=True):
            hits = [*one.agrees[one.made : one.made + count], False].index(False)
            accepted.append(hits)
            one.made, one.unread = one.made + hits + 1, 1
            one.backlog = self.reads_prompts * (1 + (hits == count) if count else one.backlog + 1)
        if not fixed:
            told = verify[1], sum(step[1] for step in steps), steps[0][1] if behind else 0
            policy.observe(Round(rows, asked, asked, accepted, fed, *(ms / 1000 for ms in told)))
        return verify[0] + sum(step[0] for step in steps)
