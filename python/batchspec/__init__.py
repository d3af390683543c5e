"""Batched speculative decoding whose output is the target model's own. Only these names are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchspec.decoder import Decoder
    from batchspec.drafters.protocol import Drafter
    from batchspec.engine.engine import Engine
    from batchspec.errors import UnsupportedModelError
    from batchspec.hf.dynamic_cache import realign_cache
    from batchspec.loading import load_draft
    from batchspec.messages import Request, Result, Score, Update
    from batchspec.stats import Stats

__all__ = [
    "Decoder",
    "Drafter",
    "Engine",
    "Request",
    "Result",
    "Score",
    "Stats",
    "UnsupportedModelError",
    "Update",
    "load_draft",
    "realign_cache",
]

# Loaded on first use, so that the command line starts without importing torch.
_HOMES = {
    "Decoder": "decoder",
    "Drafter": "drafters.protocol",
    "Engine": "engine.engine",
    "Request": "messages",
    "Result": "messages",
    "Score": "messages",
    "Stats": "stats",
    "UnsupportedModelError": "errors",
    "Update": "messages",
    "load_draft": "loading",
    "realign_cache": "hf.dynamic_cache",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'batchspec' has no attribute {name!r}")
    return getattr(importlib.import_module(f"batchspec.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
