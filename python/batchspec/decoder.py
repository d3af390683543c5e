"""The public decoder."""

import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from batchspec import loading
from batchspec.drafters.model import ModelDrafter
from batchspec.drafters.ngram import NgramDrafter
from batchspec.drafters.protocol import Drafter
from batchspec.engine.call import Call
from batchspec.engine.draft_length import DraftLength
from batchspec.engine.engine import Engine
from batchspec.engine.sampler import Sampler
from batchspec.engine.sequence import Sequence
from batchspec.hf import hook
from batchspec.messages import Request, Result, Update
from batchspec.model.runner import Runner
from batchspec.model.survey import unwrap
from batchspec.options import Options
from batchspec.requests.detokenizer import Updates, result_of
from batchspec.requests.intake import Intake
from batchspec.stats import Meter, Stats


class Decoder:
    """Decodes batches speculatively, and gives each prompt the answer that the target gives it alone.

    Neither model is changed, and threads may share a decoder.

    Args:
        target: a transformers causal language model, which may be wrapped by PEFT.
        draft: a smaller model with the same token ids, "ngram", a `Drafter`, or None for plain decoding.
        tokenizer: needed for text prompts, text results and stop strings.
        schedule: "exspec" refills a finished row's place at once; "eqspec" runs fixed batches.
        layout: "ragged", "aligned", or "auto" for the first where the model supports it.
        batch_size: the most rows in a round.
        window: the most rows that "exspec" keeps live and chooses from.
        num_draft_tokens: k, where 0 is plain decoding, or "auto" to choose it each round by measured speed.
        backend: one of `specdec_kernels.available_backends()`, or "auto".
        exact: make a request's logits bit-identical however it is batched, drafted or chunked.
        compile: run steady rounds under `torch.compile`, and in CUDA graphs on a GPU.
        sort_by_length: start the longest prompts first. The order of results stays the same.
        kv_budget: the bytes of KV cache, past which prompts queue. The default is a share of free memory.
    """

    def __init__(
        self,
        target: Any,
        draft: Any = None,
        tokenizer: Any = None,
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
    ) -> None:
        self._options = Options(
            *(schedule, layout, batch_size, window, num_draft_tokens),
            *(backend, exact, compile, sort_by_length, kv_budget),
        )
        self._target = Runner(target, "ragged" if compile else layout, backend, exact, compile)
        self._tokenizer = tokenizer
        self._intake = Intake(self._target.module, tokenizer)
        self._draft: Runner | Drafter | str | None = draft
        draft_share = 0.0
        if isinstance(draft, str):
            if draft != "ngram":
                raise ValueError(
                    f'draft={draft!r} is not "ngram"; Decoder.from_pretrained loads models by name'
                )
        elif isinstance(draft, nn.Module) and not isinstance(draft, Drafter):
            # A draft's rounding cannot reach the output, so it needs neither `exact` nor the target's layout.
            self._draft = Runner(draft, "aligned" if layout == "aligned" else "auto", backend, False, compile)
            draft_share = self._draft.module.num_parameters() / self._target.module.num_parameters()
            if difference := loading.tokenizer_difference(self._target.module, self._draft.module, tokenizer):
                warnings.warn(f"few drafts will be accepted: {difference}", stacklevel=2)
        elif draft is not None and not isinstance(draft, Drafter):
            raise TypeError(f'draft must be a model, "ngram", a Drafter or None, not {type(draft).__name__}')

        self._draft_length: DraftLength | int = 0
        if draft is not None:
            knee = 24 if self._target.facts().device.type == "cpu" else 256
            auto = num_draft_tokens == "auto"
            self._draft_length = DraftLength(knee, draft_share) if auto else int(num_draft_tokens)
        self.stats = Stats()

    @classmethod
    def from_pretrained(
        cls,
        target: str,
        draft: Any = None,
        *,
        dtype: torch.dtype | str = "auto",
        device: torch.device | str | None = None,
        **options: Any,
    ) -> "Decoder":
        """Load the models and the target's tokenizer by name or folder.

        `device` defaults to a GPU if there is one, and "auto" spreads the target over all of them.
        """
        tokenizer = options.pop("tokenizer", None)
        options = asdict(Options(**options))  # a bad option should not cost a download
        tokenizer = tokenizer or loading.load_tokenizer(target)
        model = loading.load_model(target, dtype, device)
        if loading.is_name(draft) and draft != "ngram":
            draft = loading.load_model(draft, dtype, model.device)
        return cls(model, draft, tokenizer, **options)

    @property
    def target(self) -> Any:
        return self._target.source

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer

    @property
    def batch_size(self) -> int:
        return self._options.batch_size

    def generate(self, prompts: Iterable[Any], **settings: Any) -> list[Result]:
        """One result per prompt, or `num_return_sequences` in a row, in input order.

        A prompt is a string, a list of token ids, a list of chat messages, or a `Request`. Settings have the
        names of `GenerationConfig` and default to the target's. All prompts are checked before any decoding.
        """
        return [result_of(row, self._tokenizer) for row in self._decode(list(_many(prompts)), settings)]

    def stream(self, prompts: Iterable[Any], **settings: Any) -> Iterator[Update]:
        """Like `generate`, but reads prompts as places free up and yields what each round adds to them."""
        prompts, call, describe = _many(prompts), self._call(settings), Updates(self._tokenizer)

        def updates() -> Iterator[Update]:
            with closing(call.run(call.prepare_each(prompts))) as rounds:
                for rows in rounds:
                    yield from map(describe, rows)

        return updates()

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        stop_strings: Any = None,
        seed: Any = None,
        **inputs: Any,
    ) -> Any:
        """Serves `target.generate(..., custom_generate=decoder)`."""
        if unwrap(model) is not self._target.module:
            raise ValueError("this decoder was made for another target model")
        config = generation_config
        prompts, settings = hook.unpack(model, input_ids, logits_processor, stopping_criteria, config, inputs)
        settings |= {"seed": seed, "stop_strings": stop_strings}
        return hook.pack(input_ids, self._decode(prompts, settings, hook.wants_trace(config)), config)

    def _completions(
        self, requests: Iterable[Request | None], **settings: Any
    ) -> Iterator[tuple[int, Result | ValueError | TypeError]]:
        """For jobs: each request's number and outcome as it ends. A None request means "not yet"."""
        call = self._call(settings)
        refused: deque[tuple[int, ValueError | TypeError]] = deque()

        def source() -> Iterator[Sequence | None]:
            index = -1
            for request in requests:
                index += request is not None
                try:
                    rows = [] if request is None else call.prepare(index, request)
                except (ValueError, TypeError) as error:
                    refused.append((index, error))
                    rows = []
                yield from rows
                if not rows:
                    yield None

        def outcomes() -> Iterator[tuple[int, Result | ValueError | TypeError]]:
            with closing(call.run(source())) as rounds:
                for rows in rounds:
                    while refused:
                        yield refused.popleft()
                    yield from ((r.index, result_of(r, self._tokenizer)) for r in rows if r.finish_reason)

        return outcomes()

    def _decode(self, prompts: list[Any], settings: dict[str, Any], trace: bool = False) -> list[Sequence]:
        call = self._call(settings)
        if isinstance(call.seeds, list | tuple) and len(call.seeds) != len(prompts):
            raise ValueError(f"seed has {len(call.seeds)} entries for {len(prompts)} prompts")
        rows = list(call.prepare_each(prompts))
        for row in rows:
            row.trace = [] if trace else None
        deque(call.run(rows), maxlen=0)
        return rows

    def _call(self, settings: dict[str, Any]) -> Call:
        facts = self._target.facts()
        meter = Meter(facts.device)
        drafter: Drafter | None
        if self._draft_length == 0:
            drafter = None
        elif isinstance(self._draft, Runner):
            drafter = ModelDrafter(self._draft.new_cache(meter), facts.vocab_size)
        else:
            drafter = NgramDrafter() if isinstance(self._draft, str) else self._draft
        sampler = Sampler(self._options.backend, self._options.exact)
        engine = Engine(self._target.new_cache(meter), drafter, self._draft_length, sampler, meter)
        call = Call(engine, self._intake, self._options, self.target.generation_config, settings)
        self.stats = meter.stats
        return call


def _many(prompts: Iterable[Any]) -> Iterable[Any]:
    """Iterating over a lone prompt would decode its characters or keys."""
    if isinstance(prompts, str | bytes | Mapping | Request):
        raise TypeError(f"prompts must be a list of prompts, not one {type(prompts).__name__}")
    return prompts
