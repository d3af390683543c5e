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

# By its module, since transformers 5.17 hides the top-level name without torchvision, which it does not use.
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.decoding.models import HYBRID_FAMILIES

SPECIAL = ["<pad>", "<s>", "</s>", "<image>", "<open>", "<close>", "<break>", "<video>", "<global-img>"]
SPECIAL += ["<fake_token_around_image>", "<end_of_utterance>"]
_SYMBOLS = [*SPECIAL, *string.ascii_lowercase, *string.digits, *" .,:?!<>_-\nABCDEF"]
IMAGE, OPEN, CLOSE, VIDEO = 3, 4, 5, 7
OUTSIDE = 64  # the placeholder of "gemma3_outside", which lies past its vocabulary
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

_GRIDS = [[24, 48], [48, 24]]
_PER_LAYER = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8, "global_head_dim": 8}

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
    "llava_next": {"text_config": _TEXT, "vision_config": _VIT, "image_grid_pinpoints": _GRIDS}
    | {"vision_feature_layer": -1},
    "paligemma": {"text_config": _TEXT, "vision_config": _VIT, "projection_dim": 32, "hidden_size": 32},
    "gemma4": {
        "text_config": _TEXT | _PER_LAYER | {"layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": _VIT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64},
    },
    "glm4v": {
        "text_config": _TEXT | _MROPE,
        "vision_config": _QWEN_VIT | {"image_size": 24},
        "video_token_id": VIDEO,
    },
    "internvl": {"text_config": _TEXT, "vision_config": _VIT, "image_seq_length": 9},
    "mllama": {
        "text_config": _TEXT | {"cross_attention_layers": [1]},
        "vision_config": _VIT
        | {"attention_heads": 2, "num_global_layers": 1}
        | {"intermediate_layers_indices": [0], "vision_output_dim": 32},
    },
    "mistral3": {
        "text_config": _TEXT | {"sliding_window": None},
        "vision_config": _VIT | {"head_dim": 8, "image_size": 32},
        "vision_feature_layer": -1,
    },
}


def build(family, seed=0):
    """A new fp32 model whose answer depends on its images, and on where their parts lie."""
    placeholder, family = OUTSIDE if family == "gemma3_outside" else IMAGE, family.removesuffix("_outside")
    config = AutoConfig.for_model(family, **_copied(CONFIGS[family]), tie_word_embeddings=False)
    config.image_token_id = placeholder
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


def tokenizer(core=None, **named):
    if core is None:
        core = Tokenizer(BPE({symbol: i for i, symbol in enumerate(_SYMBOLS)}, []))
        core.decoder = decoders.Fuse()
    core.add_special_tokens([*SPECIAL, "<soft>"])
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
def processor(family, tokenizer=tokenizer, text=_TEMPLATE):
    def template(image="<image>"):
        return {"chat_template": text.replace("IMAGE", image)}

    def without_video(name, *parts, **keywords):
        """A processor for video needs torchvision."""
        with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
            return getattr(transformers, f"{name}Processor")(*parts, None, **keywords)

    square, clip = {"size": {"height": 24, "width": 24}}, {"size": {"shortest_edge": 24}, "crop_size": 24}
    patches = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    grid = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1200}}
    match family:
        case "idefics3" | "smolvlm":
            sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
            pixels = Idefics3ImageProcessorPil(**sizes)
            return transformers.Idefics3Processor(pixels, tokenizer(), 9, **template())
        case "llava":
            pixels = transformers.CLIPImageProcessorPil(**clip)
            return transformers.LlavaProcessor(pixels, tokenizer(), **patches, **template())
        case "llava_next":
            pixels = transformers.LlavaNextImageProcessorPil(**clip, image_grid_pinpoints=_GRIDS)
            return transformers.LlavaNextProcessor(pixels, tokenizer(), **patches, **template())
        case "gemma3" | "gemma3_outside":
            pixels = transformers.Gemma3ImageProcessorPil(**square)
            placeholder = "<image>" if family == "gemma3" else "<soft>"
            words = tokenizer(image_token=placeholder, boi_token="<open>", eoi_token="<close>")
            return transformers.Gemma3Processor(pixels, words, image_seq_length=9, **template("<open>"))
        case "gemma4":
            pixels = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
            sound = dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<break>")
            words = tokenizer(boi_token="<open>", eoi_token="<close>", **sound)
            return without_video("Gemma4", None, pixels, words, **template())
        case "paligemma":
            pixels = transformers.SiglipImageProcessorPil(**square)
            pixels.image_seq_length = 36
            return transformers.PaliGemmaProcessor(pixels, tokenizer(), **template())
        case "mllama":
            pixels = transformers.MllamaImageProcessorPil(**square)
            return transformers.MllamaProcessor(pixels, tokenizer(), **template())
        case "mistral3":
            pixels = transformers.PixtralImageProcessorPil(size={"longest_edge": 32}, patch_size=4)
            return Pixtral(pixels, tokenizer(), **template())
        case "internvl":
            names = {"start_image_token": "<open>", "end_image_token": "<close>", "video_token": "<video>"}
            pixels = transformers.GotOcr2ImageProcessorPil(**square, max_patches=2)
            words = tokenizer(context_image_token="<image>", **names)
            return without_video("InternVL", pixels, words, image_seq_length=9, **template())
    kind = {"glm4v": "Glm4v", "qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(family, "Qwen3VL")
    pixels = getattr(transformers, f"{'Glm4v' if family == 'glm4v' else 'Qwen2VL'}ImageProcessorPil")(**grid)
    words = tokenizer(video_token="<video>", vision_start_token="<open>", vision_end_token="<close>")
    return without_video(kind, pixels, words, **template("<open><image><close>"))


def save(family, folder):
    """A folder that loads by name."""
    target(family).save_pretrained(folder)
    processor(family).save_pretrained(folder)
    return str(folder)


def picture(seed, size=(40, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))


def chat(*content):
    """One message of texts and images."""
    parts = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in content
    ]
    return [{"role": "user", "content": parts}]


def inputs(family, chats, **processing):
    how = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    processing |= {"padding": True} if len(chats) > 1 else {}
    return processor(family).apply_chat_template(chats, **how, processor_kwargs=processing)


def oracle(family, chats, processing=None, **settings):
    """The new tokens that stock `generate` gives each chat alone."""
    batches = (inputs(family, [one], **processing or {}) for one in chats)
    return [target(family).generate(**x, **settings)[0, x["input_ids"].shape[1] :].tolist() for x in batches]


def continued(given, tokens):
    """One prompt's inputs, with more tokens of text."""
    added = torch.tensor([tokens], dtype=torch.int64)
    ends = {"input_ids": added, "attention_mask": torch.ones_like(added)}
    ends |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), torch.zeros_like(added))
    return {name: torch.cat([x, ends[name]], 1) if name in ends else x for name, x in given.items()}


@torch.no_grad()
def stock_logprobs(family, one, continuation=()):
    """Of each token of a chat and a continuation, by one plain forward. The first and images' have None."""
    given = continued(inputs(family, [one]), continuation)
    ids, logprobs = given["input_ids"][0].tolist(), target(family)(**given).logits[0].log_softmax(-1)
    image = target(family).config.image_token_id
    return [None, *(None if id_ == image else logprobs[i, id_].item() for i, id_ in enumerate(ids[1:]))]


FIRST, SECOND, TALL = picture(1), picture(2), picture(3, (16, 32))
CHATS = [
    chat(FIRST, "what is it?"),
    chat("only some words"),
    chat(SECOND, "what is it?"),
    chat("compare ", TALL, " and ", FIRST),
    chat(FIRST, "read it."),
]
