"""Time a forward on quantised weights against its limits: read bandwidth and the peak of integer products.

    python -m bench.quantized --output quantized.json

The model has SmolLM2-1.7B's shapes and random codes, so it is far larger than the caches. Each forward adds
tokens to a row of 64, and gives logits for up to 32 of them. The limits take turns with the forwards.
They need an x86 processor with AVX2, and a C++ compiler with OpenMP.
"""

import argparse
import functools
import sys
from dataclasses import dataclass

import torch

from bench import report
from bench.limits import INTEGER_LOOPS, Limits, Work
from specdec_kernels import RaggedBatch
from specdec_kernels.arena import Arena
from specdec_kernels.cpu import quantized as native
from specdec_kernels.ops.packing import allocate, pack_rows
from specdec_kernels.ops.stack import Stack
from specdec_kernels.quantized_weights import PANEL, Format, Layer, Norm, QuantizedWeight

WIDTH, INNER, HEADS, DIM, VOCAB = 2048, 8192, 32, 64, 49152
CONTEXT, MOST_LOGITS = 64, 32
# Most weights' format, and that of the head and of half of the value and down projections.
MIXES = {
    "Q4_K_M": (Format(4, 32, offsets=True, multipliers=True), Format(6, 16, multipliers=True)),
    "Q8_0": (Format(8, 32), Format(8, 32)),
    "Q4_0": (Format(4, 32), Format(4, 32)),
}


def random_weight(columns: int, depth: int, format: Format, arena: Arena) -> QuantizedWeight:
    """One random panel, repeated."""
    weight = allocate(columns, depth, format, arena=arena)
    codes = torch.randint(1 << format.bits, (PANEL, depth), dtype=torch.uint8)
    scales = torch.full((PANEL, depth // format.span(depth)), depth**-0.5 / (1 << format.bits))
    ones = torch.ones((PANEL, depth // format.group), dtype=torch.int8) if format.multipliers else None
    offsets = scales * (1 - (1 << format.bits)) / 2 if format.offsets else None
    pack_rows(
        weight,
        0,
        codes,
        scales,
        offsets,
        scale_multipliers=ones,
        offset_multipliers=ones if format.offsets else None,
    )
    for tensor in (weight.codes, weight.column_scales.view(-1, PANEL), weight.scales, weight.multipliers):
        if tensor is not None:
            tensor[1:] = tensor[0]
    return weight


@dataclass
class Model:
    stack: Stack
    num_layers: int
    nbytes: int

    @classmethod
    def random(cls, num_layers: int, usual: Format, finer: Format) -> "Model":
        arena = Arena()
        weights: list[QuantizedWeight] = []

        def weight(columns: int, depth: int, format: Format = usual) -> QuantizedWeight:
            weights.append(random_weight(columns, depth, format, arena))
            return weights[-1]

        # Two channels are outliers, so that 3% of a norm's groups are rounded twice, as in the real model.
        norm = Norm(torch.ones(WIDTH).index_fill(0, torch.tensor([100, 1000]), 50), 1e-5)
        layers = [
            Layer(
                *(norm, None, None, norm),
                query_key_value=[weight(WIDTH, WIDTH), weight(WIDTH, WIDTH), weight(WIDTH, WIDTH, format)],
                output=weight(WIDTH, WIDTH),
                gate_up=[weight(INNER, WIDTH), weight(INNER, WIDTH)],
                down=weight(WIDTH, INNER, format),
                query_heads=HEADS,
                heads=HEADS,
                dim=DIM,
                window=0,
                scale=DIM**-0.5,
            )
            for format in (num_layers * (finer, usual))[:num_layers]
        ]
        return cls(
            Stack(layers, norm, weight(VOCAB, WIDTH, finer)), num_layers, sum(one.nbytes for one in weights)
        )

    def forward(self, tokens: int) -> Work:
        count = -(-(CONTEXT + tokens) // RaggedBatch.PAGE_SIZE)
        pages = torch.zeros(
            (2 * self.num_layers, count, HEADS, RaggedBatch.PAGE_SIZE, DIM), dtype=torch.bfloat16
        )
        call = functools.partial(
            self.stack,
            *(torch.randn(tokens, WIDTH), torch.rand(tokens, 2, DIM // 2), list(pages)),
            *(RaggedBatch.plan([CONTEXT], [tokens], [range(count)]), torch.arange(tokens)[-MOST_LOGITS:]),
        )
        return Work(call, self.nbytes, operations(self.num_layers, tokens))


def operations(num_layers: int, tokens: int) -> int:
    """Of the products. After the last attention, only the tokens with logits go on."""
    before, after, with_logits = (
        3 * WIDTH * WIDTH,
        WIDTH * WIDTH + 3 * WIDTH * INNER,
        min(tokens, MOST_LOGITS),
    )
    return 2 * (tokens * (num_layers * (before + after) - after) + with_logits * (after + VOCAB * WIDTH))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    paths = native.PATHS[1 : native.path + 1]
    parser.add_argument("--output", required=True, help="the JSON file to write")
    parser.add_argument("--weights", nargs="+", choices=MIXES, default=["Q4_K_M", "Q8_0"])
    parser.add_argument("--paths", nargs="+", choices=paths, default=paths[-1:])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 6, 8, 12, 16, 32, 128])
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args(argv)
    if not paths:
        parser.error("the limits need an x86 processor with AVX2")

    torch.manual_seed(0)
    limits, results = Limits(), []
    for name in args.weights:
        model = Model.random(args.layers, *MIXES[name])
        for path in args.paths:
            native.path = native.PATHS.index(path)
            print(f"{name}, {model.nbytes / 1e9:.2f} GB, on {path}")
            works = {tokens: model.forward(tokens) for tokens in args.tokens}
            forwards = limits.measure(works, INTEGER_LOOPS[path], args.repeats)
            results.append({"weights": name, "bytes": model.nbytes, "path": path, "forwards": forwards})
    report.write(args.output, {"forwards": results})
    return 0


if __name__ == "__main__":
    sys.exit(main())
