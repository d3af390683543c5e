"""Decode a few prompts with a draft, and measure the speed beside plain `generate`, alone and in a batch."""

import argparse

import torch

import batchspec
from batchspec.draft_names import NOTHING_TO_LOAD
from batchspec.tools.ranking import Ranking

PROMPTS = [
    "Write a Python function that checks whether a number is prime.",
    "Why is the sky blue? Answer in two sentences.",
    "A train covers 180 km in 2 hours. How far does it go in 5 hours at that speed?",
    "List the planets of the solar system in order.",
]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument(
        "--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model, ngram or self"
    )
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    args = parser.parse_args(argv)

    print(f"Loading {args.target} and {args.draft}; the first run downloads them.", flush=True)
    plain = batchspec.Decoder.from_pretrained(args.target, dtype=args.dtype, device=args.device)
    target, tokenizer, draft = plain.target, plain.tokenizer, args.draft
    if draft not in NOTHING_TO_LOAD:
        draft = batchspec.load_draft(draft, target, dtype=args.dtype)
    decoder = batchspec.Decoder(target, draft, tokenizer, batch_size=len(PROMPTS))
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    prompts = chats if tokenizer.chat_template else PROMPTS

    print(f"Decoding on {args.device} in {args.dtype}.", flush=True)
    results = decoder.generate(prompts, max_new_tokens=args.max_new_tokens, do_sample=False, progress=True)
    for prompt, result in zip(PROMPTS, results, strict=True):
        print(f"\n> {prompt}\n{result.text}")

    # A draft gains most where the processor has arithmetic to spare, which on a CPU means a small batch.
    alone = batchspec.Decoder(target, draft, tokenizer, batch_size=1)
    for drafting, timed in ((alone, prompts[:1]), (decoder, prompts)):
        ranking, size = Ranking(args.max_new_tokens), drafting.batch_size
        print(f"\nTiming generate, and batchspec without and with the draft, at batch {size} ...", flush=True)
        ranking.add(None, batchspec.Decoder(target, None, tokenizer, batch_size=size), timed)
        ranking.add(args.draft, drafting, timed)
        print(f"\n{ranking.report()}")


if __name__ == "__main__":
    main()
