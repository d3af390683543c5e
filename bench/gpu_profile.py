"""End-to-end profile on random-weight models of Qwen3-8B's and Qwen3-0.6B's shapes, with scripted acceptance.

    python -m bench.gpu_profile --output profile.json

It needs no network. Every forward of both models really runs, under the unchanged decoder, but the weights
are rigged: the target follows token t with t + 1, and the draft agrees on a set share of the vocabulary. So
it shows what the machinery costs at that acceptance, and says nothing of any real pair of models.

The exit code is 1 if a method fails, runs out of time, or leaves the script. A missed target is only printed.
"""

import argparse
import signal
import sys
import time
from collections.abc import Iterator
from itertools import pairwise

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3Config

from batchspec.compare import Tokens
from bench import measure, methods
from bench.workloads import Models

LABEL = "random weights and scripted acceptance, not a real pair of models"
FIELDS = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
]
SHAPES = {
    "Qwen3-8B": (151936, 4096, 12288, 36, 32, 8, 128),
    "Qwen3-0.6B": (151936, 1024, 3072, 28, 16, 8, 128),
    "tiny target": (512, 128, 128, 2, 4, 2, 16),
    "tiny draft": (512, 128, 64, 1, 2, 1, 16),
}
PLANS = {
    "targets": [
        "8 default ragged-0 eqspec-4 exspec-4 generate",
        "1 default ragged-0",
        "32 default ragged-0",
    ],
    # What compiles goes last, since it alone may use up the time.
    "baselines": ["8 default exact generate_batch static compile", "1 default generate static"],
}
# The batch size, the method, the figure of its record, and the least that this should be on an H100.
TARGETS = [
    *((size, "default", "vs_no_draft", least) for size, least in ((1, 1.6), (8, 1.5), (32, 1.3))),
    *((size, "default", "tokens_per_second", least) for size, least in ((1, 220), (8, 1300))),
    *((8, name, "vs_generate", 3) for name in ("eqspec-4", "exspec-4")),
]
FIRST_CALL_SECONDS = 15  # that making a decoder and its first call may take beyond its second call
QUICK_PLAN = ["8 generate eqspec-4 exspec-4 ragged-0 ragged-4 default exact", "1 generate eqspec-4 default"]


@torch.no_grad()
def scripted_model(shape: tuple[int, ...], successors: torch.Tensor) -> PreTrainedModel:
    """A model whose greedy token after t is `successors[t]`, a permutation.

    The embeddings are so large that the layers barely turn the residual stream, and the head's row for t's
    successor is t's embedding. That logit leads by many times bf16's rounding, whatever the batch's shape.
    """
    config = Qwen3Config(**dict(zip(FIELDS, shape, strict=True)), tie_word_embeddings=False)
    with successors.device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    embeddings = model.get_input_embeddings().weight
    model.get_output_embeddings().weight[successors] = embeddings
    embeddings *= 4096
    return model


def scripted_models(target: tuple[int, ...], draft: tuple[int, ...], agreement: float, device: str) -> Models:
    torch.manual_seed(0)
    successors = torch.arange(target[0]).roll(-1)
    wrong = torch.rand(len(successors)) >= agreement
    guesses = successors.clone()
    guesses[wrong] = successors[wrong].roll(1)
    return Models(scripted_model(target, successors.to(device)), scripted_model(draft, guesses.to(device)))


def random_prompts(count: int, longest: int, vocab_size: int) -> list[Tokens]:
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(longest // 2, longest + 1, (count,), generator=generator).tolist()
    return [torch.randint(vocab_size, (length,), generator=generator).tolist() for length in lengths]


def first_call(models: Models, batch_size: int, prompts: list[Tokens], count: int) -> dict[str, float]:
    """The seconds that it takes to make a decoder with the defaults, and those of its first two calls."""
    times = [time.perf_counter()]
    decode = methods.build("default", models, batch_size)
    for _ in range(2):
        times.append(time.perf_counter())
        decode(prompts, count)
    spans = (end - begin for begin, end in pairwise([*times, time.perf_counter()]))
    return dict(zip(("making", "first", "second"), spans, strict=True))


def verdicts(groups: dict[int, measure.Record], calls: dict[str, float] | None) -> Iterator[str]:
    for size, name, figure, least in TARGETS:
        if found := groups.get(size, {}).get("methods", {}).get(name, {}).get(figure):
            verdict = "meets" if found >= least else "misses"
            yield f"batch {size} {name} {figure}: {found:.2f}, {verdict} {least}"
    if calls:
        excess = calls["making"] + calls["first"] - calls["second"]
        verdict = "meets" if excess <= FIRST_CALL_SECONDS else "misses"
        yield f"start-up's extra seconds: {excess:.1f}, {verdict} {FIRST_CALL_SECONDS}"


class OutOfTime(KeyboardInterrupt):
    """Not an `Exception`, so that no compiler's fallback swallows it."""


def _out_of_time(*_: object) -> None:
    raise OutOfTime


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=methods.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    measure.add_arguments(parser, "gpu_profile.json")
    measure.add_plan_argument(parser)
    parser.add_argument("--quick", action="store_true", help="rehearse on the CPU with tiny shapes")
    parser.add_argument(
        "--agreement", type=float, default=0.75, help="share of tokens that the draft gets right"
    )
    parser.add_argument("--max-new-tokens", type=int, help="256, or 32 with --quick")
    parser.add_argument("--plan", choices=PLANS, default="targets", help="what to measure, without --batch")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--time-limit", type=int, default=450, help="in seconds, after imports; 0 for none")
    args = parser.parse_args(argv)
    plan = measure.parse_plan(
        parser, args.batch or [line.split() for line in (QUICK_PLAN if args.quick else PLANS[args.plan])]
    )
    if not args.quick and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --quick rehearses on the CPU")

    target, draft, device, longest = (
        ("tiny target", "tiny draft", "cpu", 24) if args.quick else ("Qwen3-8B", "Qwen3-0.6B", "cuda", 512)
    )
    vocab_size, count = SHAPES[target][0], args.max_new_tokens or (32 if args.quick else 256)
    settings = {
        "label": LABEL,
        "target_shape": target,
        "draft_shape": draft,
        "dtype": "bfloat16",
        "device": device,
    }
    results = measure.Results(args, settings | {"agreement": args.agreement, "max_new_tokens": count})
    start = time.perf_counter()
    handler = signal.signal(signal.SIGALRM, _out_of_time)
    signal.alarm(args.time_limit)
    # Twice the batch gives EXSPEC a pool to choose from.
    groups = {size: results.group(prompts=2 * size if size > 1 else 1, batch_size=size) for size, _ in plan}
    try:
        models = scripted_models(SHAPES[target], SHAPES[draft], args.agreement, device)
        for batch_size, names in plan:
            group = groups[batch_size]
            prompts = random_prompts(group["prompts"], longest, vocab_size)
            script = [[(prompt[-1] + 1 + i) % vocab_size for i in range(count)] for prompt in prompts]
            group["reference"] = {"method": "script", "outputs": measure.pack(script)}
            if "default" in names and "first_call" not in results.data:  # before any kernel is compiled
                results.data["first_call"] = first_call(models, batch_size, prompts, count)
            measure.measure(
                results, group, models, names, prompts, count, args.repeats, "script", ["generate"]
            )
    except OutOfTime:
        results.failed = True
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, handler)

    for batch_size, names in plan:
        for name in names:
            record = groups[batch_size]["methods"].get(name, {})
            if record.get("run") != results.run:
                results.put(groups[batch_size], name, {"error": f"not done within {args.time_limit} s"})
            elif record.get("exact_match", 1) < 1:
                results.failed = True
                results.put(groups[batch_size], name, record | {"error": "its tokens left the script"})
    print(f"{target} / {draft} shapes, {LABEL} ({time.perf_counter() - start:.0f} s)\n")
    print(*map(measure.table, groups.values()), sep="\n")
    print(*verdicts(groups, results.data.get("first_call")), sep="\n")
    return int(results.failed)


if __name__ == "__main__":
    sys.exit(main())
