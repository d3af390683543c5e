"""Finds out what a model is from what it does in a few tiny forwards."""

import inspect
import sys
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin

from batchspec import hf_private
from batchspec.cache.recurrent import State
from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import CACHE_KEYWORDS, Heads, ModelFacts
from batchspec.model.modes import noise
from batchspec.model.probe.refusal import check_logits
from batchspec.model.rewrite.clone import clone
from batchspec.model.rewrite.state import Mixers

_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
_STATE = "it keeps recurrent or other state that cannot be rolled back"


def survey(model: PreTrainedModel) -> ModelFacts:
    """The facts that the aligned layout needs. Raises `UnsupportedModelError` if no layout can serve."""
    if model.config.is_encoder_decoder:
        raise UnsupportedModelError("it is an encoder-decoder model")
    if not model.can_generate():
        raise UnsupportedModelError("it has no language modelling head")
    layers = DynamicCache(config=model.config).layers
    kinds = {type(layer).__name__ for layer in layers} - set(_PLAIN_LAYERS)
    keywords = frozenset(inspect.signature(type(model).forward).parameters)
    if not all(kind.startswith("LinearAttention") for kind in kinds):
        raise UnsupportedModelError(_STATE)
    if keywords.isdisjoint(CACHE_KEYWORDS):
        raise UnsupportedModelError(_STATE if hf_private.is_stateful(model) else "it takes no KV cache")

    config, embeddings = model.config.get_text_config(decoder=True), model.get_input_embeddings()
    tables = {id(part.weight) for part in model.modules() if isinstance(part, nn.Embedding)}
    if "position_ids" not in keywords and len(tables) > 1:  # half precision could hide this from a check
        raise UnsupportedModelError("it embeds positions, but takes no position_ids to give each row its own")
    context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    threshold = _rope_threshold(config)
    device = getattr(getattr(embeddings, "_hf_hook", None), "execution_device", None)
    facts = ModelFacts(
        device=embeddings.weight.device if device is None else torch.empty(0, device=device).device,
        vocab_size=embeddings.weight.shape[0],
        max_length=(threshold or context or sys.maxsize) + 1,
        past_max_length="the model's RoPE rescales" if threshold else None,
        keywords=keywords,
        drops_softcap=hf_private.attention_name(config) == "sdpa",
        routes=hasattr(config, "output_router_logits"),
    )
    if kinds:
        facts = replace(facts, states=_states(facts, model))
    elif hf_private.is_stateful(model) and not all(
        layer.is_initialized for layer in _stock_layers(facts, model)
    ):
        # It keeps that in its modules. Without such layers the family is like any other.
        raise UnsupportedModelError(_STATE)
    window = min(
        (layer.sliding_window for layer in layers if hasattr(layer, "sliding_window")), default=sys.maxsize
    )
    if window + 1 < facts.max_length and not _masks_a_window(facts, model):
        # Stock `generate` then attends to the whole of a prompt, but to a window of the answer.
        reason = "the model's own cache slides but its attention mask does not"
        facts = replace(facts, max_length=window + 1, past_max_length=reason)
    return _with_aligned_heads(facts, Mixers().serve(clone(model)))


def _stock_layers(facts: ModelFacts, model: PreTrainedModel) -> list[CacheLayerMixin]:
    """The layers of the model's own cache, after a forward."""
    cache, ids = DynamicCache(config=model.config), torch.ones((1, 2), dtype=torch.int64, device=facts.device)
    facts.logits(clone(model), cache, input_ids=ids, logits_to_keep=1)
    return list(cache.layers)


def _states(facts: ModelFacts, model: PreTrainedModel) -> tuple[State, ...]:
    """The states of the functions that we stand in for. The model's own cache must hold no others."""
    layers, mixers = _stock_layers(facts, model), Mixers()
    kept = [
        name == "conv_states"
        for layer in layers
        for name in ("conv_states", "recurrent_states")
        for state in getattr(layer, name, {}).values()
        if state is not None
    ]
    ids = torch.ones((1, 2), dtype=torch.int64, device=facts.device)
    facts.logits(mixers.serve(clone(model)), input_ids=ids, logits_to_keep=1)
    if sorted(kept) != sorted(state.is_convolution for state in mixers.states):
        raise UnsupportedModelError(_STATE)
    return tuple(mixers.states)


def _rope_threshold(config: PreTrainedConfig) -> int | None:
    """The position past which its RoPE takes its frequencies from the largest position in the batch."""
    parameters = getattr(config, "rope_parameters", None) or {}
    thresholds = []
    for rope in [parameters, *parameters.values()]:  # there may be one set per kind of layer
        kind = rope.get("rope_type", "") if isinstance(rope, dict) else ""
        if "dynamic" in kind:
            thresholds.append(config.max_position_embeddings)
        elif kind == "longrope":
            thresholds.append(rope["original_max_position_embeddings"])
    return min(thresholds, default=None)


def _masks_a_window(facts: ModelFacts, model: nn.Module) -> bool:
    """Whether the size of the window in its config makes any difference to a forward without a cache."""
    ids, module, logits = torch.arange(3, device=facts.device)[None], clone(model, "eager"), []
    for size in (1, 3):
        for part in module.modules():
            settings = vars(part.config) if isinstance(vars(part).get("config"), PreTrainedConfig) else {}
            settings |= {
                name: size for name in ("sliding_window", "attention_chunk_size") if settings.get(name)
            }
        logits.append(
            facts.logits(module, input_ids=ids, attention_mask=torch.ones_like(ids), logits_to_keep=1)
        )
    return not torch.equal(*logits)


class _Witness(DynamicCache):
    """Records what is cached, and overstates its length to the layers by `excess`."""

    def __init__(self, excess: int) -> None:
        super().__init__()
        self.seen: list[tuple[int, Heads, Heads]] = []
        self._excess = excess
        self._places: dict[int, int] = {}  # masks are sized by the first layer, which need not attend

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: object, **kwargs: object) -> object:
        self.seen.append((layer_idx, Heads.of(keys), Heads.of(values)))
        place = self._places.setdefault(layer_idx, len(self._places))
        return super().update(keys, values, place, *args, **kwargs)

    def get_seq_length(self, *args: object, **kwargs: object) -> int:
        length: int = super().get_seq_length(*args, **kwargs)
        return length + self._excess * bool(self.seen)  # masks are built before the first update


def _with_aligned_heads(facts: ModelFacts, module: nn.Module) -> ModelFacts:
    positions = torch.arange(3, device=facts.device).repeat(3, 1)
    ids = torch.arange(3, 12, device=facts.device).view(3, 3) % facts.vocab_size
    inputs = {
        "input_ids": ids,
        "position_ids": positions,
        "attention_mask": torch.ones_like(ids),
        "logits_to_keep": 1,
    }
    honest = _Witness(0)
    logits = facts.logits(module, honest, **inputs)
    layers = tuple(layer for layer, _, _ in honest.seen)
    # A layer that caches nothing may keep a state in its module, unless the cache is known to hold them.
    if list(layers) != (sorted(set(layers)) if facts.states else list(range(len(layers) or 1))):
        raise UnsupportedModelError("its layers do not each cache their keys and values once per forward")
    # A batch's cache is as long as its longest row. The effect can begin only thousands of tokens in.
    misled = facts.logits(module, _Witness(1 << 20), **inputs)
    tuned = any(getattr(m, "attn_temperature_tuning", False) and not m.use_rope for m in module.modules())
    if tuned or not torch.allclose(logits, misled, rtol=0, atol=noise(logits.dtype) * logits.std().item()):
        raise UnsupportedModelError("its layers read the length of the cache, which differs in a batch")
    found = tuple(heads for _, *pair in honest.seen for heads in pair)
    facts = replace(facts, aligned_heads=found, cached_layers=layers)
    # `generate` feeds a token at a time, for which a model may have a path of its own.
    honest.crop(-1)
    inputs |= {"input_ids": ids[:, 2:], "position_ids": positions[:, 2:]}
    alone = facts.logits(module, honest, **inputs)
    check_logits("for a lone token", alone[:, -1], logits[:, -1], facts, module)
    return facts
