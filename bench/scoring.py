"""What scoring and labelling cost.

    python -m bench.scoring

  score    four continuations of one context: the tokens fed, and the largest difference from stock's scores
  labels   five labels for each support ticket, against generating one token for it
  harness  a few-shot multiple-choice task, against lm-evaluation-harness's `hf` model

The tickets are put together from phrases. The last part needs the `clients` group of packages.
"""

import argparse
import functools
import itertools
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from batchspec import Decoder
from bench import report

PROBLEMS = {
    "billing": ["I was charged twice for my {}", "The invoice for my {} shows the wrong amount"],
    "shipping": ["My {} has not arrived after two weeks", "The courier left my {} at the wrong address"],
    "technical support": ["My {} shows an error and will not start", "The update has frozen my {}"],
    "returns": ["I would like to send my {} back", "My {} is the wrong colour and I want to exchange it"],
    "account access": ["I cannot log in to register my {}", "I forgot the password that I use for my {}"],
}
PRODUCTS = ["printer", "laptop", "camera", "phone", "router", "watch"]
ENDINGS = ["Please help.", "What can I do about it?", "This is the second time that I have written to you."]


def tickets(count: int) -> list[dict[str, Any]]:
    found = [
        {"text": f"{problem.format(product)}. {ending}", "label": label}
        for label, problems in enumerate(PROBLEMS.values())
        for problem, product, ending in itertools.product(problems, PRODUCTS, ENDINGS)
    ]
    return random.Random(0).sample(found, count)


def score(decoder: Decoder, args: argparse.Namespace) -> dict[str, Any]:
    encode = functools.partial(decoder.tokenizer.encode, add_special_tokens=False)
    context = encode(" ".join(ticket["text"] for ticket in tickets(40)))[:300]
    endings = [encode(" " + ticket["text"]) for ticket in tickets(44)[40:]]
    fed = []
    with decoder.target.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: fed.append(ids[0].numel())
    ):
        decoder.score([(context[:2], context[:2])])  # a new hook makes the decoder probe the model again
        fed.clear()
        scores = decoder.score([(context, ending) for ending in endings])
    errors = []
    for ending, found in zip(endings, scores, strict=True):
        with torch.no_grad():
            logits = decoder.target(torch.tensor([context + ending], device=args.device)).logits[0, 299:-1]
        stock = logits.float().log_softmax(-1)[range(len(ending)), ending].cpu()
        errors.append((stock - torch.tensor(found.logprobs)).abs().max().item())
    distinct = len(context) + len({tuple(each[: n + 1]) for each in endings for n in range(len(each))})
    return {"tokens_fed": sum(fed), "distinct_tokens": distinct, "largest_error": max(errors)}


def labels(decoder: Decoder, args: argparse.Namespace) -> dict[str, Any]:
    question = f"Which team should answer it: {', '.join(PROBLEMS)}?"
    chats = [[{"role": "user", "content": f"Ticket: {t['text']}\n{question}"}] for t in tickets(args.tickets)]
    calls = {
        "one_token": lambda: decoder.generate(chats, max_new_tokens=1, do_sample=False),
        "labels": lambda: decoder.generate(chats, labels=list(PROBLEMS)),
    }
    seconds = report.interleave(calls, args.repeats)
    return {"seconds": seconds, "ratio": seconds["labels"]["median"] / seconds["one_token"]["median"]}


def harness(decoder: Decoder, args: argparse.Namespace) -> dict[str, Any]:
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from batchspec.harness import BatchspecLM

    loading = {"dtype": args.dtype, "device": args.device}
    models = {f"hf-{size}": HFLM(args.target, batch_size=size, **loading) for size in args.hf_batch_sizes}
    models["batchspec"], accuracy = BatchspecLM(args.target, **loading), {}
    with tempfile.TemporaryDirectory() as folder:
        rows, files = tickets(40 + args.questions), {s: f"{folder}/{s}.jsonl" for s in ("train", "test")}
        for file, part in zip(files.values(), (rows[:40], rows[40:]), strict=True):
            Path(file).write_text("".join(json.dumps(row) + "\n" for row in part))
        task = {
            "task": "tickets",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": files, "cache_dir": folder},
            "fewshot_split": "train",
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "Ticket: {{text}}\nTeam:",
            "doc_to_choice": list(PROBLEMS),
            "doc_to_target": "label",
            "num_fewshot": 5,  # drawn anew for each question, so that questions share no prefix
            "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
        }

        def evaluate(name: str) -> None:
            manager = TaskManager(include_defaults=False)
            found = lm_eval.simple_evaluate(models[name], tasks=[dict(task)], task_manager=manager)
            accuracy[name] = found["results"]["tickets"]["acc,none"]

        seconds = report.interleave(
            {name: functools.partial(evaluate, name) for name in models}, args.repeats, warmup=0
        )
    fastest = min(seconds[name]["median"] for name in models if name != "batchspec")
    return {"accuracy": accuracy, "seconds": seconds, "ratio": seconds["batchspec"]["median"] / fastest}


PARTS = {"score": score, "labels": labels, "harness": harness}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--tickets", type=int, default=30)
    parser.add_argument("--questions", type=int, default=16)
    parser.add_argument("--hf-batch-sizes", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "scoring.json")
    args = parser.parse_args(argv)
    decoder = Decoder.from_pretrained(args.target, dtype=args.dtype, device=args.device)
    results = {"settings": {name: value for name, value in vars(args).items() if name != "output"}}
    for part in args.parts:
        results[part] = PARTS[part](decoder, args)
        print(part, json.dumps(results[part]), flush=True)
        report.write(args.output, results)
    return 0


if __name__ == "__main__":
    sys.exit(main())
