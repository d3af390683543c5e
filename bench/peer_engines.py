"""llama.cpp and OpenVINO GenAI as methods of decoding: token ids in, greedy token ids out."""

import http.client
import importlib.util
import json
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
import weakref
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from batchspec.compare import Tokens


class LlamaCpp:
    """`llama-server`, which drafts for a whole batch, on loopback and with a slot for each row."""

    HOW = (
        "build llama-server from github.com/ggml-org/llama.cpp on this machine, so that it uses this "
        "processor's instructions, and convert both models with its convert_hf_to_gguf.py (--outtype q8_0 "
        "for the draft, and for the target bf16, or f16 if that is faster); then pass --llama-server "
        "and --llama-models"
    )

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument("--llama-server", default="llama-server", help="the program")
        parser.add_argument(
            "--llama-models", nargs=2, type=Path, metavar=("TARGET", "DRAFT"), help="GGUF files"
        )
        parser.add_argument("--llama-flags", default="", help="more flags, as in --llama-flags='-fa off'")

    @staticmethod
    def describe(args: Namespace) -> dict[str, Any] | None:
        """What goes on record, or None if it is not there."""
        if not (args.llama_models and shutil.which(args.llama_server)):
            return None
        shown = subprocess.run([args.llama_server, "--version"], capture_output=True, text=True, check=True)
        models = [path.name for path in args.llama_models]
        return {"version": (shown.stdout + shown.stderr).strip(), "models": models, "flags": args.llama_flags}

    def __init__(self, args: Namespace, batch_size: int, k: int, longest: int) -> None:
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self._port = free.getsockname()[1]
        self._slots = batch_size
        folder = Path(tempfile.mkdtemp())
        (target, draft), threads = args.llama_models, torch.get_num_threads()
        command = [args.llama_server, "--host", "127.0.0.1", "--port", self._port, "--offline", "--no-ui"]
        command += ["--model", target, "--threads", threads, "--parallel", batch_size]
        command += [
            "--ctx-size",
            batch_size * (longest + k + 1),
            "--cache-ram",
            0,
            "--slot-save-path",
            folder,
        ]
        if k:
            command += ["--spec-draft-threads", threads, "--spec-draft-threads-batch", threads]
            command += ["--spec-type", "draft-simple", "--spec-draft-model", draft, "--spec-draft-n-max", k]
        with (folder / "log").open("w") as log:
            server = subprocess.Popen(
                [*map(str, command), *shlex.split(args.llama_flags)], stdout=log, stderr=log
            )
        self._finalizer = weakref.finalize(self, _stop, server, folder)
        while not self._is_ready():
            if server.poll() is not None:
                raise RuntimeError(f"llama-server stopped: {(folder / 'log').read_text()[-1000:]}")
            time.sleep(0.05)

    def __call__(self, prompts: list[Tokens], max_new_tokens: int) -> tuple[list[Tokens], None]:
        # A slot keeps its last prompt. Like batchspec, it may reuse that within a call only.
        for slot in range(self._slots):
            self._request("POST", f"/slots/{slot}?action=erase", {})
        settings = {"n_predict": max_new_tokens, "samplers": ["top_k"], "top_k": 1, "return_tokens": True}
        answers = self._request("POST", "/completion", {"prompt": prompts, **settings})
        answers = answers if isinstance(answers, list) else [answers]
        return [answer["tokens"] for answer in sorted(answers, key=lambda answer: answer["index"])], None

    def _is_ready(self) -> bool:
        try:
            self._request("GET", "/health")
        except (ConnectionError, RuntimeError):
            return False
        return True

    def _request(self, method: str, path: str, body: Any = None) -> Any:
        connection = http.client.HTTPConnection("127.0.0.1", self._port)
        try:
            connection.request(method, path, None if body is None else json.dumps(body))
            response = connection.getresponse()
            answer = response.read().decode(errors="replace")
        finally:
            connection.close()
        if response.status != 200:
            raise RuntimeError(f"llama-server answered {path} with {response.status}: {answer}")
        return json.loads(answer)


def _stop(server: "subprocess.Popen[bytes]", folder: Path) -> None:
    server.kill()
    server.wait()
    shutil.rmtree(folder)


class OpenVino:
    """Its continuous batching. Its prefix cache is off, since that would outlive a call."""

    HOW = (
        "pip install openvino-genai, and convert both models with optimum-intel's `optimum-cli export "
        "openvino` (--weight-format fp16 for the target, int8 for the draft); then pass --openvino-models"
    )

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument(
            "--openvino-models", nargs=2, type=Path, metavar=("TARGET", "DRAFT"), help="folders"
        )

    @staticmethod
    def describe(args: Namespace) -> dict[str, Any] | None:
        if not (args.openvino_models and importlib.util.find_spec("openvino_genai")):
            return None
        import openvino_genai

        return {"version": openvino_genai.__version__, "models": [path.name for path in args.openvino_models]}

    def __init__(self, args: Namespace, batch_size: int, k: int, longest: int) -> None:
        import openvino_genai as genai

        target, draft = args.openvino_models
        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = batch_size * longest
        threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
        drafting = {"draft_model": genai.draft_model(draft, "CPU", **threads)} if k else {}
        self._pipeline = genai.ContinuousBatchingPipeline(target, scheduler, "CPU", threads | drafting)
        self._batch_size, self._k = batch_size, k

    def __call__(self, prompts: list[Tokens], max_new_tokens: int) -> tuple[list[Tokens], None]:
        import openvino

        settings = self._pipeline.get_config()
        settings.do_sample, settings.max_new_tokens = False, max_new_tokens
        if self._k:
            settings.num_assistant_tokens = self._k
        outputs = []
        # It decodes all that it is given at once.
        for start in range(0, len(prompts), self._batch_size):
            batch = [openvino.Tensor(np.array([ids])) for ids in prompts[start : start + self._batch_size]]
            results = self._pipeline.generate(batch, [settings] * len(batch))
            outputs += [list(result.m_generation_ids[0]) for result in results]
        return outputs, None
