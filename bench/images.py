"""Reading pages with a vision-language model and its draft, beside stock batched `generate`.

    python -m bench.images

The pages are rendered here, each with a passage of pages.txt, and each is one tile of the processor. A whole
call runs from the images to the tokens. Decoding is what is left of it without the processor, the encoders
and prefill, and counts the tokens after each row's first.
"""

import argparse
import functools
import statistics
import sys
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoProcessor, PreTrainedModel, ProcessorMixin

from batchspec import Decoder, load_draft
from batchspec.compare import Tokens, match
from batchspec.loading import load_model
from bench import report

PASSAGES = Path(__file__).with_name("pages.txt").read_text().split("\n\n")
QUESTION = "Transcribe the text on this page."
ONE_TILE = {"do_image_splitting": False}
Chat = list[dict[str, Any]]


class Turn(NamedTuple):
    """One timed call."""

    outputs: list[Tokens]
    seconds: float
    decoding_seconds: float
    encoding_seconds: float
    acceptance: float | None = None


def page(text: str) -> Chat:
    image = Image.new("RGB", (512, 512), "white")
    font = ImageFont.load_default(22)
    ImageDraw.Draw(image).text((12, 10), textwrap.fill(text, 46), "black", font, spacing=10)
    parts = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


def stock(model: PreTrainedModel, processor: ProcessorMixin, size: int, chats: list[Chat], most: int) -> Turn:
    """Its first call of a logits processor marks the end of a batch's prefill."""
    outputs, marks, steps, decoding, began = [], [], [], 0.0, time.perf_counter()

    def mark(*_: object) -> None:
        marks.append(report.now())

    def step(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        steps.append(None if steps else report.now())
        return scores

    encoder, eos = model.get_encoder(modality="image"), processor.tokenizer.eos_token_id
    how = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    with encoder.register_forward_pre_hook(mark), encoder.register_forward_hook(mark):
        for start in range(0, len(chats), size):
            options = {"padding": True, **ONE_TILE}
            inputs = processor.apply_chat_template(
                chats[start : start + size], **how, processor_kwargs=options
            )
            inputs = inputs.to(model.device, model.dtype)
            settings = {"max_new_tokens": most, "do_sample": False, "eos_token_id": eos}
            rows = model.generate(**inputs, **settings, logits_processor=[step])
            decoding += report.now() - steps[0]
            steps.clear()
            for row in rows[:, inputs["input_ids"].shape[1] :].tolist():
                outputs.append(row[: row.index(eos) + 1] if eos in row else row)
    return Turn(outputs, time.perf_counter() - began, decoding, sum(marks[1::2]) - sum(marks[::2]))


def ours(decoder: Decoder, chats: list[Chat], most: int) -> Turn:
    settings = {"max_new_tokens": most, "do_sample": False, "eos_token_id": decoder.tokenizer.eos_token_id}
    began = time.perf_counter()
    results = decoder.generate(chats, **settings, images_kwargs=ONE_TILE)
    seconds, stats = time.perf_counter() - began, decoder.stats
    encoding = stats.stage_seconds["encode"]
    decoding = stats.seconds - encoding - stats.stage_seconds["prefill"]
    acceptance = stats.draft_acceptance_rate if stats.num_draft_tokens else None
    return Turn([result.token_ids for result in results], seconds, decoding, encoding, acceptance)


def summary(turns: list[Turn], reference: list[Tokens]) -> dict[str, Any]:
    def median(figure: Callable[[Turn], float]) -> float:
        return statistics.median(map(figure, turns))

    tokens, rows = sum(map(len, turns[-1].outputs)), len(reference)
    return {
        "new_tokens": tokens,
        "tokens_per_second": median(lambda turn: tokens / turn.seconds),
        "decoding_tokens_per_second": median(lambda turn: (tokens - rows) / turn.decoding_seconds),
        "encoding_share": median(lambda turn: turn.encoding_seconds / turn.seconds),
        "exact_match": min(match(reference, turn.outputs)[0] for turn in turns),
        "turns": [{name: x for name, x in turn._asdict().items() if name != "outputs"} for turn in turns],
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--drafts", nargs="+", default=["model"], choices=["model", "self", "ngram", "none"])
    parser.add_argument("--max-new-tokens", type=int, default=160)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "images.json")
    args = parser.parse_args(argv)
    target = load_model(args.target, args.dtype, args.device)
    processor = AutoProcessor.from_pretrained(args.target, padding_side="left")
    drafts = {"model": load_draft(args.draft, target, dtype=args.dtype), "none": None}
    settings = {name: value for name, value in vars(args).items() if name != "output"}
    results: dict[str, Any] = {"settings": settings, "groups": []}
    for size in args.batch_sizes:
        methods = {"generate": functools.partial(stock, target, processor, size)}
        for name in args.drafts:
            decoder = Decoder(target, drafts.get(name, name), processor, batch_size=size)
            methods[name] = functools.partial(ours, decoder)
        for method in methods.values():  # which also probes the models
            method([page("A page to warm up on, with a few words that no other has.")], 8)
        chats, turns = list(map(page, PASSAGES[:size])), {name: [] for name in methods}
        results["groups"].append(group := {"batch_size": size, "pages": len(chats)})
        for _ in range(args.repeats):
            for name, method in methods.items():
                turns[name].append(method(chats, args.max_new_tokens))
                print(f"batch {size} {name}:", *turns[name][-1][1:], flush=True)
            group["methods"] = {
                name: summary(own, turns["generate"][0].outputs) for name, own in turns.items()
            }
            report.write(args.output, results)
    return 0


if __name__ == "__main__":
    sys.exit(main())
