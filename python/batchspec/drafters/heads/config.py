"""Reads the keys that the configs of DFlash and EAGLE-3 heads share, whichever trainer wrote them.

A misread key only lowers the acceptance rate, so one that is not obeyed must be refused.
"""

from collections.abc import Collection, Mapping
from typing import Any

from transformers import Qwen3Config

from batchspec.errors import UnsupportedModelError

Config = Mapping[str, Any]  # as in config.json

_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
_OPTIONAL = ("hidden_act", "rms_norm_eps", "attention_bias", "max_position_embeddings")
# vLLM or SGLang read these, and they add no tensor that would give them away.
_FIXED = {
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "use_gemma_norm": False,
    "use_aux_hidden_state": True,
}


def read_settings(stored: Config, section: str) -> Config:
    """All keys in one mapping: those of `section`, over the top level's, over speculators' layer config.

    A null counts as absent.
    """
    levels = stored.get("transformer_layer_config"), stored, stored.get(section)
    return {key: value for level in levels for key, value in (level or {}).items() if value is not None}


def architecture(stored: Config) -> str:
    """The names of the checkpoint's classes, in lower case."""
    return " ".join(stored.get("architectures") or ()).lower()


def refuse_other_values(settings: Config, fixed: Config) -> None:
    """Refuses a key of `fixed` that is set to anything but its value there."""
    for key, implemented in fixed.items():
        if settings.get(key) not in (None, implemented):
            raise UnsupportedModelError(f"its {key}={settings[key]!r} is not implemented")


def refuse_unknown_keys(stored: Config, section: str, known: Collection[str]) -> None:
    """Refuses a key in `section` that is not known. The top level is exempt: trainers copy the target's."""
    if unknown := sorted(set(stored.get(section) or ()) - {*known, *_FIXED}):
        raise UnsupportedModelError(f"its {section} has unknown keys ({', '.join(unknown)})")


def layer_config(settings: Config) -> Qwen3Config:
    """The layers' sizes and RoPE, whichever family and release of transformers wrote them."""
    if missing := [name for name in _SIZES if not isinstance(settings.get(name), int)]:
        raise UnsupportedModelError(f"its config has no {', '.join(missing)}")
    refuse_other_values(settings, _FIXED)
    rope = dict(settings.get("rope_parameters") or settings.get("rope_scaling") or {})
    rope = dict(rope.get("sliding_attention", rope))
    kind = rope.pop("type", "default")
    kind = rope.get("rope_type", kind)
    if kind not in ("default", "mrope", "linear", "llama3", "yarn"):
        raise UnsupportedModelError(f"its RoPE, {kind!r}, is not implemented for a head")
    # On text, multimodal RoPE is the plain kind.
    rope = {name: value for name, value in rope.items() if not name.startswith("mrope")}
    rope["rope_type"] = "default" if kind == "mrope" else kind
    rope.setdefault("rope_theta", settings.get("rope_theta", 10000.0))
    rotated = rope.pop("partial_rotary_factor", settings.get("partial_rotary_factor")) or 1.0
    head_dim = settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]
    rotary_dim = rope.pop("rope_dim", None) or int(head_dim * rotated)
    return Qwen3Config(
        **{name: settings[name] for name in (*_SIZES, *_OPTIONAL) if name in settings},
        num_key_value_heads=settings.get("num_key_value_heads") or settings["num_attention_heads"],
        head_dim=head_dim,
        rope_parameters=rope,
        rotary_dim=rotary_dim,
    )


def sliding_layers(settings: Config) -> list[bool]:
    """Whether each layer slides, by `layer_types` or else by Qwen's `max_window_layers`."""
    depth = settings["num_hidden_layers"]
    if not (kinds := settings.get("layer_types")):
        slides = bool(settings.get("use_sliding_window") and settings.get("sliding_window"))
        return [slides and i >= settings.get("max_window_layers", depth) for i in range(depth)]
    if unknown := sorted(set(kinds) - {"full_attention", "sliding_attention"}):
        raise UnsupportedModelError(f"its {unknown[0]} layers are not implemented for a head")
    if len(kinds) < depth:
        raise UnsupportedModelError("its config has fewer layer_types than layers")
    return [kind == "sliding_attention" for kind in kinds[:depth]]
