"""What the host issues in one steady round, with graphs and without: `python -m bench.host_work`.

The models have the depths of Qwen3-8B and Qwen3-0.6B and are tiny otherwise, since only ops are counted.
The draft is right three times in four, so the aligned layout has rows to move.
Without a GPU the graphs are those of `bench.stand_in`, and pinning an upload is counted as if it were done.
"""

import argparse
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from batchspec import Decoder, Engine
from batchspec.runtime.capture import CAPTURES
from bench.gpu_profile import scripted_models
from bench.stand_in import graphs_on_cpu

KINDS = ("ops", "replays", "uploads", "downloads")


class _Ops(TorchDispatchMode):
    def __init__(self, counts: Counter[str], on_gpu: bool) -> None:
        super().__init__()
        self._counts, self._on_gpu = counts, on_gpu

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        uploads = func is torch.ops.aten.lift_fresh.default and args[0].numel() > 0
        self._counts.update(ops=1 + (uploads and not self._on_gpu), uploads=uploads)
        return func(*args, **kwargs or {})


class _Downloads(TorchFunctionMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._counts["downloads"] += func in (Tensor.tolist, Tensor.item, Tensor.__bool__, Tensor.__int__)
        return func(*args, **kwargs or {})


@contextmanager
def counting_replays(counts: Counter[str], device: str) -> Iterator[None]:
    """Counts the captures and replays of the decoders that are made inside."""
    with graphs_on_cpu() if device == "cpu" else nullcontext():
        original = CAPTURES[device].capture  # type: ignore[attr-defined]

        def capture(self: Any, work: Callable[[], None]) -> Callable[[], None]:
            replay = original(self, work)
            counts["captures"] += 1
            return lambda: (counts.update(ops=1, replays=1), replay())[1]

        with mock.patch.object(CAPTURES[device], "capture", capture):
            yield


def one_round(engine: Engine, counts: Counter[str], device: str) -> Counter[str]:
    counts.clear()
    with _Downloads(counts), _Ops(counts, device == "cuda"):
        engine.step()
    return counts.copy()


def steady_round(decoder: Decoder, counts: Counter[str], rows: int, **settings: Any) -> dict[str, int]:
    """The medians over five rounds that admit no row and capture nothing."""
    rounds: list[Counter[str]] = []
    with decoder.engine(max_new_tokens=200, **settings) as engine:
        for row in range(rows):
            engine.add(list(range(3 + row, 13 + 2 * row)))
        for number in range(20):
            work = one_round(engine, counts, decoder.target.device.type)
            rounds += [work] if number > 1 and not work["captures"] else []
            if len(rounds) == 5:
                break
    return {kind: statistics.median_high(one[kind] for one in rounds) for kind in KINDS}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs=2, default=(36, 28), metavar=("TARGET", "DRAFT"))
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--num-draft-tokens", type=int, default=4)
    args = parser.parse_args(argv)
    device, counts = "cuda" if torch.cuda.is_available() else "cpu", Counter[str]()
    models = scripted_models(*((512, 128, 32, layers, 2, 1, 16) for layers in args.layers), 0.75, device)
    common = {"batch_size": args.batch_size, "num_draft_tokens": args.num_draft_tokens}
    print("| Layout | Graphs | Host ops | Replays | Uploads | Downloads |", "|---" * 6 + "|", sep="\n")
    with counting_replays(counts, device):
        for layout in ("ragged", "aligned"):
            for graphs in (False, True):
                decoder = Decoder(
                    models.target,
                    models.draft,
                    layout=layout,
                    cuda_graphs=graphs,
                    draft_quantization=None,
                    **common,
                )
                figures = steady_round(decoder, counts, args.batch_size).values()
                cells = [layout, "yes" if graphs else "no", *(f"{n:,}" for n in figures)]
                print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
