"""What packed weights cost: the distance from the oracle and from the float model, and peak memory.

    python -m bench.quality --questions question.jsonl model-Q4_K_M.gguf model-Q8_0.gguf int8 int4

int8 and int4 round --target as it loads. The oracle is stock transformers in fp32 on the
dequantised weights, and "float" is the same on the weights of --target. The text is the start of some of
Spec-Bench's articles. Memory is the peak of a new process that loads the model and decodes 8 tokens, less
what it held after its imports. It needs Linux.
"""

import argparse
import json
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from batchspec import Decoder
from batchspec.compare import Tokens
from batchspec.model.weights.formats import FORMATS
from batchspec.model.weights.packed import packed_tensors
from bench import report, workloads

ARTICLES = (160, 180, 200, 220)  # rows of Spec-Bench's summarisation task


def load(target: str, weights: str) -> Decoder:
    if weights in FORMATS:
        return Decoder.from_pretrained(target, device="cpu", quantization=weights)
    return Decoder.from_pretrained(weights, device="cpu")


def peak_bytes(target: str, weights: str) -> int:
    def status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    before = status("VmRSS")
    load(target, weights).generate(["Name three rivers."], max_new_tokens=8)
    return status("VmHWM") - before


@torch.no_grad()
def stock_logprobs(model: Any, texts: list[Tokens]) -> Tensor:
    return torch.cat([model(torch.tensor([text])).logits[0].log_softmax(-1) for text in texts])


def our_logprobs(decoder: Decoder, texts: list[Tokens]) -> Tensor:
    """What the decoder's own sampler sees, as it is led through each text."""
    seen: list[Tensor] = []
    for text in texts:

        def lead(ids: Tensor, scores: Tensor, text: Tokens = text) -> Tensor:
            seen.append(scores[0].float().log_softmax(-1))
            following = text[ids.shape[1] % len(text)]
            return torch.zeros_like(scores).index_fill(1, torch.tensor(following), 1)

        settings = {"max_new_tokens": len(text), "do_sample": False, "eos_token_id": None}
        decoder.generate([text[:1]], logits_processor=[lead], **settings)
    return torch.stack(seen)


def oracle_of(decoder: Decoder) -> Any:
    model = decoder.target.float()
    weights = model.state_dict()
    return type(model).from_pretrained(None, config=model.config, state_dict=weights, dtype=torch.float32)


def distance(expected: Tensor, found: Tensor) -> dict[str, float]:
    return {
        "mean_kl": (expected.exp() * (expected - found)).sum(1).mean().item(),
        "same_best": (expected.argmax(1) == found.argmax(1)).float().mean().item(),
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("weights", nargs="+", help="GGUF files, int8 or int4")
    parser.add_argument("--questions", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--tokens", type=int, default=128, help="of each article")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "quality.json")
    args = parser.parse_args(argv)
    questions = workloads.Questions(args)
    texts = [questions.text(row)[: args.tokens] for row in ARTICLES]
    floats = stock_logprobs(AutoModelForCausalLM.from_pretrained(args.target, dtype="float32"), texts)

    results = []
    for weights in args.weights:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            peak = process.submit(peak_bytes, args.target, weights).result()
        decoder = load(args.target, weights)
        packed = sum(weight.nbytes for tensor in packed_tensors(decoder.target) for weight in tensor.weights)
        found = our_logprobs(decoder, texts)
        results.append(
            {
                "weights": workloads.weights_name(weights),
                "bytes": packed if weights in FORMATS else os.path.getsize(weights),
                "peak_bytes": peak,
                "oracle": distance(stock_logprobs(oracle_of(decoder), texts), found),
                "float": distance(floats, found),
            }
        )
        print(json.dumps(results[-1]), flush=True)
        report.write(args.output, {"target": args.target, "tokens": len(found), "results": results})
    return 0


if __name__ == "__main__":
    sys.exit(main())
