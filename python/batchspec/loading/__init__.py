"""Loading models and tokenizers by name."""

from batchspec.loading.models import is_name, load_draft, load_model, load_pair
from batchspec.loading.source import KEYWORDS, take_keywords
from batchspec.loading.tokenizers import (
    Preprocessors,
    load_draft_tokenizer,
    load_processor,
    load_tokenizer,
    local_tokenizer,
    preprocessors,
    text_tokenizer,
)

__all__ = [
    "KEYWORDS",
    "Preprocessors",
    "is_name",
    "load_draft",
    "load_draft_tokenizer",
    "load_model",
    "load_pair",
    "load_processor",
    "load_tokenizer",
    "local_tokenizer",
    "preprocessors",
    "take_keywords",
    "text_tokenizer",
]
