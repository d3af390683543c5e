"""Times a hybrid model at the size of Qwen3.5-0.8B, with random weights: beside stock, and with a draft.

The draft is a script that knows the answer and gets three tokens in four right. It costs no time.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.initialization import no_init_weights

from batchspec import Decoder, Drafter
from bench import report

SHAPE = {"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "tie_word_embeddings": True}
SHAPE |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
AGREEMENT, PROMPT_TOKENS, NEW_TOKENS, DRAFT_TOKENS = 0.75, 16, 32, 4


class Script(Drafter):
    def __init__(self, answer: list[int]) -> None:
        choose = random.Random(0)
        wrong = set(choose.sample(range(len(answer)), round((1 - AGREEMENT) * len(answer))))
        self._guesses = [token ^ (place in wrong) for place, token in enumerate(answer)]

    def propose(self, rows: Any, counts: list[int]) -> list[list[int]]:
        return [
            self._guesses[len(row.tokens) - PROMPT_TOKENS :][:n] for row, n in zip(rows, counts, strict=True)
        ]


def build(device: str) -> Any:
    """Matrices are filled from one block of random numbers, which is far quicker than drawing them all."""
    with no_init_weights(), torch.device(device):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model("qwen3_5_text", **SHAPE), dtype=torch.bfloat16
        )
    model.tie_weights()
    block = (0.02 * torch.randn(2**22 + 1)).to(device, torch.bfloat16)
    for weight in model.parameters():
        for part in weight.data.view(-1).split(2**21 + 1) if weight.dim() > 1 else ():
            part.copy_(block[random.randrange(2**21) :][: len(part)])
    model.generation_config = GenerationConfig(pad_token_id=0)
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "hybrid.json")
    args = parser.parse_args()
    torch.manual_seed(0)
    random.seed(0)
    model, ids = build(args.device), torch.randint(1, SHAPE["vocab_size"], (8, PROMPT_TOKENS))
    prompts, ids, answers = ids.tolist(), ids.to(args.device), {}

    def speed(name: str, decode: Any, rows: int, new_tokens: int) -> float:
        """Tokens a second, prefill included."""
        seconds = report.wall_seconds(lambda: answers.update({name: decode(rows, new_tokens)}))
        return round(rows * new_tokens / seconds, 1)

    def stock(rows: int, count: int) -> Any:
        return model.generate(ids[:rows], attention_mask=torch.ones_like(ids[:rows]), max_new_tokens=count)

    def ours(decoder: Decoder) -> Any:
        return lambda rows, count: [
            r.token_ids for r in decoder.generate(prompts[:rows], max_new_tokens=count)
        ]

    plain = ours(Decoder(model))
    for warm_up in (stock, plain):
        warm_up(1, 2)
    speeds = {
        "stock, batch 8": speed("stock", stock, 8, NEW_TOKENS // 2),
        "plain, batch 8": speed("batch", plain, 8, NEW_TOKENS // 2),
    }
    speeds["plain, batch 1"] = speed("plain", plain, 1, NEW_TOKENS)
    drafted = Decoder(model, Script(answers["plain"][0]), num_draft_tokens=DRAFT_TOKENS)
    speeds["draft, batch 1"] = speed("draft", ours(drafted), 1, NEW_TOKENS)
    figures = {
        "tokens_per_second": speeds,
        "plain_over_stock": round(speeds["plain, batch 8"] / speeds["stock, batch 8"], 2),
        "draft_over_plain": round(speeds["draft, batch 1"] / speeds["plain, batch 1"], 2),
        "tokens_per_round": round(NEW_TOKENS / drafted.stats.rounds, 2),
        "draft_changed_the_answer": answers["draft"] != answers["plain"],
    }
    print(json.dumps(figures, indent=1))
    args.output.write_text(json.dumps(figures | {"environment": report.environment()}, indent=1) + "\n")


if __name__ == "__main__":
    main()
