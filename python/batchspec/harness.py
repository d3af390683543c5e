"""A model for lm-evaluation-harness. `python -m batchspec.harness` is `lm_eval` with it registered."""

from typing import Any

import torch
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.registry import model_registry
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.models.utils_hf import stop_sequences_criteria
from transformers import AutoTokenizer

from batchspec.decoder import Decoder
from batchspec.messages import Request

# The arguments of the `hf` model that say how it reads a task, and not how it loads or runs a model.
_READING = (
    *("max_length", "truncation", "add_bos_token", "prefix_token_id"),
    *("think_end_token", "enable_thinking", "chat_template_args"),
)


class BatchspecLM(HFLM):
    """Reads tasks as the harness's `hf` model does, and runs them on a decoder.

    `arguments` are those of `Decoder.from_pretrained`, and those of `hf` that say how tasks are read.
    """

    def __init__(
        self,
        pretrained: str,
        draft: str | None = None,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        device: str | None = None,
        **arguments: Any,
    ) -> None:
        reading = {name: arguments.pop(name) for name in _READING if name in arguments}
        if size := max_batch_size if str(batch_size).startswith("auto") else batch_size:
            arguments["batch_size"] = int(size)
        if device == "cuda:0" and not torch.cuda.is_available():  # the harness's default
            device = None
        if isinstance(arguments.get("tokenizer"), str):
            arguments["tokenizer"] = AutoTokenizer.from_pretrained(arguments["tokenizer"])
        self.decoder = decoder = Decoder.from_pretrained(pretrained, draft, device=device, **arguments)
        super().__init__(
            decoder.target, "causal", tokenizer=decoder.tokenizer, batch_size=decoder.batch_size, **reading
        )
        self.pretrained, self.revision = pretrained, arguments.get("revision", "main")

    def _loglikelihood_tokens(
        self,
        requests: list[tuple[tuple[str, str] | None, list[int], list[int]]],
        disable_tqdm: bool = False,
        override_bs: int | None = None,
    ) -> list[tuple[float, bool]]:
        """Each continuation's log-probability and whether it is greedy. A long context loses its start."""
        pairs = [(context[len(tokens) - self.max_length - 1 :], tokens) for _, context, tokens in requests]
        scores = self.decoder.score(pairs, progress=not disable_tqdm and not override_bs)
        answers = [(sum(score.logprobs), score.is_greedy) for score in scores]
        for (texts, _, _), answer in zip(requests, answers, strict=True):
            if texts is not None:  # a rolling task's window has none
                self.cache_hook.add_partial("loglikelihood", texts, answer)
        return answers

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        asked, texts = [self._request(*request.args) for request in requests], [""] * len(requests)
        for update in self.decoder.stream([request for request, _ in asked], progress=not disable_tqdm):
            if update.result:
                texts[update.index] = text = self._text(update.result.token_ids, asked[update.index][1])
                self.cache_hook.add_partial("generate_until", requests[update.index].args, text)
        return texts

    def _request(self, context: str, keywords: dict[str, object]) -> tuple[Request, list[str]]:
        """The request for a task's context and generation keywords, and its stop strings."""
        settings = normalize_gen_kwargs(keywords, self.max_gen_toks)
        end = self.tok_decode(self.eot_token_id, skip_special_tokens=False)
        stops, count = handle_stop_sequences(settings.pop("until"), eos=end), settings.pop("max_gen_toks")
        if count >= self.max_length:
            raise ValueError(f"max_gen_toks={count} leaves no room for a prompt in {self.max_length} tokens")
        ids, _ = self.tok_batch_encode([context], "left", self.max_length - count, self.truncation)
        if "max_length" not in settings:
            settings["max_new_tokens"] = count
        # Unlike `stop_strings`, these never match what begins in the prompt.
        criteria = stop_sequences_criteria(self.tokenizer, stops, ids.shape[1], 1)
        return Request(ids[0], stopping_criteria=criteria, **settings), stops

    def _text(self, tokens: list[int], stops: list[str]) -> str:
        """An answer without its reasoning, up to its first stop string."""
        end = self.think_end_token
        if isinstance(end, int):
            answer = tokens[len(tokens) - tokens[::-1].index(end) :] if end in tokens else tokens
            return str(postprocess_generated_text(self.tok_decode(answer).lstrip(), stops, None))
        return str(postprocess_generated_text(self.tok_decode(tokens), stops, end))


if "batchspec" not in model_registry:  # as it is once the harness has read the package's entry point
    model_registry.register("batchspec", target=BatchspecLM)

if __name__ == "__main__":
    cli_evaluate()
