"""Every use of a private name of transformers. A new release can break this file and no other."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    PreTrainedConfig,
    PreTrainedModel,
    ProcessorMixin,
)
from transformers.generation import BaseStreamer
from transformers.utils.chat_parsing import response_templates
from transformers.utils.chat_template_utils import _get_template_variables

ResponseTemplateField = response_templates.ResponseTemplateField


def load_response_template(spec: object) -> response_templates.ResponseTemplate:
    """Checks a response template, and compiles its delimiters."""
    return response_templates.load_response_template(spec)


def fallback_response_template(model_type: str) -> dict[str, Any] | None:
    """The template that `transformers serve` uses for a tokenizer that has none."""
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

    return next((spec for types, spec in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types), None)


def stock_defaults() -> dict[str, Any]:
    defaults: dict[str, Any] = GenerationConfig._get_default_generation_params()
    return defaults


def stock_processors(
    model: PreTrainedModel, config: GenerationConfig, **arguments: object
) -> LogitsProcessorList:
    """The list that `generate` builds."""
    return model._get_logits_processor(generation_config=config, **arguments)


def set_eos(config: GenerationConfig, ids: Tensor | None) -> None:
    config._eos_token_tensor = ids


def pad_id(config: GenerationConfig) -> int:
    return 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)


def prompt_positions(model: PreTrainedModel, ids: Tensor, inputs: dict[str, Any]) -> Tensor:
    """The `position_ids` that `generate` makes for a batch of prompts."""
    positions: Tensor = model._prepare_position_ids_for_generation(ids, inputs)
    return positions


def template_variables(processor: ProcessorMixin) -> set[str]:
    """The names that a processor's chat template reads."""
    template = processor.chat_template
    return set(_get_template_variables(template.get("default") if isinstance(template, dict) else template))


def calling_streamer() -> BaseStreamer | None:
    """The streamer of the innermost `generate` on the stack, which it keeps from a `custom_generate`."""
    return _generate_locals().get("streamer")


def calling_keywords() -> dict[str, object]:
    """The model inputs and settings of the innermost `generate` on the stack, as its caller gave them."""
    return dict(_generate_locals().get("kwargs", {}))


def _generate_locals() -> Mapping[str, Any]:
    code, frame = inspect.unwrap(GenerationMixin.generate).__code__, inspect.currentframe()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame.f_locals if frame else {}


def attention_name(config: PreTrainedConfig) -> str | None:
    name: str | None = config._attn_implementation
    return name


def set_attention(config: PreTrainedConfig, name: str | None) -> None:
    """Names the attention function of this config alone, and not of its parts."""
    config._attn_implementation_internal = name


def takes_attention_functions(model: PreTrainedModel) -> bool:
    return bool(getattr(model, "_supports_attention_backend", False))


def experts_name(config: PreTrainedConfig) -> str | None:
    return getattr(config, "_experts_implementation", None)


def experts(model: PreTrainedModel, name: str) -> list[nn.Module]:
    """The modules of experts that run under this implementation."""
    found = (part for part in model.modules() if "has_gate" in vars(part))
    return [part for part in found if experts_name(getattr(part, "config", None)) == name]


def is_stateful(model: PreTrainedModel) -> bool:
    return bool(getattr(model, "_is_stateful", False))


def has_hub_kernel(module: nn.Module) -> bool:
    """Whether its `forward` is one that transformers took from the Hub, in place of its own."""
    return "_kernel_repo" in vars(module)


def is_idle_hook(hook: object) -> bool:
    """Whether it changes no value, as those that `output_hidden_states` and input gradients leave behind."""
    return getattr(hook, "__name__", "") in ("output_capturing_hook", "make_inputs_require_grads")
