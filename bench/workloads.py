"""The models and Spec-Bench prompts that the decoding benchmarks share."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from batchspec.compare import Tokens
from batchspec.loading import load_model

# Every other category of Spec-Bench belongs to MT-Bench, its sixth task.
NAMED_TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")

# MT-Bench, translation, QA and maths, twice over. A workload repeats this mix at each of its offsets,
# which are chosen so that no row appears twice or leaves its task.
SHORT_ROWS = (0, 85, 245, 325, 41, 90, 250, 330)
WORKLOAD_OFFSETS = {"short": (0, 1, 2, 3, 4), "held-out": (20, 21, 22, 23, 24)}


def add_arguments(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    parser.add_argument("--questions", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model, or 'ngram'")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--max-new-tokens", type=int, default=max_new_tokens)


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workload", default="short", choices=list(WORKLOAD_OFFSETS))
    parser.add_argument(
        "--prompts", type=int, help="how many; by default 4, or the batch size if that is more"
    )


def chosen_rows(args: argparse.Namespace, batch_size: int) -> list[int]:
    return workload_rows(args.workload, args.prompts or max(4, batch_size))


def settings(args: argparse.Namespace) -> dict[str, Any]:
    """What `add_arguments` chose, for the record."""
    return {name: getattr(args, name) for name in ("target", "draft", "dtype", "device", "max_new_tokens")}


@dataclass(frozen=True)
class Models:
    target: Any
    draft: Any

    @classmethod
    def load(cls, args: argparse.Namespace, file: str | None = None) -> "Models":
        """`file` is a GGUF file that stands for the target."""

        def load(name: str) -> Any:
            return AutoModelForCausalLM.from_pretrained(name, dtype=args.dtype).to(args.device)

        target = load_model(file, "auto", args.device) if file else load(args.target)
        return cls(target, "ngram" if args.draft == "ngram" else load(args.draft))


class Questions:
    """The first turns of Spec-Bench's rows, as token ids under the target's chat template."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.rows = [json.loads(line) for line in args.questions.read_text(encoding="utf-8").splitlines()]
        self.tokenizer = AutoTokenizer.from_pretrained(args.target)

    def encode(self, rows: list[int]) -> list[Tokens]:
        chats = [[{"role": "user", "content": self.rows[row]["turns"][0]}] for row in rows]
        return self.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    def text(self, row: int) -> Tokens:
        """Without the template."""
        return self.tokenizer.encode(self.rows[row]["turns"][0], add_special_tokens=False)

    def sample(self, per_task: int) -> dict[str, list[int]]:
        """Evenly spaced rows of each of the six tasks."""
        tasks: dict[str, list[int]] = {}
        for index, row in enumerate(self.rows):
            tasks.setdefault(row["category"] if row["category"] in NAMED_TASKS else "mt_bench", []).append(
                index
            )
        most = min(map(len, tasks.values()))
        if not 1 <= per_task <= most:
            raise ValueError(f"a sample takes 1 to {most} prompts of each task, not {per_task}")
        return {
            task: [rows[i * len(rows) // per_task] for i in range(per_task)] for task, rows in tasks.items()
        }


def workload_rows(workload: str, count: int) -> list[int]:
    rows = [row + offset for offset in WORKLOAD_OFFSETS[workload] for row in SHORT_ROWS]
    if not 1 <= count <= len(rows):
        raise ValueError(f"the {workload} workload has 1 to {len(rows)} prompts, not {count}")
    return rows[:count]


def weights_name(weights: str) -> str:
    """A GGUF file's type, with which its name ends."""
    return Path(weights).stem.rpartition("-")[2]


def shorten(prompt: Tokens, limit: int) -> Tokens:
    """Cut out the middle, which leaves the chat template and the question at either end."""
    head = limit // 2
    return prompt if len(prompt) <= limit else prompt[:head] + prompt[head - limit :]
