"""Finds out what a model asks of attention, through a function that only our own module copies use."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from batchspec.cache.memory import Heads
from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import Attention, ModelFacts
from batchspec.model.rewrite.clone import clone
from batchspec.model.rewrite.state import Mixers

SURVEY = "batchspec_survey"

# `sliding_window` is wrong in some families, so windows are read from the mask function instead.
_KNOWN_KEYWORDS = {
    *("scaling", "softcap", "s_aux", "dropout", "sliding_window", "position_ids", "cache_position"),
    *("use_cache", "return_dict", "logits_to_keep"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}


def survey_attention(facts: ModelFacts, model: nn.Module) -> ModelFacts:
    """Adds the facts that the ragged layout needs, or raises with the reason that it cannot serve."""
    needed = {"position_ids", "logits_to_keep"} if facts.aligned_heads else {"logits_to_keep"}
    if missing := needed - facts.keywords:
        raise UnsupportedModelError(f"its forward takes no {' or '.join(sorted(missing))}")
    found, ids = Survey(facts.max_length), torch.ones((1, 2), dtype=torch.int64, device=facts.device)
    # Given a number of logits, Gemma 4 would drop tokens, and the mask with them, before its last layers.
    module, indices = Mixers().serve(clone(model, SURVEY)), ids[0, :1]
    try:
        facts.logits(module, input_ids=ids, attention_mask=ids, logits_to_keep=indices, batchspec_step=found)
    except (TypeError, AttributeError) as error:
        if "_Mask" not in str(error):  # which stands in for the mask, and is no tensor
            raise
        raise UnsupportedModelError("its layers work on the attention mask themselves") from error
    if facts.aligned_heads and not found.attention:
        raise UnsupportedModelError("it does not use transformers' attention interface")
    return replace(facts, attention=tuple(found.attention))


@dataclass
class Survey:
    """Takes the place of an `Attending` in one forward, to record what the model asks of attention."""

    max_length: int
    attention: list[Attention] = field(default_factory=list)
    windows: dict["_Mask", int | None] = field(default_factory=dict)


@dataclass(frozen=True)
class _Mask:
    allows: Callable[..., Tensor]

    def window(self, max_length: int) -> int | None:
        """The keys that a query sees, or None if that is all before it."""
        last = min(max_length, 1 << 20) - 1
        zero, keys = torch.tensor(0), torch.arange(last + 2)
        window = int(self.allows(zero, zero, torch.tensor(last), keys).sum())
        for query in {last, last - 1, last // 2, min(window, last), 0}:
            expected = (keys <= query) & (keys > query - window)
            if not torch.equal(self.allows(zero, zero, torch.tensor(query), keys), expected):
                raise UnsupportedModelError("its attention mask is neither causal nor a sliding window")
        return window if window <= last else None


def _survey(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **kwargs: object
) -> tuple[Tensor, None]:
    survey = kwargs.pop("batchspec_step", None)
    if not isinstance(survey, Survey) or not isinstance(attention_mask, _Mask):
        raise UnsupportedModelError("its layers do not hand their keywords and mask on to attention")
    if kwargs.pop("is_causal", None) is False:
        raise UnsupportedModelError("its attention is not causal")
    if unknown := sorted({name for name, given in kwargs.items() if given is not None} - _KNOWN_KEYWORDS):
        raise UnsupportedModelError(f"its attention takes {', '.join(unknown)}")
    if attention_mask not in survey.windows:
        survey.windows[attention_mask] = attention_mask.window(survey.max_length)
    survey.attention.append(Attention(Heads.of(key), Heads.of(value), survey.windows[attention_mask]))
    return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None


AttentionInterface.register(SURVEY, _survey)
AttentionMaskInterface.register(SURVEY, lambda mask_function, **_: _Mask(mask_function))
