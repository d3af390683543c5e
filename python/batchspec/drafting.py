"""Turns a decoder's `draft` argument into the source of its engines' proposers."""

import warnings
from dataclasses import replace
from typing import TypeAlias

from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from batchspec import loading
from batchspec.draft_names import DRAFT_NAMES, NGRAM, SELF
from batchspec.drafters.heads.head import Head
from batchspec.drafters.heads.source import HeadSource
from batchspec.drafters.lookup import LookupSource
from batchspec.drafters.mixed import MixedSource
from batchspec.drafters.model import ModelDraft
from batchspec.drafters.proposer import DraftSource, NoDraft
from batchspec.drafters.protocol import Drafter, DrafterSource
from batchspec.drafters.self_draft import SelfDraft, why_not_self
from batchspec.drafters.translated import TranslatedDraft
from batchspec.drafters.vocabulary import have_same_ids
from batchspec.model.model import ModelOptions
from batchspec.model.wrappers import unwrap
from batchspec.options import Options
from batchspec.runtime.source import ModelSource

Tokenizer: TypeAlias = PreTrainedTokenizerBase | None


def choose_draft(
    draft: object, target: ModelSource, options: Options, tokenizer: Tokenizer, draft_tokenizer: Tokenizer
) -> DraftSource:
    """The source for a draft of any kind. A head must already be a `Head`."""
    if draft_tokenizer is not None and (isinstance(draft, Head) or not isinstance(draft, nn.Module)):
        raise ValueError("draft_tokenizer belongs to a draft model; other drafts use the target's tokens")
    if not isinstance(draft_tokenizer, PreTrainedTokenizerBase | ProcessorMixin | None):
        raise TypeError(f"draft_tokenizer must be a tokenizer, not {type(draft_tokenizer).__name__}")
    if draft is None:
        return NoDraft()
    if isinstance(draft, Head):
        return HeadSource(draft, target.module, _model_options(target, options))
    if isinstance(draft, Drafter):
        return DrafterSource(draft)
    if isinstance(draft, nn.Module):
        return _model_draft(draft, target, options, tokenizer, draft_tokenizer)
    names = ", ".join(f'"{name}"' for name in DRAFT_NAMES)
    if not isinstance(draft, str):
        kinds = f"a model, {names}, a subclass of Drafter or None"
        raise TypeError(f"draft must be {kinds}, not {type(draft).__name__}")
    if draft == NGRAM:
        return LookupSource(options.prefix_sharing)
    if draft == SELF:
        return _self_draft(target, options)
    raise ValueError(f"draft={draft!r} is none of {names}; Decoder.from_pretrained loads models by name")


def as_used(draft: DraftSource, options: Options) -> DraftSource:
    """The draft as engines open it: not at all at k = 0, and under the automatic k beside a lookup."""
    if not options.num_draft_tokens:
        return NoDraft()
    if options.num_draft_tokens == "auto" and isinstance(draft, ModelDraft | HeadSource):
        return MixedSource(draft, LookupSource(options.prefix_sharing))
    return draft


def _model_options(target: ModelSource, options: Options) -> ModelOptions:
    """The options of a draft model or head. Its rounding cannot reach the output, so it is never `exact`."""
    return replace(
        target.options,
        name="draft",
        layout="aligned" if options.layout == "aligned" else "auto",
        exact=False,
        taps=(),
        may_lag=True,
        merges=not options.compile,
        quantization=options.draft_quantization if options.num_draft_tokens else None,
    )


def _self_draft(target: ModelSource, options: Options) -> SelfDraft:
    if reason := why_not_self(target.module, options.draft_quantization):
        raise ValueError(f'draft="{SELF}" cannot be used: {reason}; try "{NGRAM}"')
    own = _model_options(target, options)
    if own.quantization == "auto":
        own = replace(own, quantization="int4")
    return SelfDraft(ModelSource(target.source, own), target.module)


def _model_draft(
    draft: nn.Module, target: ModelSource, options: Options, ours: Tokenizer, theirs: Tokenizer
) -> ModelDraft:
    """A draft model, which is translated if its tokenizer is known to differ from the target's."""
    own = _model_options(target, options)
    if own.quantization == "auto" and unwrap(draft) is target.module:  # a copy of that would be large
        own = replace(own, quantization=None)
    if ours is None and (ours := loading.local_tokenizer(target.module)) is None and theirs is not None:
        raise ValueError("draft_tokenizer needs the target's tokenizer too")
    source = ModelSource(draft, own)
    theirs = loading.local_tokenizer(source.module) if theirs is None else loading.text_tokenizer(theirs)
    if ours is None or theirs is None:
        sizes = [each.prepare().model.facts.vocab_size for each in (target, source)]
        if min(sizes) < 0.8 * max(sizes):  # more than padding or added tokens explain
            warnings.warn(
                f"few drafts will be accepted: the vocabularies have {sizes[0]} and {sizes[1]} tokens; "
                "if the tokenizers differ, give both, the draft's as draft_tokenizer",
                stacklevel=5,
            )
    elif not have_same_ids(ours, theirs):
        translated = TranslatedDraft(source, target.module, ours, theirs)
        translated.bridge(target.prepare().model.facts)  # so that no call waits for it
        return translated
    return ModelDraft(source, target.module)
