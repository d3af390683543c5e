"""A simulated loop under the real tally, whose clock is the sum of the costs that it makes up."""

import math
import random
from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass, replace
from types import SimpleNamespace

from batchspec.cache.batch import MAX_DECODE_TOKENS
from batchspec.cache.buckets import bucket, power_of_two
from batchspec.drafters.proposer import DraftCost
from batchspec.engine.cost_curve import LOGITS
from batchspec.engine.draft_length import DraftLength
from batchspec.engine.loop import Outcome
from batchspec.engine.tally import FixedLength, Tally
from batchspec.stats import Stats

GOES_ON = 0.85  # the chance that a repeated passage has one more token


def curve(points):
    """Milliseconds by tokens: straight between the points, and on past the last."""
    sizes = list(points)

    def milliseconds(tokens):
        above = min(bisect(sizes, tokens), len(sizes) - 1)
        low, high = sizes[above - 1], sizes[above]
        return points[low] + (points[high] - points[low]) * (tokens - low) / (high - low)

    return milliseconds


def tiled(milliseconds, tile):
    """The curve of a kernel that pays for the whole of its last tile."""
    return lambda tokens: milliseconds(tokens if tokens <= tile else -(-tokens // tile) * tile)


@dataclass(frozen=True)
class Machine:
    target: object
    draft: object
    device: str = "cpu"
    share: float = 0.08  # the decoder's first guess at the draft's cost
    noise: float = 0.1
    graphed: tuple = ()  # the models whose decode batches replay graphs
    aligned: bool = False  # or ragged, where short prefills replay graphs too
    eager: float = 0  # the least that a forward takes outside a graph
    capture: float = 0  # what the first use of a graph adds
    compilation: float = 0  # likewise outside graphs, for each power of two, and unannounced
    host: float = 0  # for each forward and for the round, and on no stage's clock


# The CPUs follow timings on 2 cores, of SmolLM2-1.7B but for the 360M on a Zen 4. The GPU is an estimate.
XEON = curve({1: 195, 4: 205, 8: 224, 16: 370, 32: 846, 512: 11000})
ZEN3 = curve({1: 185, 4: 253, 8: 372, 16: 664, 32: 1290, 512: 16900})
ZEN3_KERNELS = curve({1: 130, 4: 143, 8: 235, 16: 437, 32: 840, 512: 10200})
ZEN4 = curve({1: 78, 8: 92, 16: 119, 22: 150, 32: 175, 378: 1400})
ZEN5 = curve({1: 112, 4: 118, 8: 140, 16: 175, 32: 277, 512: 3450})
H100 = Machine(
    curve({1: 7.4, 32: 8.2, 128: 10, 256: 13.5, 2048: 62}),
    curve({1: 1.4, 32: 1.7, 2048: 9}),
    "cuda",
    noise=0.02,
    graphed=("target", "draft"),
    eager=30,
    capture=100,
    compilation=100,
    host=0.1,
)
MACHINES = {
    "xeon": Machine(XEON, curve({1: 11, 4: 13, 32: 60, 512: 850})),
    "zen3": Machine(ZEN3, curve({1: 11, 4: 16, 32: 90, 512: 1400})),
    "zen3-slow-draft": Machine(ZEN3, curve({1: 42, 4: 60, 32: 190, 512: 2900})),
    "zen4-360m": Machine(ZEN4, curve({1: 11, 8: 16, 14: 21, 100: 105, 378: 265}), share=0.19, noise=0.15),
    "zen5": Machine(ZEN5, curve({1: 7, 4: 8, 32: 26, 512: 330})),
    "zen3-tiles": Machine(tiled(ZEN3_KERNELS, 8), curve({1: 9, 4: 12, 32: 45, 512: 700}), noise=0.05),
    "h100": H100,
    "h100-aligned": replace(H100, aligned=True),
    "h100-eager-draft": replace(H100, graphed=("target",), share=0.78),
    "h100-failed-capture": replace(H100, graphed=("target",)),
    "h100-eager": replace(H100, graphed=(), share=0.78),
}


@dataclass(frozen=True)
class Workload:
    requests: int
    prompts: tuple = (36, 84)  # the least and the most tokens
    budget: int = 48
    answers: tuple | None = None  # likewise, if EOS ends them
    stagger: int = 0  # the most by which a budget differs
    first_prompt: int = 0  # its tokens, if it is unlike the others


@dataclass(eq=False)
class Request:
    agrees: list  # for each token of the answer, whether the draft has it
    repeats: list  # likewise, whether a lookup has it
    num_prompt_tokens: int
    remaining: int
    backlog: int
    cached: int = 0
    finish_reason: str | None = None

    def __post_init__(self):
        self.tokens = [0] * self.num_prompt_tokens


@dataclass
class Simulation:
    """One decoder. Its graphs last from call to call, and the time to make them is left out of its speed."""

    machine: Machine
    agreement: float = 0.72
    head: DraftCost | None = None  # which reads no prompts. Otherwise the draft is a model.
    seed: int = 0
    repeats: float = 0  # the share of the tokens that lie in passages which a lookup finds

    def __post_init__(self):
        self.rng, self.speed = random.Random(self.seed), 0.0
        self.cost = self.head or DraftCost(self.machine.share, packs_prompts=not self.machine.aligned)
        self.seen, self.read, self.lengths, self.sizes = set(), 0, [], []
        self.workspace = SimpleNamespace(num_captures=0)
        self.cache = self.cache_of("target")
        self.proposer = SimpleNamespace(
            backlog=lambda row: row.backlog,
            caches=[self.cache_of("draft")],
            offers=lambda rows: [self.offer(row) for row in rows],
            take=lambda offers: setattr(self, "taken", offers),
        )
        self.caches = []

    def cache_of(self, model):
        return SimpleNamespace(
            packs_tightly=not self.machine.aligned and model not in self.machine.graphed,
            num_shared_tokens=0,
            lengths=lambda rows: [row.cached for row in rows],
            limit=lambda rows, counts: counts,
        )

    def policy(self):
        return DraftLength(self.cost, self.machine.device)

    def request(self, index, work):
        """Rows differ in how often the draft agrees, and it agrees in runs."""
        rng, p = random.Random(f"{self.seed} {index}"), self.agreement
        rate = rng.betavariate(25 * p, 25 * (1 - p)) if 0 < p < 1 else p
        prompt, agrees = rng.randint(*work.prompts), [rng.random() < rate]
        budget = work.budget + (rng.randint(-work.stagger, work.stagger) if work.stagger else 0)
        for _ in range((rng.randint(*work.answers) if work.answers else budget) - 1):
            agrees.append(agrees[-1] if rng.random() < 0.1 else rng.random() < rate)
        prompt = work.first_prompt if work.first_prompt and not index else prompt
        repeats = [False] * len(agrees)
        for place in range(1, len(agrees)) if self.repeats else ():
            starts = (1 - GOES_ON) * self.repeats / (1 - self.repeats)
            repeats[place] = rng.random() < (GOES_ON if repeats[place - 1] else starts)
        return Request(agrees, repeats, prompt, budget, 0 if self.head else prompt)

    def offer(self, row):
        """A lookup knows when it is within a passage."""
        made = len(row.tokens) - row.num_prompt_tokens
        within = made and row.repeats[made - 1]
        return [GOES_ON**place for place in range(1, min(MAX_DECODE_TOKENS, row.remaining))] if within else []

    def tokens_per_second(self, policy, batch, work):
        """One call, with a policy or a fixed k."""
        self.taken = None
        self.clock, self.meter = 0.0, SimpleNamespace(stats=Stats(), end_round=lambda: self.seconds)
        tally = Tally(FixedLength(policy, self.machine.device) if isinstance(policy, int) else policy)
        queue, live = [self.request(index, work) for index in range(work.requests)], []
        while queue or live:
            while queue and len(live) < batch:
                live.append(queue.pop())
            tally.run(self, live)
            live = [row for row in live if not row.finish_reason]
        return 1000 * self.meter.stats.num_generated_tokens / self.clock

    def round(self, rows, counts):
        assert all(0 <= count < row.remaining for count, row in zip(counts, rows, strict=True))
        self.speed = 0.98 * self.speed + self.rng.gauss(0, self.machine.noise / 3)
        self.seconds, self.clock = defaultdict(float), self.clock + self.machine.host
        taken = self.taken or [False] * len(rows)
        drafted = [0 if offer else count for count, offer in zip(counts, taken, strict=True)]
        self.lengths.append(max(drafted))
        self.sizes.append(len(rows) + sum(counts))
        for step in range(max(drafted) if self.cost.per_token else any(drafted)):
            going = [row for row, count in zip(rows, drafted, strict=True) if count > step]
            self.feed("draft", [0 if step else max(row.backlog - 1, 0) for row in going], [1] * len(going))
        self.feed("target", [len(row.tokens) - 1 - row.cached for row in rows], [n + 1 for n in counts])

        accepted = []
        for row, count, offer in zip(rows, counts, taken, strict=True):
            made, last = len(row.tokens) - row.num_prompt_tokens, len(row.agrees) - 1
            right = row.repeats if offer else row.agrees
            accepted.append(hits := [*right[made : min(made + count, last)], False].index(False))
            row.tokens += [0] * (hits + 1)
            row.cached, row.remaining = len(row.tokens) - 1, row.remaining - hits - 1
            if not self.head:
                row.backlog = 1 + (hits == count) if count and not offer else row.backlog + hits + 1
            if made + hits == last:
                row.finish_reason = "stop" if row.remaining else "length"
        return Outcome(counts, accepted, counts, accepted)

    def feed(self, model, backlogs, scored):
        """The forwards that a cache plans for rows with these backlogs and these tokens to score."""
        stage = "verify" if model == "target" else "draft"
        behind = max(backlogs) > 1 if self.machine.aligned else sum(backlogs) > len(backlogs)
        self.read += sum(backlogs) * (behind and model == "draft")
        if behind and not self.machine.aligned and model not in self.machine.graphed:
            for tokens in self.chunks(sum(backlogs) + sum(scored)):
                self.forward(model, tokens, None, (stage,), (stage, "prefill"))
        elif self.machine.aligned:
            for group in like_lengths(backlogs) if behind else ():
                for tokens in self.chunks(len(group) * group[0]):
                    self.forward(model, tokens, None, (stage,), (stage, "prefill"))
            size = bucket(len(scored)), max(scored) + (1 in backlogs)
            self.forward(model, math.prod(size), size, (stage,))
        else:
            for tokens in self.chunks(sum(backlogs), 1024) if behind else ():
                size = key = max(8, bucket(tokens))
                if max(backlogs) > MAX_DECODE_TOKENS:
                    size = 64 * bucket(-(-tokens // 64), per_doubling=4)
                    key = "prompts", size
                self.forward(model, size, key, (stage,), (stage, "prefill"))
            tokens = sum(scored) + (0 if behind else sum(backlogs))
            if model in self.machine.graphed:
                tokens = max(8, bucket(max(tokens, len(scored) * max(scored))))
            self.forward(model, tokens, tokens, (stage,), logits=len(scored) * max(scored))

    def chunks(self, tokens, on_gpu=2048):
        most = 512 if self.machine.device == "cpu" else on_gpu
        return [min(most, tokens - start) for start in range(0, tokens, most)]

    def forward(self, model, tokens, graph, *stages, logits=0):
        """The clock gets its true cost. The stages get it with noise, and with what its first use adds."""
        machine, replays = self.machine, graph is not None and model in self.machine.graphed
        true = getattr(machine, model)(tokens)
        if logits > tokens:
            true += LOGITS * (getattr(machine, model)(logits) - true)
        true = max(true, 0 if replays else machine.eager)
        size = model, replays, graph if replays else power_of_two(tokens)
        once = (machine.capture if replays else machine.compilation) * (size not in self.seen)
        self.workspace.num_captures += replays and size not in self.seen
        self.seen.add(size)
        stall = 2.5 if self.rng.random() < machine.noise / 5 else 1
        told = true * stall * math.exp(self.speed + self.rng.gauss(0, machine.noise)) + once
        self.clock += true + machine.host
        for stage in stages:
            self.seconds[stage] += told / 1000


def like_lengths(backlogs):
    """The groups of an aligned prefill, of which an eighth may be filler."""
    groups = []
    for length in sorted((length for length in backlogs if length > 1), reverse=True):
        if groups and sum(groups[-1]) + length >= 0.875 * groups[-1][0] * (len(groups[-1]) + 1):
            groups[-1].append(length)
        else:
            groups.append([length])
    return groups
