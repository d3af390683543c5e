"""Time decoders that take turns by the round, so that all meet the same changes in a machine's speed."""

import sys
import time
from collections import deque
from collections.abc import Collection

from batchspec import Decoder
from batchspec.compare import Tokens
from bench import methods
from bench.measure import Record, Results, Turn, begin, summarise
from bench.workloads import Models


def measure(
    results: Results,
    group: Record,
    models: Models,
    names: list[str],
    prompts: list[Tokens],
    max_new_tokens: int,
    repeats: int,
    once: Collection[str] = (),
    temperature: float = 0.0,
) -> None:
    """Each repeat has new decoders, so that its time includes finding k."""
    begin(group, prompts, repeats)
    batch_size = group["batch_size"]
    sampling: Record = (
        {"do_sample": True, "temperature": temperature, "seed": 0} if temperature else {"do_sample": False}
    )
    history: dict[str, list[Turn]] = {name: [] for name in names}
    decoders: dict[str, Decoder] = {}
    for repeat in range(repeats):
        # Whole prefills cannot be interleaved, so each repeat starts with another method.
        order = deque(name for name in names if not (repeat and name in once))
        order.rotate(-repeat)
        for name in order:
            if name not in decoders or methods.chooses_k(name):  # a fixed k learns nothing
                decoders[name] = methods.make_decoder(name, models, batch_size)
        streams = {
            name: decoders[name].stream(prompts, max_new_tokens=max_new_tokens, **sampling) for name in order
        }
        seconds, made = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0)
        outputs: dict[str, list[Tokens]] = {name: [] for name in names}
        while streams:
            name = min(streams, key=made.__getitem__)
            start = time.perf_counter()
            update = next(streams[name], None)
            seconds[name] += time.perf_counter() - start
            if update is None:
                del streams[name]
                continue
            made[name] += len(update.token_ids)
            if update.result:
                outputs[name].append(list(update.result.token_ids))
        for name in order:
            history[name].append(Turn(seconds[name], outputs[name], decoders[name].stats.to_dict()))
            results.put(group, name, summarise(history[name]) | {"in_step": True})
            print(f"batch {batch_size} {name}: {seconds[name]:.1f} s", file=sys.stderr)
