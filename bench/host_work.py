"""What the host does in one decode round: `python -m bench.host_work`.

It runs on a CPU, with graphs whose replays do nothing, so all that is left is the host's own work. The models
have the depths of Qwen3-8B and Qwen3-0.6B and are tiny otherwise. Pinning an upload counts as an op, as it
would on a GPU, but takes no time.
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from batchspec import Decoder, Engine
from batchspec.model.forward.packed import RAGGED, Attending
from batchspec.model.rewrite.passes import Rewrite, rewrite
from batchspec.runtime.capture import CAPTURES
from bench.gpu_profile import random_prompts, scripted_models
from bench.workloads import Models
from specdec_kernels import RaggedBatch

KINDS = ("ops", "replays", "uploads", "downloads")
_VOCAB = 512


@contextmanager
def free_replays(counts: Counter[str]) -> Iterator[None]:
    """Decoders inside get graphs that run once, to pass their check, and then repeat that result."""

    class Capture:
        nbytes = 0

        def __init__(self, device: torch.device) -> None:
            pass

        def capture(self, work: Callable[[], None]) -> Callable[[], None]:
            counts["captures"] += 1
            unchecked = [work]

            def replay() -> None:
                counts["replays"] += 1
                if unchecked:
                    unchecked.pop()()

            return replay

    with mock.patch.dict(CAPTURES, cpu=Capture):
        yield


class _Ops(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        uploads = func is torch.ops.aten.lift_fresh.default and args[0].numel() > 0
        self._counts.update(ops=1 + uploads, uploads=uploads)
        return func(*args, **kwargs or {})


class _Downloads(TorchFunctionMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._counts["downloads"] += func in (Tensor.tolist, Tensor.item, Tensor.__bool__, Tensor.__int__)
        return func(*args, **kwargs or {})


def running(decoder: Decoder, length: int, rounds: int) -> Engine:
    """An engine with a full batch of rows of about this length, past their prefill."""
    engine = decoder.engine(max_new_tokens=16 * (rounds + 8))
    prompts = random_prompts(decoder.batch_size, 2 * length, _VOCAB)
    for i, prompt in enumerate(prompts):
        engine.add(prompt[: length - i])
    for _ in range(4):
        engine.step()
    return engine


def issued(decoder: Decoder, counts: Counter[str]) -> list[int]:
    """The medians of `KINDS` over five rounds."""
    rounds = []
    with running(decoder, 64, 5) as engine:
        for _ in range(5):
            counts.clear()
            with _Downloads(counts), _Ops(counts):
                engine.step()
            rounds.append(counts + Counter(ops=counts["replays"]))
    return [statistics.median_high(one[kind] for one in rounds) for kind in KINDS]


def milliseconds(engines: dict[Any, Engine], rounds: int) -> dict[Any, float]:
    """The median time of a step of each engine. They take turns, ten steps at a time."""
    times: dict[Any, list[float]] = {name: [] for name in engines}
    for _ in range(max(1, rounds // 10)):
        for name, engine in engines.items():
            for _ in range(min(rounds, 10)):
                start = time.perf_counter()
                engine.step()
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(each) for name, each in times.items()}


class _Launches(TorchDispatchMode):
    """Counts the kernels that a GPU would run: one for an op that computes or copies, two for attention."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if not (func.is_view or name == "_unsafe_view" or "empty" in name):
            self.count += 2 if name == "ragged_attention" else 1
        return func(*args, **kwargs or {})


@torch.no_grad()
def kernels_in_a_layer(is_draft: bool) -> int:
    """What a second layer adds to a forward with the fused kernels' references."""
    counts, cpu = [], torch.device("cpu")
    for depth in (1, 2):
        model = rewrite(
            make_models((depth, 1)).target, Rewrite("reference", cpu, RAGGED, fused=True, merged=is_draft)
        )
        pages = torch.zeros(depth, 2, 1, 1, RaggedBatch.PAGE_SIZE, 8, dtype=model.dtype)
        layers: list[tuple[Tensor, Tensor, int | None]] = [(keys, values, None) for keys, values in pages]
        step = Attending(layers, {cpu: RaggedBatch.plan([0], [4], [[0]])}, "reference", False)
        with _Launches() as launches:
            model(torch.arange(4)[None], use_cache=False, batchspec_step=step)
        counts.append(launches.count)
    return counts[1] - counts[0]


def make_models(layers: tuple[int, int]) -> Models:
    return scripted_models(*((_VOCAB, 32, 32, depth, 2, 1, 8) for depth in layers), 0.75, "cpu")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs=2, default=(36, 28), metavar=("TARGET", "DRAFT"))
    parser.add_argument("--num-draft-tokens", type=int, default=4)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=(1, 8, 32))
    parser.add_argument("--lengths", type=int, nargs="+", default=(600, 8000), help="of the rows, in tokens")
    parser.add_argument("--rounds", type=int, default=50)
    args = parser.parse_args(argv)
    models, counts = make_models(args.layers), Counter[str]()

    def make(**options: Any) -> Decoder:
        common = {"num_draft_tokens": args.num_draft_tokens, "draft_quantization": None}
        return Decoder(models.target, models.draft, **common | options)

    print(f"Kernels in a layer: target {kernels_in_a_layer(False)}, draft {kernels_in_a_layer(True)}\n")
    with free_replays(counts), ExitStack() as stack:
        print("| Layout | Graphs | Host ops | Replays | Uploads | Downloads |", "|---" * 6 + "|", sep="\n")
        for layout in ("ragged", "aligned"):
            for graphs in (False, True):
                figures = issued(make(layout=layout, cuda_graphs=graphs), counts)
                print(f"| {layout} | {'yes' if graphs else 'no'} | {' | '.join(f'{n:,}' for n in figures)} |")

        engines = {
            (size, length): stack.enter_context(running(make(batch_size=size), length, args.rounds))
            for size in args.batch_sizes
            for length in args.lengths
        }
        times = milliseconds(engines, args.rounds)
        print("\n| Milliseconds a round |", " | ".join(f"{n:,} tokens a row" for n in args.lengths), "|")
        print("|---" * (1 + len(args.lengths)) + "|")
        for size in args.batch_sizes:
            print(f"| Batch {size} |", " | ".join(f"{times[size, n]:.2f}" for n in args.lengths), "|")


if __name__ == "__main__":
    main()
