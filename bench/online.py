"""Latency when requests arrive at random: the paper's online experiment.

    python -m bench.online --questions question.jsonl --rates 0.5 1

Arrivals are a Poisson process, and each request asks for 1/8 of --max-new-tokens to all of them. Every method
gets the same requests, and has a clock of its own that runs while it works and jumps while it is idle.
So no time is spent waiting, and the methods take turns by the step, which cancels a machine's drift.

`generate` takes up to a batch of the waiting requests, and answers them when the longest is done.
Its first token counts as soon as it is computed.
"""

import argparse
import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchspec.compare import Tokens, match, plain_generate
from bench import measure, methods, workloads


@dataclass
class Arrival:
    at: float
    prompt: Tokens
    max_new_tokens: int
    first_token_at: float | None = None
    done_at: float = 0.0
    output: Tokens | None = None


def arrivals(prompts: list[Tokens], rate: float, max_new_tokens: int, seed: int) -> list[Arrival]:
    rng = np.random.default_rng(seed)
    times = rng.exponential(1 / rate, len(prompts)).cumsum().tolist()
    budgets = rng.integers(max(1, max_new_tokens // 8), max_new_tokens + 1, len(prompts)).tolist()
    return [Arrival(*fields) for fields in zip(times, prompts, budgets, strict=True)]


def serve_engine(decoder: Any, requests: list[Arrival]) -> Iterator[float]:
    """Fills in the requests, and yields its clock after each step."""
    waiting, now = deque(requests), 0.0
    with decoder.engine(do_sample=False) as engine:
        while waiting or engine.num_unfinished:
            if not engine.num_unfinished:
                now = max(now, waiting[0].at)
            start = time.perf_counter()
            while waiting and waiting[0].at <= now:
                request = waiting.popleft()
                engine.add(request.prompt, max_new_tokens=request.max_new_tokens)
            updates = engine.step()
            now += time.perf_counter() - start
            for update in updates:
                request = requests[update.index]
                request.first_token_at = request.first_token_at or now
                if update.result:
                    request.done_at, request.output = now, list(update.result.token_ids)
            yield now


class _Stopwatch:
    """A streamer for `generate`, which hands it the prompts and then each step's tokens."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self.seconds: list[float] = []

    def put(self, _: object = None) -> None:
        self.seconds.append(time.perf_counter() - self._start)

    end = put


def serve_generate(target: Any, batch_size: int, requests: list[Arrival]) -> Iterator[float]:
    waiting, now = deque(requests), 0.0
    while waiting:
        now = max(now, waiting[0].at)
        batch = [waiting.popleft() for _ in range(min(batch_size, sum(one.at <= now for one in waiting)))]
        watch, longest = _Stopwatch(), max(one.max_new_tokens for one in batch)
        outputs = plain_generate(target, [one.prompt for one in batch], batch_size, longest, streamer=watch)
        for request, output in zip(batch, outputs, strict=True):
            request.first_token_at, request.done_at = now + watch.seconds[1], now + watch.seconds[-1]
            request.output = output[: request.max_new_tokens]
        now += watch.seconds[-1]
        yield now


def summarise(requests: list[Arrival]) -> measure.Record:
    waits = {
        "first_token_seconds": [one.first_token_at - one.at for one in requests],
        "latency_seconds": [one.done_at - one.at for one in requests],
    }
    record: measure.Record = {"new_tokens": sum(len(one.output) for one in requests)}
    for name, seconds in waits.items():
        record[name] = dict(zip(("median", "p99"), np.percentile(seconds, (50, 99)).tolist(), strict=True))
    return record


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=methods.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    workloads.add_arguments(parser, max_new_tokens=48)
    measure.add_arguments(parser, "online.json")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.2, 0.4, 0.8], help="requests a second")
    parser.add_argument("--requests", type=int, default=40, help="at each rate")
    parser.add_argument("--methods", nargs="+", default=["generate", "eqspec-2", "exspec-2", "default"])
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    [(batch_size, names)] = measure.parse_plan(parser, [[str(args.batch_size), *args.methods]])
    if min(args.rates) <= 0:
        parser.error("--rates must be positive")
    if refused := set(names) & set(methods.STOCK) - {"generate"}:
        parser.error(f"{', '.join(refused)} cannot be served here")
    rows = workloads.workload_rows("short", args.requests)

    results = measure.Results(args, workloads.settings(args) | {"seed": args.seed})
    prompts, models = workloads.Questions(args).encode(rows), workloads.Models.load(args)
    decoders = {name: methods.make_decoder(name, models, batch_size) for name in names if name != "generate"}

    def serve(prompts: list[Tokens], rate: float, max_new_tokens: int) -> dict[str, list[Arrival]]:
        requests = {name: arrivals(prompts, rate, max_new_tokens, args.seed) for name in names}
        servers = {
            name: serve_engine(decoders[name], requests[name])
            if name in decoders
            else serve_generate(models.target, batch_size, requests[name])
            for name in names
        }
        clocks = dict.fromkeys(names, 0.0)
        while clocks:
            name = min(clocks, key=clocks.__getitem__)
            clocks[name] = next(servers[name], None)
            if clocks[name] is None:
                del clocks[name]
        return requests

    serve([prompt[:8] for prompt in prompts[:batch_size]], 1e6, 4)  # a warm-up
    for rate in args.rates:
        group = results.group(rate=rate, requests=len(prompts), batch_size=batch_size)
        served = serve(prompts, rate, args.max_new_tokens)
        expected = [one.output for one in served[names[0]]]
        for name, requests in served.items():
            record = summarise(requests)
            record["exact_match"], record["partial_match"] = match(expected, [one.output for one in requests])
            results.put(group, name, record)
            first, total = record["first_token_seconds"], record["latency_seconds"]
            print(
                f"{rate:g} a second, {name:<10} "
                f"first token {first['median']:6.2f} s, P99 {first['p99']:6.2f} s; "
                f"whole answer {total['median']:6.2f} s, P99 {total['p99']:6.2f} s",
                flush=True,
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
