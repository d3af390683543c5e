"""batchspec beside llama.cpp and OpenVINO GenAI on a CPU, in one interleaved run.

    python -m bench.peers --questions question.jsonl \\
        --llama-models target.gguf draft.gguf --openvino-models target/ draft/

All decode the same token ids greedily, on as many threads as torch has. Time is the whole call, prefill
included; loading and one warm-up are left out. Outputs are matched with those of the first method.
A peer that is not there is skipped. Beside the methods below there are:

  llama-K         llama.cpp with K draft tokens a round; llama-0 is its plain decoding
  openvino-K      OpenVINO GenAI, likewise

With --same-file, batchspec's target is llama.cpp's GGUF file, whose name ends in its type.
"""

import argparse
import re
import sys
from functools import partial
from typing import Any

from bench import measure, methods, workloads
from bench.peer_engines import LlamaCpp, OpenVino

PEERS: dict[str, Any] = {"llama": LlamaCpp, "openvino": OpenVino}
PLAN = [
    "1 default ragged-0 llama-0 llama-3 llama-5 openvino-0 openvino-3 openvino-5",
    "8 default ragged-0 llama-0 llama-1 llama-2 openvino-0 openvino-1 openvino-2",
]


def peer_of(name: str) -> str | None:
    parts = re.fullmatch(rf"({'|'.join(PEERS)})-\d+", name)
    return parts[1] if parts else None


def _check(name: str, batch_size: int) -> None:
    if not peer_of(name):
        methods.check(name, batch_size)


def _build(
    args: argparse.Namespace, longest: int, name: str, models: workloads.Models, batch_size: int
) -> methods.Method:
    if peer := peer_of(name):
        return PEERS[peer](args, batch_size, int(name.partition("-")[2]), longest)
    return methods.build(name, models, batch_size)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=methods.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    workloads.add_arguments(parser, max_new_tokens=48)
    workloads.add_workload_arguments(parser)
    measure.add_arguments(parser, "peers.json")
    measure.add_plan_argument(parser)
    measure.add_repeat_arguments(parser)
    for peer in PEERS.values():
        peer.add_arguments(parser)
    parser.add_argument("--same-file", action="store_true")
    parser.set_defaults(device="cpu")
    args = parser.parse_args(argv)
    if args.device != "cpu":
        parser.error("the peers run on the CPU, so batchspec must too")
    if args.same_file and (args.openvino_models or not args.llama_models):
        parser.error("--same-file needs --llama-models, and cannot go with --openvino-models")
    plan = measure.parse_plan(parser, args.batch or [line.split() for line in PLAN], _check)
    rows = {size: workloads.chosen_rows(args, size) for size, _ in plan}

    found = {}
    for name in sorted({peer for _, names in plan for name in names if (peer := peer_of(name))}):
        if description := PEERS[name].describe(args):
            found[name] = description
        else:
            print(f"Skipping {name}. To run it, {PEERS[name].HOW}.", file=sys.stderr)

    results = measure.Results(args, workloads.settings(args))
    results.data["runs"][-1] = results.data["runs"][-1] | {"peers": found}
    file = str(args.llama_models[0]) if args.same_file else None
    questions, models = workloads.Questions(args), workloads.Models.load(args, file)
    weights = {"weights": workloads.weights_name(file) if file else "16 bits"}
    for batch_size, names in plan:
        if present := [name for name in names if peer_of(name) in (None, *found)]:
            prompts, count = questions.encode(rows[batch_size]), args.max_new_tokens
            group = results.group(
                workload=args.workload, prompts=len(prompts), batch_size=batch_size, **weights
            )
            build = partial(_build, args, max(map(len, prompts)) + count)
            measure.measure(
                results, group, models, present, prompts, count, args.repeats, present[0], args.once, build
            )
            print(measure.table(group), flush=True)
    return int(results.failed)


if __name__ == "__main__":
    sys.exit(main())
