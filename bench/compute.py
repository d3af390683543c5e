"""The linear op against `F.linear` and read bandwidth, and ragged attention against SDPA, in bf16.

    python -m bench.compute --output compute.json [--quick]

Sampling, and on a GPU the fused layers, are timed against their references.
Each timing covers several layers' weights or pages, taken in turn from a pool larger than the caches. A CPU
gets the shapes of SmolLM2 1.7B and 135M; a GPU gets Qwen3-8B's, timed as graph replays by device events.

With --forwards it instead times whole forwards of those models on a CPU, against the measured limits of
read bandwidth and arithmetic. `python -m bench.on_path` chooses a narrower path than the processor's best.
"""

import argparse
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench import report, small_ops
from bench.limits import Limits
from specdec_kernels import RaggedBatch, linear, ragged_attention

DTYPE = torch.bfloat16
POOL_BYTES = 1 << 30
PAGE = RaggedBatch.PAGE_SIZE

# By device type: weights as (N, K), and heads as (query heads, key heads, dimension).
WEIGHTS = {
    "cpu": [(2048, 2048), (8192, 2048), (2048, 8192), (49152, 2048), (576, 576), (1536, 576), (576, 1536)],
    "cuda": [(4096, 4096), (1024, 4096), (12288, 4096), (4096, 12288)],
}
HEADS = {"cpu": [(32, 32, 64), (9, 3, 64)], "cuda": [(32, 8, 128)]}
ROWS = [1, 2, 4, 6, 8, 16, 32, 48, 64, 128, 512]
# (rows, cached tokens, new tokens), and then the cached tokens of all rows but the first, if they differ
BATCHES = [(1, 128, 1), (8, 128, 1), (8, 128, 4), (1, 1500, 1), (1, 1500, 6), (8, 1500, 4), (1, 1500, 512)]
LONG_BATCHES = {"cpu": [], "cuda": [(1, 16000, 1), (1, 16000, 6), (1, 16000, 512), (8, 16000, 5, 600)]}
SMALL_OP_TOKENS = {"cpu": [1, 8], "cuda": [1, 8, 48, 128]}


class Bench:
    def __init__(self, device: str, repeats: int) -> None:
        self.device, self.repeats = device, repeats
        self.backend = "triton" if device == "cuda" else "cpu"
        pattern = torch.randn(1 << 20, dtype=DTYPE, device=device)
        self.pool = pattern.repeat(POOL_BYTES // pattern.nbytes)
        self.used = 0

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=DTYPE, device=self.device)

    def cold(self, *shape: int) -> Tensor:
        """The part of the pool that was used longest ago."""
        size = math.prod(shape)
        start = self.used if self.used + size <= len(self.pool) else 0
        self.used = start + size
        return self.pool[start : self.used].view(shape)

    def time(
        self, calls: Mapping[str, Callable[..., object]], shapes: list[tuple[int, ...]], flops: int
    ) -> Any:
        """Percentiles of the seconds per call, where each call gets cold tensors of `shapes`."""
        size = sum(map(math.prod, shapes)) * DTYPE.itemsize
        if self.device == "cuda":
            layers = max(2, min(64, POOL_BYTES // 2 // size))
        else:
            layers = max(1, min((64 << 20) // size, 2 * 10**9 // max(flops, 1)))

        def prepare(call: Callable[..., object]) -> report.Call:
            arguments = [[self.cold(*shape) for shape in shapes] for _ in range(layers)]
            return lambda: [call(*tensors) for tensors in arguments]

        if self.device == "cuda":
            replays = {name: _capture(prepare(call)) for name, call in calls.items()}
            seconds = report.interleave(replays, self.repeats, timer=_event_seconds)
        else:
            seconds = report.interleave(
                calls, self.repeats, timer=lambda call: report.wall_seconds(prepare(call))
            )
        return {
            name: {key: value / layers for key, value in times.items()} for name, times in seconds.items()
        }

    def read_bandwidth(self) -> float:
        """Bytes a second of the fastest of PyTorch's plain reductions."""
        calls = {
            "sum": lambda tensor: tensor.view(torch.float32).sum(),
            "max": lambda tensor: tensor.view(torch.int32).max(),
        }
        seconds = self.time(calls, [(len(self.pool) // 4,)], flops=0)
        return float(POOL_BYTES / 4 / min(times["median"] for times in seconds.values()))

    def linear(self, shape: tuple[int, int], counts: list[int]) -> Iterator[dict[str, Any]]:
        bandwidth, size = self.read_bandwidth(), math.prod(shape) * DTYPE.itemsize
        for rows in counts:
            x, flops = self.random(rows, shape[1]), 2 * rows * math.prod(shape)
            if self.device == "cpu" and flops > 2e10:  # a vocabulary's logits are never needed for a prefill
                continue
            calls = {
                "ours": functools.partial(linear, x, backend=self.backend),
                "stock": functools.partial(F.linear, x),
            }
            seconds = self.time(calls, [shape], flops)
            ours = seconds["ours"]["median"]
            yield {
                "weight": shape,
                "rows": rows,
                "speedup": seconds["stock"]["median"] / ours,
                "gb_per_s": size / ours / 1e9,
                "share_of_read_bandwidth": size / ours / bandwidth,
                "gflop_per_s": flops / ours / 1e9,
                "read_gb_per_s": bandwidth / 1e9,
                "seconds": seconds,
            }

    def attention(
        self, heads: tuple[int, int, int], rows: int, cached: int, new: int, others: int | None = None
    ) -> dict[str, Any]:
        """SDPA gets its best case: a preallocated rectangle that holds every row, and nothing to write."""
        (query_heads, key_heads, dim), length = heads, cached + new
        count = -(-length // PAGE)
        pages = [range(row * count, (row + 1) * count) for row in range(rows)]
        counts = [cached] + [others or cached] * (rows - 1)
        batch = RaggedBatch.plan(counts, [new] * rows, pages, self.device)
        query, key, value = (self.random(rows * new, n, dim) for n in (query_heads, key_heads, key_heads))
        dense_query = query.view(rows, new, query_heads, dim).transpose(1, 2)
        mask = torch.ones(new, length, dtype=torch.bool, device=self.device).tril(cached) if new > 1 else None

        def ours(keys: Tensor, values: Tensor) -> Tensor:
            return ragged_attention(query, key, value, keys, values, batch, self.backend)

        def stock(keys: Tensor, values: Tensor) -> Tensor:
            keys, values = (t.view(rows, key_heads, -1, dim)[:, :, :length] for t in (keys, values))
            return F.scaled_dot_product_attention(dense_query, keys, values, mask, enable_gqa=True)

        flops = 2 * query_heads * dim * new * (2 * sum(counts) + rows * (new + 1))
        seconds = self.time({"ours": ours, "stock": stock}, [(rows * count, key_heads, PAGE, dim)] * 2, flops)
        median = seconds["ours"]["median"]
        return {
            "heads": heads,
            "rows": rows,
            "cached": cached,
            "new": new,
            "others": others,
            "speedup": seconds["stock"]["median"] / median,
            "gb_per_s": 2 * key_heads * (sum(counts) + rows * new) * dim * DTYPE.itemsize / median / 1e9,
            "gflop_per_s": flops / median / 1e9,
            "seconds": seconds,
        }

    def small_op(self, case: small_ops.Case, tokens: int) -> dict[str, Any]:
        backends = {"ours": self.backend, "stock": "reference"}
        calls = {name: functools.partial(case.call, backend=backend) for name, backend in backends.items()}
        seconds = self.time(calls, case.shapes, flops=4000 * math.prod(case.shapes[0]))
        speedup = seconds["stock"]["median"] / seconds["ours"]["median"]
        return {"op": case.name, "tokens": tokens, "speedup": speedup, "seconds": seconds}


def _capture(call: report.Call) -> report.Call:
    call()  # compiles, which a capture forbids
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def _event_seconds(call: report.Call) -> float:
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    begin.record()
    call()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 1e3


def _show(result: dict[str, Any]) -> dict[str, Any]:
    figures = {
        name: round(v, 2) if isinstance(v, float) else v for name, v in result.items() if name != "seconds"
    }
    print(*(f"{name}={value}" for name, value in figures.items()), flush=True)
    return result


def _forwards(args: argparse.Namespace) -> None:
    from bench import forwards  # which needs transformers

    limits = Limits()
    new = [forwards.measure(name, args.tokens, limits, args.repeats) for name in args.forwards]
    old = json.loads(Path(args.output).read_text())["forwards"] if args.update else []
    report.write(args.output, {"forwards": [one for one in old if one["path"] != new[0]["path"]] + new})


@torch.inference_mode()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", required=True, help="the JSON file to write")
    parser.add_argument("--quick", action="store_true", help="fewer sizes and repeats")
    parser.add_argument("--repeats", type=int, default=15, help="timed calls of each contender")
    parser.add_argument("--forwards", nargs="+", metavar="MODEL")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 6, 8, 12, 16, 32], help="of those")
    parser.add_argument("--update", action="store_true", help="keep the output's forwards on other paths")
    args = parser.parse_args(argv)
    if args.forwards:
        return _forwards(args)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    bench = Bench(device, repeats=3 if args.quick else args.repeats)
    weights, rows, batches = WEIGHTS[device], ROWS, BATCHES + LONG_BATCHES[device]
    if args.quick:
        weights, rows, batches = weights[:1], [1, 8, 48, 512], batches[::2]
    results = {
        "linear": [_show(result) for shape in weights for result in bench.linear(shape, rows)],
        "attention": [
            _show(bench.attention(heads, *batch))
            for heads, batch in itertools.product(HEADS[device], batches)
        ],
        "small_ops": [
            _show(bench.small_op(case, tokens))
            for tokens in SMALL_OP_TOKENS[device]
            for case in small_ops.cases(tokens, device)
        ],
    }
    report.write(args.output, {"backend": bench.backend, "dtype": "bfloat16", **results})


if __name__ == "__main__":
    main()
