"""Decodes a tiny random model of every causal-LM family in transformers, beside stock `generate`.

A family must give stock's tokens in each layout that it gets, eagerly and through the stand-in for graphs, or
be refused with a reason. Those of tests/images/tiny.py are also given chats with images. Exits with 1 if one
crashes or differs. The tables that it prints are in docs/limits.md.
"""

import argparse
import itertools
import json
import re
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from batchspec import Decoder, UnsupportedModelError
from tests.decoding.models import oracle, prompts, tokens
from tests.decoding.support import Scripted
from tests.families.tiny import tiny_config
from tests.images import tiny as vision
from tests.stand_in import graphs_on_cpu

WRAPPERS = ("lfm2_vl", "llava", "mistral3", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe")
PROMPTS, NEW_TOKENS = prompts((2, 11, 6)), 8
CHATS = [vision.CHATS[0], *vision.CHATS[2:]]  # each has an image, which some processors need
RESULTS = Path(__file__).with_name("results.json")
_MOST_PARAMETERS = 20_000_000

Record = dict[str, str]  # "result", for most results a "reason", and why a layout has no graphs
Case = tuple[Any, Any, list[Any], list[list[int]]]  # a model, its processor, prompts, and stock's answers


def build(family: str, wrapped: bool = False) -> Any:
    auto = AutoModelForImageTextToText if wrapped or family in WRAPPERS else AutoModelForCausalLM
    with torch.device("meta"):
        if (size := auto.from_config(tiny_config(family)).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(tiny_config(family), dtype=torch.float32).eval()
    # At the stock scale attention is nearly uniform, and a wrong key or position would not show.
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(std=1.0 if re.search("embed|wte|wpe", name) else 0.25)
    model.generation_config = GenerationConfig(pad_token_id=0)
    return model


def with_text(family: str) -> Case:
    model = build(family)
    return model, None, PROMPTS, oracle(model, PROMPTS, max_new_tokens=NEW_TOKENS)


def with_images(family: str) -> Case:
    wanted = vision.oracle(family, CHATS, max_new_tokens=NEW_TOKENS)
    return vision.target(family), vision.processor(family), CHATS, wanted


def examine(family: str, case: Callable[[str], Case]) -> Record:
    try:
        model, processor, given, wanted = case(family)
    except Exception as error:  # the sizes do not suit it, or stock `generate` cannot run it on token ids
        return {"result": "not built", "reason": f"{type(error).__name__}: {error}".partition("\n")[0][:160]}
    drafter = Scripted(wanted, lambda row: (row.index + len(row.tokens)) % 4)
    reasons, eager = {}, {}
    for layout, graphs in itertools.product(("aligned", "ragged"), (False, True)):
        if layout in reasons:
            continue
        try:
            with graphs_on_cpu() if graphs else nullcontext():
                options = {"layout": layout, "cuda_graphs": graphs, "batch_size": 2, "num_draft_tokens": 3}
                decoder = Decoder(model, drafter, processor, **options)
                found = decoder.generate(given, max_new_tokens=NEW_TOKENS)
            if tokens(found) != wanted:
                return {"result": "differs", "reason": f"in the {layout} layout" + " with graphs" * graphs}
        except UnsupportedModelError as error:
            reason = str(error).removeprefix("prompt 0: ").partition(": ")[2]
            (eager if graphs else reasons)[layout] = re.sub(r" by [\d.]+%$", "", reason)
        except Exception:
            return {"result": "crashes", "reason": traceback.format_exc()}
    if not reasons:
        return {"result": "both"} | eager
    result = "refused" if len(reasons) == 2 else "ragged" if "aligned" in reasons else "aligned"
    return {"result": result, "reason": next(iter(reasons.values()))} | eager


def table(records: dict[str, Record]) -> str:
    titles = {
        "both": "Both layouts",
        "ragged": "Ragged only",
        "aligned": "Aligned only",
        "refused": "Refused",
    }
    titles |= {
        "differs": "DIFFERS",
        "crashes": "CRASHES",
        "not built": "Not tested: no tiny model runs in stock",
    }
    groups = defaultdict(list)
    for family, record in sorted(records.items()):
        reason = record["reason"] if record["result"] in ("ragged", "aligned", "refused") else ""
        reason = "it raises an error on our inputs" if reason.startswith("it raises") else reason
        groups[list(titles).index(record["result"]), reason].append(family)
    lines = ["| Result | Families |", "|---|---|"]
    for (rank, reason), families in sorted(groups.items()):
        title = list(titles.values())[rank] + (f": {reason}" if reason else "")
        lines.append(f"| {title} | {', '.join(families)} |")
    eager = defaultdict(list)
    for family, record in sorted(records.items()):
        if layouts := [layout for layout in ("aligned", "ragged") if layout in record]:
            eager[layouts[0] if len(layouts) == 1 and record["result"] == "both" else ""].append(family)
    for layout, families in sorted(eager.items()):
        title = "Of those that work, without CUDA graphs" + f" in the {layout} layout" * bool(layout)
        lines.append(f"| {title} | {', '.join(families)} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="only these; the output keeps its other records")
    parser.add_argument("--images", action="store_true", help="only the chats with images")
    parser.add_argument("--output", type=Path, default=RESULTS)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    data = {"transformers": "", "families": {}, "images": {}}
    if (args.families or args.images) and args.output.exists():
        data |= json.loads(args.output.read_text())
    data["transformers"] = transformers.__version__
    texts = [] if args.images else [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WRAPPERS]
    if unknown := set(args.families) - {*texts, *vision.CONFIGS}:
        parser.error(f"no such family: {min(unknown)}")
    for key, case, families in [("families", with_text, texts), ("images", with_images, vision.CONFIGS)]:
        for family in [name for name in families if name in (args.families or families)]:
            with redirect_stdout(sys.stderr):  # some models print
                record = examine(family, case)
            print(family, key, *record.values(), sep=": ", file=sys.stderr)
            data[key] = dict(sorted({**data[key], family: record}.items()))
            args.output.write_text(json.dumps(data, indent=1) + "\n")
        print(table(data[key]), end="\n\n")
    records = [*data["families"].values(), *data["images"].values()]
    return int(any(record["result"] in ("differs", "crashes") for record in records))


if __name__ == "__main__":
    sys.exit(main())
