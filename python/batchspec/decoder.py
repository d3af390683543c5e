"""The public decoder."""

import functools
import os
from collections import abc, deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, closing
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    StoppingCriteriaList,
)

from batchspec import loading, signals
from batchspec.assembly import Assembly, Steering
from batchspec.engine.core import EngineCore
from batchspec.engine.engine import Engine
from batchspec.hf import hook
from batchspec.messages import Request, Result, Score, Update, as_request, number_of
from batchspec.model.wrappers import unwrap
from batchspec.options import Options
from batchspec.progress import bar
from batchspec.requests.continuations import by_prompt, scores_of
from batchspec.requests.detokenizer import Updates, result_of
from batchspec.sampling.choice import draw
from batchspec.sampling.sequence import Sequence
from batchspec.stats import Stats


class Decoder:
    """Decodes batches speculatively, and gives each prompt the answer that the target gives it alone.

    Neither model is changed, and threads may share a decoder.

    Args:
        target: a transformers causal language model, which may be wrapped by PEFT.
        draft: a smaller model, what `load_draft` returns, "mtp", "ngram", "self" for the target's own int4
            copy, a `Drafter`, or None for plain decoding.
        tokenizer: needed for text prompts, text results and stop strings. Images need the model's processor.
        schedule: "exspec" refills a finished row's place at once; "eqspec" runs fixed batches.
        layout: "ragged", "aligned", or "auto" for the first where the model supports it.
        batch_size: the most rows in a round.
        window: the most rows that "exspec" keeps live and chooses from.
        num_draft_tokens: k, where 0 is plain decoding, or "auto" to choose it each round by measured speed.
        backend: one of `specdec_kernels.available_backends()`, or "auto".
        exact: make a request's logits bit-identical however it is batched, drafted or chunked.
        compile: fuse the layers of decode rounds with `torch.compile`.
        sort_by_length: start the longest prompts first. The order of results stays the same.
        kv_budget: the bytes of KV cache, past which prompts queue. The default is a share of free memory.
        cuda_graphs: replay decode rounds from CUDA graphs. "auto" does so wherever it can.
        draft_quantization: "int8" or "int4" runs a model or head from such a copy. On a CPU "auto" is int8.
        prefix_sharing: feed the text that prompts have in common only once.
        draft_tokenizer: that of a draft model whose token ids are not the target's.
    """

    def __init__(
        self,
        target: nn.Module,
        draft: object = None,
        tokenizer: PreTrainedTokenizerBase | ProcessorMixin | loading.Preprocessors | None = None,
        schedule: str = "exspec",
        layout: str = "auto",
        batch_size: int = 8,
        window: int | None = None,
        num_draft_tokens: int | str = "auto",
        backend: str = "auto",
        exact: bool = False,
        compile: bool = False,
        *,
        sort_by_length: bool = False,
        kv_budget: int | None = None,
        cuda_graphs: bool | str = "auto",
        draft_quantization: str | None = "auto",
        prefix_sharing: bool = True,
        draft_tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        self._options = Options(
            *(schedule, layout, batch_size, window, num_draft_tokens),
            *(backend, exact, compile, sort_by_length, kv_budget),
            cuda_graphs=cuda_graphs,
            draft_quantization=draft_quantization,
            prefix_sharing=prefix_sharing,
        )
        self._tokenizer, processor = loading.preprocessors(tokenizer)
        self._parts = Assembly(target, draft, self._tokenizer, processor, self._options, draft_tokenizer)
        self.stats = Stats()

    @classmethod
    def from_pretrained(
        cls,
        target: str,
        draft: Any = None,
        *,
        dtype: torch.dtype | str = "auto",
        device: torch.device | str | None = None,
        quantization: str | None = None,
        gguf_file: str | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
        trust_remote_code: bool = False,
        attn_implementation: str | None = None,
        experts_implementation: str | None = None,
        **options: Any,
    ) -> "Decoder":
        """Load the models and the target's tokenizer by name, folder or the path of a GGUF file.

        On a CPU, GGUF, GPTQ, AWQ and compressed-tensors weights stay packed, and `quantization` rounds a
        float target to "int8" or "int4".

        `device` defaults to a GPU if there is one, and "auto" spreads the target over all of them. The
        other named keywords are transformers'. `options` are the decoder's, and transformers' other loading
        keywords, such as `quantization_config`, `device_map` and `subfolder`. A draft gets those that say
        how to reach the Hub, `dtype`, `trust_remote_code` and `attn_implementation`.
        """
        tokenizer, draft_tokenizer = options.pop("tokenizer", None), options.pop("draft_tokenizer", None)
        keywords = loading.take_keywords(options, asdict(Options()))
        options = asdict(Options(**options))  # a bad option should not cost a download
        keywords |= {
            "gguf_file": gguf_file,
            "revision": revision,
            "token": token,
            "cache_dir": cache_dir,
            "local_files_only": local_files_only,
            "trust_remote_code": trust_remote_code,
            "attn_implementation": attn_implementation,
            "experts_implementation": experts_implementation,
        }
        model, loaded, tokenizer = loading.load_pair(
            target, draft, tokenizer, dtype, device, keywords, quantization
        )
        draft_tokenizer = draft_tokenizer or loading.load_draft_tokenizer(draft, loaded, keywords)
        if not isinstance(tokenizer, ProcessorMixin):
            load = functools.cache(lambda: loading.load_processor(target, keywords))
            tokenizer = loading.Preprocessors(tokenizer, load)
        return cls(model, loaded, tokenizer, **options, draft_tokenizer=draft_tokenizer)

    @property
    def target(self) -> PreTrainedModel:
        return self._parts.target.source

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._tokenizer

    @property
    def batch_size(self) -> int:
        return self._options.batch_size

    def generate(self, prompts: Iterable[object], *, progress: bool = False, **settings: Any) -> list[Result]:
        """One result per prompt, or `num_return_sequences` in a row, in input order.

        A prompt is a string, a list of token ids, a list of chat messages, or a `Request`. Settings have the
        names of `GenerationConfig` and default to the target's. All prompts are checked before any decoding.
        `progress` shows a bar on standard error.
        """
        (rows,) = deque(self._rounds(list(many(prompts)), settings, None, progress), maxlen=1)
        return [result_of(row, self._tokenizer) for row in rows]

    def score(
        self, pairs: Iterable[tuple[object, object]], *, progress: bool = False, **settings: Any
    ) -> list[Score]:
        """The log-probability of each token of each continuation, given its prompt, in input order.

        A pair is a prompt of any kind and a continuation, which is a string or token ids. A prompt is fed
        once for all its continuations. The settings are those of the chat template.
        """
        requests = by_prompt(pairs, settings)
        (rows,) = deque(self._rounds(requests, {}, None, progress), maxlen=1)
        return scores_of(requests, rows)

    def stream(
        self, prompts: Iterable[object], *, progress: bool = False, **settings: Any
    ) -> Iterator[Update]:
        """Like `generate`, but reads prompts as places free up and yields what each round adds to them."""
        prompts, core = many(prompts), self._core(settings)
        engine = Engine(core, Updates(self._tokenizer))

        def updates() -> Iterator[Update]:
            with engine, _bar(core, prompts, progress):
                for prompt in prompts:
                    engine.add(prompt)
                    while not core.has_room:
                        yield from map(_checked, engine.step())
                while engine.num_unfinished:
                    yield from map(_checked, engine.step())

        return updates()

    def engine(self, **settings: Any) -> Engine:
        """An engine that takes requests at any time. The settings are the defaults of its requests."""
        return Engine(self._core(settings), Updates(self._tokenizer))

    def release_memory(self) -> None:
        """Drops the graphs and pages that are kept between calls. The next call makes them again."""
        self._parts.release_memory()

    def __call__(
        self,
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        stop_strings: str | list[str] | None = None,
        seed: int | list[int | None] | None = None,
        **inputs: Any,
    ) -> hook.Output:
        """Serves `target.generate(..., custom_generate=decoder)`."""
        with hook.serving(model) as streamer:
            if unwrap(model) is not self._parts.target.module:
                raise ValueError("this decoder was made for another target model")
            choose = functools.partial(draw, backend=self._options.backend, exact=self._options.exact)
            given = model, input_ids, logits_processor, stopping_criteria, generation_config, streamer
            ours = {"seed": seed, "stop_strings": stop_strings}
            return hook.generate(self._rounds, choose, *given, ours, inputs)

    def __deepcopy__(self, memo: dict[int, object]) -> "Decoder":
        """Returns itself: clients copy the keywords of `generate`, and it must serve the same model."""
        return self

    def _rounds(
        self,
        prompts: abc.Sequence[object],
        settings: Mapping[str, object],
        steering: Steering | None,
        progress: bool = False,
    ) -> Generator[list[Sequence], None, None]:
        """The rows of all the prompts, before the first round and after each."""
        with closing(self._core(settings, len(prompts), steering)) as core:
            yield (rows := [row for prompt in prompts for row in core.add(as_request(prompt, {}))])
            with _bar(core, prompts, progress):
                while core.unfinished:
                    with signals.Held():
                        changed = core.step()
                    for row in changed:
                        _check(number_of(prompts[row.index], row.index), row.error)
                        core.take(row)
                    yield rows

    def _core(
        self, settings: Mapping[str, object], count: int | None = None, steering: Steering | None = None
    ) -> EngineCore:
        core = self._parts.engine(settings, count, steering)
        self.stats = core.stats
        return core


def assembly_of(decoder: Decoder) -> Assembly:
    """A decoder's parts, for the tools that report on them."""
    return decoder._parts


def many(prompts: Iterable[object]) -> Iterable[object]:
    """The prompts, unless they are one prompt, whose characters or keys would be decoded."""
    if isinstance(prompts, str | bytes | Mapping | Request):
        raise TypeError(f"prompts must be a list of prompts, not one {type(prompts).__name__}")
    return prompts


def _bar(core: EngineCore, prompts: Iterable[object], shown: bool) -> AbstractContextManager[None]:
    total = len(prompts) if isinstance(prompts, Sized) else None
    return bar(lambda: max(0, core.num_added - len(core.unfinished)), total, lambda: core.stats, not shown)


def _checked(update: Update) -> Update:
    _check(update.index, update.result.error if update.result else None)
    return update


def _check(index: int, error: str | None) -> None:
    if error is not None:
        raise ValueError(f"prompt {index}: {error}")
