"""What a round with DFlash, EAGLE-3 or MTP costs, on real shapes with random weights and scripted acceptance.

    python -m bench.heads --batch 1 8 --methods eagle3-3 mtp-3 dflash-15

A method is a head and its k. Every forward of the target and the head really runs, but the head's tokens are
then replaced by ones of which the target accepts a set number. So this shows the cost of the machinery, and
says nothing of how often any real head is right. Each head is set beside plain decoding, and its whole
rounds beside the part of them that verifies. Decoders take turns by the round, and prefill is left out.
"""

import argparse
import contextlib
import copy
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Qwen3Config
from transformers.initialization import no_init_weights

from batchspec import Decoder, load_draft
from batchspec.drafters.heads.dflash import DFlash
from batchspec.drafters.heads.eagle3 import Eagle3
from batchspec.drafters.heads.proposer import HeadProposer
from bench import report

LABEL = "random weights and scripted acceptance, not a published head"
FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {
    "Qwen3-8B": (151936, 4096, 12288, 36, 32),
    "Qwen3-1.7B": (151936, 2048, 6144, 28, 16),
    "tiny": (512, 64, 64, 8, 8),
}
_USED_TOKENS = 256
_WARMUP = 3  # rounds: the prefill, then those in which graphs are captured


@torch.no_grad()
def randomize(module: Any) -> Any:
    """One block of noise over and over, since drawing billions of numbers would take most of the run."""
    for weight in module.parameters():
        if weight.dim() == 1:
            weight.fill_(1)
        else:
            noise = (0.02 * torch.randn(64, weight.shape[1])).to(weight)
            for rows in weight.split(64):
                rows.copy_(noise[: len(rows)])
    return module.eval()


def repeating_target(shape: str, device: str) -> Any:
    """Its greedy token is always the last one again: that embedding outweighs all that the layers add."""
    sizes = dict(zip(FIELDS, SHAPES[shape], strict=True))
    config = Qwen3Config(**sizes, num_key_value_heads=8, head_dim=128, tie_word_embeddings=True)
    with torch.device(device), no_init_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.lm_head.weight = model.get_input_embeddings().weight
    randomize(model).lm_head.weight.data[:_USED_TOKENS].normal_(std=256)
    return model


def random_head(kind: str, target: Any) -> Any:
    """As published for Qwen3: 5 layers and blocks of 16, or one layer and 32,000 tokens. MTP is one layer."""
    sizes, depth = target.config.to_dict() | {"layer_types": None}, target.config.num_hidden_layers
    if kind == "mtp":
        width, layer = target.config.hidden_size, target.model.layers[0].state_dict()
        tensors = {f"layers.0.{name}": tensor.cpu() for name, tensor in layer.items()}
        tensors |= {f"{name}.weight": torch.ones(width) for name in ("enorm", "hnorm", "norm")}
        tensors["fc.weight"] = 0.02 * torch.randn(width, 2 * width)
        with tempfile.TemporaryDirectory() as folder, mock.patch.object(target, "name_or_path", folder):
            save_file(
                {f"mtp.{name}": tensor for name, tensor in tensors.items()}, f"{folder}/model.safetensors"
            )
            return load_draft("mtp", target)
    with no_init_weights():
        if kind == "dflash":
            head = DFlash(sizes | {"num_hidden_layers": 5, "num_target_layers": depth, "mask_token_id": 0})
        else:
            draft_vocab_size = min(32000, target.config.vocab_size)
            head = Eagle3(sizes | {"num_hidden_layers": 1, "draft_vocab_size": draft_vocab_size}, depth)
            head.embed_tokens, head.token_ids = None, torch.arange(draft_vocab_size)
    return randomize(head.to(target.device, target.dtype))


def scripted(right: int) -> Any:
    """Inside, each draft of a head gives way to one whose first `right` tokens are the target's."""
    propose = HeadProposer.propose

    def replaced(proposer: HeadProposer, rows: list[Any], counts: list[int]) -> Any:
        draft = propose(proposer, rows, counts)
        tokens = [
            [row.tokens[-1] ^ (i >= right) if i < count else -1 for i in range(max(draft.counts))]
            for row, count in zip(rows, draft.counts, strict=True)
        ]
        return draft._replace(tokens=torch.tensor(tokens, dtype=torch.int64))

    return mock.patch.object(HeadProposer, "propose", replaced)


def measure(decoders: dict[str, Decoder], batch_size: int, args: argparse.Namespace) -> dict[str, Any]:
    prompts = torch.randint(_USED_TOKENS, (batch_size, args.prompt_tokens)).tolist()
    with contextlib.ExitStack() as stack:
        engines, budget = {}, args.gain * (_WARMUP + args.rounds) + 16
        for name, decoder in decoders.items():
            engine = engines[name] = stack.enter_context(decoder.engine(max_new_tokens=budget))
            for prompt in prompts:
                engine.add(prompt)
            for _ in range(_WARMUP if args.device != "cpu" else 1):
                engine.step()
        before = {name: copy.deepcopy(engine.stats) for name, engine in engines.items()}
        steps = {name: engine.step for name, engine in engines.items()}
        seconds = report.interleave(steps, args.rounds, warmup=0)
    records: dict[str, Any] = {}
    for name, engine in engines.items():
        old, new = before[name], engine.stats
        gained = (new.num_generated_tokens - old.num_generated_tokens) / args.rounds
        speed = gained / seconds[name]["median"]
        verifying = new.stage_seconds["verify"] - old.stage_seconds["verify"]
        records[name] = {
            "round_seconds": seconds[name],
            "tokens_per_round": gained / batch_size,
            "tokens_per_second": speed,
            "over_verification": (new.seconds - old.seconds) / verifying,
            "over_plain": speed / records["plain"]["tokens_per_second"] if records else 1.0,
        }
    return records


def method(text: str) -> str:
    kind, _, count = text.partition("-")
    if kind not in ("dflash", "eagle3", "mtp") or not 1 <= int(count) <= 15:
        raise ValueError(text)
    return text


def main(argv: list[str] | None = None) -> int:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda" if gpu else "cpu")
    parser.add_argument("--shape", choices=SHAPES, default="Qwen3-8B" if gpu else "Qwen3-1.7B")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8, 32] if gpu else [1, 4])
    parser.add_argument("--methods", type=method, nargs="+", default=["eagle3-3", "mtp-3", "dflash-7"])
    parser.add_argument("--gain", type=int, default=3, help="tokens that a row gains in a round")
    parser.add_argument("--rounds", type=int, default=50 if gpu else 4)
    parser.add_argument("--prompt-tokens", type=int, default=256 if gpu else 4)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "heads.json")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    target = repeating_target(args.shape, args.device)
    decoders = {"plain": Decoder(target, batch_size=max(args.batch))}
    for name in args.methods:
        kind, _, count = name.partition("-")
        head = random_head(kind, target)
        decoders[name] = Decoder(target, head, batch_size=max(args.batch), num_draft_tokens=int(count))
    groups, on_script = [], True
    for batch_size in args.batch:
        with scripted(args.gain - 1):
            records = measure(decoders, batch_size, args)
        groups.append({"batch_size": batch_size, "methods": records})
        for name in args.methods:
            record = records[name]
            on_script &= record["tokens_per_round"] == min(args.gain, int(name.partition("-")[2]) + 1)
            print(
                f"batch {batch_size} {name}: {record['tokens_per_second']:.1f} tok/s, "
                f"{record['over_plain']:.2f}x plain decoding, "
                f"at {record['over_verification']:.2f}x the time of verification alone"
            )
    settings = {name: value for name, value in vars(args).items() if name != "output"}
    report.write(args.output, {"label": LABEL, "settings": settings, "groups": groups})
    print(LABEL if on_script else "the target left the script, so these figures are void")
    return 0 if on_script else 1


if __name__ == "__main__":
    sys.exit(main())
