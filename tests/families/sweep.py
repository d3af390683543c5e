"""Decodes a tiny random model of every causal-LM family in transformers, beside stock `generate`.

A family must give stock's tokens in each layout that it gets, or be refused with a reason. Exits with 1 if
one crashes or differs. The table that it prints is the one in docs/limits.md.
"""

import argparse
import json
import re
import sys
import traceback
import warnings
from collections import defaultdict
from contextlib import redirect_stdout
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

WRAPPERS = ("lfm2_vl", "llava", "mistral3", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe")
PROMPTS, NEW_TOKENS = prompts((2, 11, 6)), 8
RESULTS = Path(__file__).with_name("results.json")
_MOST_PARAMETERS = 20_000_000

Record = dict[str, str]  # "result", and for most results a "reason"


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


def examine(family: str) -> Record:
    try:
        model = build(family)
        wanted = oracle(model, PROMPTS, max_new_tokens=NEW_TOKENS)
    except Exception as error:  # the sizes do not suit it, or stock `generate` cannot run it on token ids
        return {"result": "not built", "reason": f"{type(error).__name__}: {error}".partition("\n")[0][:160]}
    drafter = Scripted(wanted, lambda row: (row.index + len(row.tokens)) % 4)
    reasons = {}
    for layout in ("aligned", "ragged"):
        try:
            decoder = Decoder(model, drafter, layout=layout, batch_size=2, num_draft_tokens=3)
            if tokens(decoder.generate(PROMPTS, max_new_tokens=NEW_TOKENS)) != wanted:
                return {"result": "differs", "reason": f"in the {layout} layout"}
        except UnsupportedModelError as error:
            reasons[layout] = re.sub(r" by [\d.]+%$", "", str(error).partition(": ")[2])
        except Exception:
            return {"result": "crashes", "reason": traceback.format_exc()}
    if not reasons:
        return {"result": "both"}
    result = "refused" if len(reasons) == 2 else "ragged" if "aligned" in reasons else "aligned"
    return {"result": result, "reason": next(iter(reasons.values()))}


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
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="only these; the output keeps its other records")
    parser.add_argument("--output", type=Path, default=RESULTS)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    records = (
        json.loads(args.output.read_text())["families"] if args.families and args.output.exists() else {}
    )
    for family in args.families or [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WRAPPERS]:
        with redirect_stdout(sys.stderr):  # some models print
            records[family] = examine(family)
        print(family, *records[family].values(), sep=": ", file=sys.stderr)
        data = {"transformers": transformers.__version__, "families": dict(sorted(records.items()))}
        args.output.write_text(json.dumps(data, indent=1) + "\n")
    print(table(records))
    return int(any(record["result"] in ("differs", "crashes") for record in records.values()))


if __name__ == "__main__":
    sys.exit(main())
