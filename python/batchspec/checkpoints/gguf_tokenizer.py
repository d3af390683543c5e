"""A tokenizer from a GGUF file's metadata, for the vocabularies of the architectures that stay packed.

What transformers builds depends on its release: it may split text otherwise than the model's own tokenizer,
or swap the first and last token of a text. The kinds of split have llama.cpp's names.
"""

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from batchspec.checkpoints.gguf_config import Metadata

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = [_SUFFIX, _LEAD + r"\p{L}+"]
_CASED_WORDS = [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"]
_MARKS, _SPACES = r" ?[^\s\p{L}\p{N}]+", [r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3")
_QWEN2 = ("qwen2", "deepseek-r1-qwen")
# The alternatives of each kind's regular expression.
_PATTERNS = {
    **dict.fromkeys((*_LLAMA3, "dbrx", "smaug-bpe"), (*_WORDS, r"\p{N}{1,3}", _MARKS + r"[\r\n]*", *_SPACES)),
    **dict.fromkeys(_QWEN2, (*_WORDS, r"\p{N}", _MARKS + r"[\r\n]*", *_SPACES)),
    "tekken": (*_CASED_WORDS, r"\p{N}", _MARKS + r"[\r\n/]*", *_SPACES),
    "gpt-4o": (
        *(f"{word}{_SUFFIX}?" for word in _CASED_WORDS),
        r"\p{N}{1,3}",
        _MARKS + r"[\r\n/]*",
        *_SPACES,
    ),
}
_SINGLE_DIGITS = ("smollm", "starcoder", "refact")  # and otherwise as GPT-2
_ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)


def tokenizer_of(metadata: Metadata) -> PreTrainedTokenizerFast | None:
    """None for a kind of vocabulary that is left to transformers."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens, split, is_phi = own["tokens"], own.get("pre", "gpt-2"), own["general.architecture"] == "phi3"
    types = list(own.get("token_type") or [TokenType.NORMAL] * len(tokens))
    while types and types[-1] == TokenType.UNUSED:  # which pads the vocabulary to the model's size
        types.pop()
    vocabulary = {token: index for index, token in enumerate(tokens[: len(types)])}
    names = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    ids = {ours: own.get(f"{name}_token_id", len(tokens)) for ours, name in names.items()}
    named = {f"{name}_token": tokens[index] if index < len(types) else None for name, index in ids.items()}
    if is_sentencepiece := own.get("model") == "llama":
        core = _sentencepiece(own, vocabulary, named["unk_token"], is_phi)
    elif own.get("model") == "gpt2" and split in (*_PATTERNS, *_SINGLE_DIGITS, "gpt-2"):
        core = _byte_level(own, vocabulary, split)
    else:
        return None
    for token, kind in zip(tokens, types, strict=False):
        if kind in _ADDED:
            strips = is_phi and is_sentencepiece and token not in ("<unk>", "<s>", "<|endoftext|>")
            is_special = kind != TokenType.USER_DEFINED
            core.add_tokens([AddedToken(token, rstrip=strips, normalized=False, special=is_special)])
    adds_bos = own.get("add_bos_token", is_sentencepiece or split in (*_LLAMA3, "tekken"))
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        **named,
        add_bos_token=bool(adds_bos and named["bos_token"]),
        add_eos_token=bool(own.get("add_eos_token") and named["eos_token"]),
        chat_template=_templates(metadata),
    )


def _sentencepiece(own: Metadata, vocabulary: dict[str, int], unknown: str | None, is_phi: bool) -> Tokenizer:
    merges = generate_merges(vocabulary, dict(zip(vocabulary, own["scores"], strict=False)))
    core = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefixes = own.get("add_space_prefix", True)
    if is_phi and prefixes:  # it has the space after each added token too
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace("▁", "first" if prefixes else "never", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefixes)
    return core


def _byte_level(own: Metadata, vocabulary: dict[str, int], split: str) -> Tokenizer:
    merges = [tuple(merge.split(" ")) for merge in own.get("merges", ())]
    core = Tokenizer(BPE(vocabulary, merges, ignore_merges=split in (*_LLAMA3, "tekken")))
    steps: list[pre_tokenizers.PreTokenizer] = []
    if split in _PATTERNS:
        steps.append(pre_tokenizers.Split(Regex("|".join(_PATTERNS[split])), "isolated"))
    elif split in _SINGLE_DIGITS:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split not in _PATTERNS))
    if split in _QWEN2:
        core.normalizer = normalizers.NFC()
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return core


def _templates(metadata: Metadata) -> str | dict[str, str] | None:
    default: str | None = metadata.get("tokenizer.chat_template")
    names = metadata.get("tokenizer.chat_templates", ())
    others = {name: metadata[f"tokenizer.chat_template.{name}"] for name in names}
    return {"default": default, **others} if default and others else default
