"""Small trained tokenizers of the kinds that models have, and random text for them."""

import functools
import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tests.decoding.models import BOS, target
from tests.decoding.support import make

KINDS = ("byte-level", "metaspace", "byte-fallback")
WORDS = ["red", "green", "blue", "END", "the", "don't", ",", ".", "\n", "é", "日本", "語です", "🙂", " "]
TEMPLATE = (
    "<s>{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content + '' }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking is false %} END{% endif %}{% endif %}"
)
_SPECIAL = ["<pad>", "<s>", "</s>"]
_CORPUS = [" ".join(WORDS), " ".join(WORDS[::-1]), "".join(WORDS[:9]), '{"name": "red", "age": 1}', "🙂" * 3]


@functools.cache
def tokenizer(kind):
    core = Tokenizer(models.BPE())
    if kind == "byte-level":  # some merges end inside a character
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        options = {"vocab_size": 320, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        core.decoder = decoders.Metaspace(prepend_scheme="first")
        options = {"vocab_size": 170, "initial_alphabet": list(map(chr, range(33, 127)))}
        options["max_token_length"] = 7
    corpus = [text.encode("ascii", "ignore").decode() if "fallback" in kind else text for text in _CORPUS]
    trainer = trainers.BpeTrainer(special_tokens=_SPECIAL, show_progress=False, **options)
    core.train_from_iterator([*corpus, *["▁blue", "▁red", "▁green"] * 3 * (kind != "byte-level")], trainer)
    if kind == "byte-fallback":  # as Llama 2, Mistral and Gemma
        state = json.loads(core.to_str())
        vocab = state["model"]["vocab"]
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
        state["model"]["byte_fallback"] = True
        core = Tokenizer.from_str(json.dumps(state))
        core.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        )
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    names = dict(zip(("pad_token", "bos_token", "eos_token"), _SPECIAL, strict=True))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, padding_side="left", chat_template=TEMPLATE, **names
    )


@functools.cache
def plain_decoder(kind):
    """Without a draft, for a tiny model that has this kind of tokenizer."""
    return make(target(vocab_size=len(tokenizer(kind))), None, tokenizer(kind))


def sentence(random, size):
    return "".join(random.choice(WORDS) + random.choice(["", " "]) for _ in range(size))
