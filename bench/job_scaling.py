"""Does a job's time grow linearly with its rows, and does its memory stay flat?

Runs `batchspec generate` on very short rows and a one-layer model, so that the job's own costs show:

    python -m bench.job_scaling --output bench/results/job_scaling.json
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from bench import report

FLAGS = ("--raw", "--max-new-tokens", "1", "--batch-size", "64", "--device", "cpu", "--quiet")


def save_model(folder: Path) -> str:
    """Random weights, and a token for each digit."""
    digits = Tokenizer(models.BPE({str(digit): digit for digit in range(10)}, []))
    PreTrainedTokenizerFast(tokenizer_object=digits).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=10, **sizes)).save_pretrained(folder)
    return str(folder)


def measure(model: str, folder: Path, num_rows: int) -> dict[str, float]:
    """Seconds run from the first record to the last, which leaves out imports and loading."""
    source, output = folder / f"{num_rows}.jsonl", folder / f"{num_rows}.out.jsonl"
    with source.open("w") as file:
        for row in range(num_rows):
            file.write(json.dumps({"id": f"row-{row}", "prompt": f"{row % 100:02}"}) + "\n")
    command = [sys.executable, "-m", "batchspec", "generate", "--target", model, *FLAGS]
    start = time.perf_counter()
    growth, size, peak = [], 0, 0
    with psutil.Popen([*command, "--input", source, "--output", output]) as job:
        while job.poll() is None:
            peak = max(peak, job.memory_info().rss)
            if output.exists() and output.stat().st_size > size:
                size = output.stat().st_size
                growth.append(time.perf_counter())
            time.sleep(0.02)
    total = time.perf_counter() - start
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, command)
    with output.open() as file:
        if sorted(json.loads(line)["row"] for line in file) != list(range(1, num_rows + 1)):
            raise RuntimeError("the output does not have each row once")
    seconds = growth[-1] - growth[0]
    return {
        "rows": num_rows,
        "total_seconds": total,
        "decoding_seconds": seconds,
        "microseconds_per_row": 1e6 * seconds / num_rows,
        "peak_memory_mib": peak / 2**20,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--output", help="a JSON file for the results")
    args = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder, "model"))
        for num_rows in args.rows:
            results.append(measure(model, Path(folder), num_rows))
            print(", ".join(f"{name} {round(value, 1):,}" for name, value in results[-1].items()))
    if args.output:
        report.write(args.output, {"flags": FLAGS, "results": results})


if __name__ == "__main__":
    main()
