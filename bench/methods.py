"""Ways of decoding, by name.

  generate        the target's own `generate`, in left-padded batches sorted by length
  static          `generate` with a static cache, which it compiles on a GPU
  assisted        `generate` with `assistant_model`; batch 1 only
  generate_batch  transformers' continuous batching, without speculation
  eqspec-K        EQSPEC on the aligned layout, K draft tokens a round
  exspec-K        EXSPEC on the aligned layout
  ragged-K        the ragged layout; ragged-0 is batchspec's plain decoding
  default         batchspec's defaults
  ngram           the defaults with the n-gram draft
  own-row         the defaults with a lookup in each row alone, as release 7460226 had
  self            the defaults with the target's own int4 copy as the draft
  model-alone     the defaults, but the draft gets no help from a lookup
  random-draft    the defaults with a draft of the same shape and random weights
  no-sharing      the defaults with prefix_sharing=False
  exact           the defaults with exact=True
  compile         the defaults with compile=True

A batchspec method may name its kernels, as in eqspec-4@triton.
"""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig

import batchspec
from batchspec.compare import Tokens, plain_generate
from batchspec.decoder import assembly_of
from bench.own_row import OwnRow
from bench.workloads import Models

# (prompts, max_new_tokens) -> (each prompt's new tokens, batchspec's statistics)
Method = Callable[[list[Tokens], int], tuple[list[Tokens], dict[str, Any] | None]]

STOCK = ("generate", "static", "assisted", "generate_batch")
FIXED_K = {
    "eqspec": {"schedule": "eqspec", "layout": "aligned"},
    "exspec": {"schedule": "exspec", "layout": "aligned"},
    "ragged": {"layout": "ragged"},
}
AUTO_K: dict[str, dict[str, Any]] = {
    "default": {},
    "ngram": {},
    "own-row": {},
    "self": {},
    "model-alone": {},
    "random-draft": {},
    "no-sharing": {"prefix_sharing": False},
    "exact": {"exact": True},
    "compile": {"compile": True},
}


def check(name: str, batch_size: int) -> None:
    """Refuse a bad name before any model is loaded."""
    if name == "assisted" and batch_size != 1:
        raise ValueError("assisted generation only runs at batch 1")
    if name not in STOCK:
        _options(name)


def chooses_k(name: str) -> bool:
    return "num_draft_tokens" not in _options(name)


def build(name: str, models: Models, batch_size: int, page_size: int = 256, **options: Any) -> Method:
    """`page_size` is `generate_batch`'s, and the options are a `Decoder`'s."""
    target, draft = models.target, models.draft
    if name == "generate":
        return lambda prompts, count: (plain_generate(target, prompts, batch_size, count), None)
    if name == "static":
        static = {"cache_implementation": "static"}
        return lambda prompts, count: (plain_generate(target, prompts, batch_size, count, **static), None)
    if name == "assisted":
        return lambda prompts, count: (plain_generate(target, prompts, 1, count, assistant_model=draft), None)
    if name == "generate_batch":
        return lambda prompts, count: (_generate_batch(target, prompts, batch_size, count, page_size), None)

    decoder = make_decoder(name, models, batch_size, **options)

    def decode(prompts: list[Tokens], count: int) -> tuple[list[Tokens], dict[str, Any]]:
        results = decoder.generate(prompts, max_new_tokens=count, do_sample=False)
        return [list(result.token_ids) for result in results], decoder.stats.to_dict()

    return decode


def make_decoder(name: str, models: Models, batch_size: int, **options: Any) -> batchspec.Decoder:
    draft = models.draft
    if (method := name.partition("@")[0]) in ("ngram", "self"):
        draft = method
    elif method == "own-row":
        draft = OwnRow()
    elif method == "random-draft":
        torch.manual_seed(0)
        with draft.device:
            draft = AutoModelForCausalLM.from_config(copy.deepcopy(draft.config), dtype=draft.dtype).eval()
    decoder = batchspec.Decoder(models.target, draft, batch_size=batch_size, **_options(name), **options)
    if method == "model-alone":
        _withhold_offers(assembly_of(decoder).lengths)
    return decoder


def _withhold_offers(policy: Any) -> None:
    choose = policy.choose
    policy.choose = lambda rows, *more: choose([row._replace(offer=()) for row in rows], *more)


def _options(name: str) -> dict[str, Any]:
    method, _, backend = name.partition("@")
    options = {"backend": backend or "auto"}
    if method in AUTO_K:
        return options | AUTO_K[method]
    if parts := re.fullmatch(rf"({'|'.join(FIXED_K)})-(\d+)", method):
        return options | FIXED_K[parts[1]] | {"num_draft_tokens": int(parts[2])}
    raise ValueError(f"unknown method {name!r}; --help lists them")


def _generate_batch(
    model: Any, prompts: list[Tokens], batch_size: int, max_new_tokens: int, page: int
) -> list[Tokens]:
    settings = copy.deepcopy(model.generation_config)
    settings.update(do_sample=False, max_new_tokens=max_new_tokens)
    # Left alone it would clear most of the machine's memory inside the timed call. This is ample for every
    # prompt at once, and lets a whole batch prefill in one forward.
    longest = sorted(map(len, prompts))[-batch_size:]
    batching = ContinuousBatchingConfig(
        block_size=page,
        num_blocks=2 * sum((len(prompt) + max_new_tokens) // page + 1 for prompt in prompts) + 4,
        max_batch_tokens=max(sum(longest), page),
        max_requests_per_batch=batch_size,
    )
    outputs = model.generate_batch(
        prompts, generation_config=settings, continuous_batching_config=batching, progress_bar=False
    ).values()
    # It logs its failures instead of raising them.
    errors = [output.error for output in outputs if output.error]
    if errors or len(outputs) != len(prompts):
        raise RuntimeError(f"generate_batch returned {len(outputs)} of {len(prompts)} outputs: {errors[:1]}")
    return [list(output.generated_tokens) for output in outputs]
