"""Tiny random vision-language models, with the real processors of their families."""

import functools
import re
import string
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForImageTextToText, GenerationConfig, PreTrainedTokenizerFast

from tests.decoding.models import HYBRID_FAMILIES

_SPECIAL = ["<pad>", "<s>", "</s>", "<image>", "<open>", "<close>", "<break>", "<video>", "<global-img>"]
_SPECIAL += ["<fake_token_around_image>", "<end_of_utterance>"]
_SYMBOLS = [*_SPECIAL, *string.ascii_lowercase, *string.digits, *" .,:?!<>_-\nWABCDE"]
IMAGE, OPEN, CLOSE, VIDEO = 3, 4, 5, 7
_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}\n"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
_TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
_TEXT |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VIT |= {"image_size": 24, "patch_size": 4}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 1, 1]}}
_QWEN_VIT = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VIT |= {"patch_size": 4, "num_position_embeddings": 16}
_QWEN = {"video_token_id": VIDEO, "vision_start_token_id": OPEN, "vision_end_token_id": CLOSE}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN3_5 = HYBRID_FAMILIES["qwen3_5_text"] | _TEXT | {"num_hidden_layers": 3}
_QWEN3_5 |= {"rope_parameters": _MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}}
_DEEP = _QWEN_VIT | {"deepstack_visual_indexes": [0, 1]}
_IDEFICS = {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _VIT, "pad_token_id": 0}

CONFIGS = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "llava": {"text_config": _TEXT, "vision_config": _VIT, "vision_feature_layer": -1},
    "qwen2_vl": _QWEN
    | {"text_config": _TEXT | _MROPE, "vision_config": _QWEN_VIT | {"embed_dim": 16, "hidden_size": 32}},
    "qwen2_5_vl": _QWEN
    | {
        "text_config": _TEXT | _MROPE,
        "vision_config": _QWEN_VIT | {"fullatt_block_indexes": [1], "window_size": 16},
    },
    "qwen3_vl": _QWEN | {"text_config": _TEXT | _MROPE, "vision_config": _DEEP},
    "qwen3_vl_moe": _QWEN | {"text_config": _TEXT | _MROPE | _EXPERTS, "vision_config": _DEEP},
    "qwen3_5": _QWEN | {"text_config": _QWEN3_5, "vision_config": _QWEN_VIT},
    "qwen3_5_moe": _QWEN
    | {
        "text_config": _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 16},
        "vision_config": _QWEN_VIT,
    },
    "gemma3": {
        "text_config": _TEXT
        | {
            "sliding_window": 6,
            "layer_types": ["sliding_attention", "full_attention"],
            "query_pre_attn_scalar": 8,
        },
        "vision_config": _VIT,
        "mm_tokens_per_image": 9,
    },
    "mistral3": {
        "text_config": _TEXT | {"sliding_window": None},
        "vision_config": _VIT | {"head_dim": 8, "image_size": 32},
        "vision_feature_layer": -1,
    },
}


def build(family, seed=0):
    """A new fp32 model whose answer depends on its images, and on where their parts lie."""
    config = AutoConfig.for_model(family, **_copied(CONFIGS[family]), tie_word_embeddings=False)
    config.image_token_id = IMAGE
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForImageTextToText.from_config(config).eval()
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(
                    std=0.3 if family == "gemma3" or not re.search("embed_tokens", name) else 1.0
                )
    model.generation_config = GenerationConfig(pad_token_id=0)
    return model


def _copied(settings):
    return {name: _copied(value) if isinstance(value, dict) else value for name, value in settings.items()}


target = functools.cache(build)


def tokenizer(**named):
    core = Tokenizer(BPE({symbol: i for i, symbol in enumerate(_SYMBOLS)}, []))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(_SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        padding_side="left",
        extra_special_tokens={"image_token": "<image>", **named},
    )


class Pixtral(transformers.ProcessorMixin):
    """Stands in for Mistral 3's processor, which needs torchvision. A break follows each row of patches."""

    def __init__(self, image_processor, tokenizer, chat_template):
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    def __call__(self, text, images=None, padding=False, **_):
        flat = [image for own in images or () for image in own]
        pixels = self.image_processor(flat, patch_size=8, return_tensors="pt") if flat else {}
        sizes = iter(pixels.get("image_sizes", ()))

        def patches(_):
            height, width = (int(side) // 8 for side in next(sizes))
            return "<break>".join(["<image>" * width] * height) + "<close>"

        texts = [re.sub("<image>", patches, each) for each in ([text] if isinstance(text, str) else text)]
        return transformers.BatchFeature({**self.tokenizer(texts, padding=padding), **pixels}, "pt")


@functools.cache
def processor(family):
    def template(image):
        return {"chat_template": _TEMPLATE.replace("IMAGE", image)}

    if family in ("idefics3", "smolvlm"):
        pixels = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 48}, max_image_size={"longest_edge": 24}
        )
        return transformers.Idefics3Processor(pixels, tokenizer(), 9, **template("<image>"))
    if family == "llava":
        pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 24}, crop_size=24)
        sizes = {
            "patch_size": 4,
            "vision_feature_select_strategy": "default",
            "num_additional_image_tokens": 1,
        }
        return transformers.LlavaProcessor(pixels, tokenizer(), **sizes, **template("<image>"))
    if family == "gemma3":
        pixels = transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
        words = tokenizer(boi_token="<open>", eoi_token="<close>")
        return transformers.Gemma3Processor(pixels, words, image_seq_length=9, **template("<open>"))
    if family == "mistral3":
        pixels = transformers.PixtralImageProcessorPil(size={"longest_edge": 32}, patch_size=4)
        return Pixtral(pixels, tokenizer(), **template("<image>"))
    pixels = transformers.Qwen2VLImageProcessorPil(
        patch_size=4, size={"shortest_edge": 64, "longest_edge": 1200}
    )
    kind = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(family, "Qwen3VL") + "Processor"
    words = tokenizer(video_token="<video>", vision_start_token="<open>", vision_end_token="<close>")
    # Their processor for video needs torchvision.
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        return getattr(transformers, kind)(pixels, words, None, **template("<open><image><close>"))


def picture(seed, size=(40, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))


def chat(*content):
    """One message of texts and images."""
    parts = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in content
    ]
    return [{"role": "user", "content": parts}]


def inputs(family, chats):
    batch = {"processor_kwargs": {"padding": True}} if len(chats) > 1 else {}
    how = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor(family).apply_chat_template(chats, **how, **batch)


def oracle(family, chats, model=None, **settings):
    """The new tokens that stock `generate` gives each chat alone."""
    model, answers = model or target(family), []
    for given in (inputs(family, [one]) for one in chats):
        answers.append(model.generate(**given, **settings)[0, given["input_ids"].shape[1] :].tolist())
    return answers


FIRST, SECOND, TALL = picture(1), picture(2), picture(3, (16, 32))
CHATS = [
    chat(FIRST, "what is it?"),
    chat("only some words"),
    chat(SECOND, "what is it?"),
    chat("compare ", TALL, " and ", FIRST),
    chat(FIRST, "read it."),
]
