"""Finds out whether our forwards reproduce a model on a prompt with an image."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from batchspec.cache.memory import Memory
from batchspec.cache.meter import Meter
from batchspec.cache.row import Run
from batchspec.errors import UnsupportedModelError
from batchspec.model.forward.media import media_of
from batchspec.model.forward.module import RESIDUALS
from batchspec.model.forward.protocol import Forward
from batchspec.model.model import Model
from batchspec.model.probe.batch import Sample
from batchspec.model.probe.refusal import check_logits, refusing
from batchspec.model.rewrite.intercept import intercepted
from batchspec.model.vision import (
    Encoding,
    Images,
    ModelInputs,
    Vision,
    generate_positions,
    image_embeddings,
    image_token,
    on_device,
)
from batchspec.stats import Stats

_KNOWN = ("inputs_embeds", "attention_mask", "position_ids", "cache_position", *RESIDUALS)


def probe_images(model: Model, forward: Forward, sample: Callable[[], ModelInputs]) -> Vision:
    """How the model takes images. Raises `UnsupportedModelError` with the reason, if we cannot give it them.

    The sample's first row that has an image goes through the model's own forward, and then through ours.
    """
    module = model.module
    if image_token(module) is None:
        raise UnsupportedModelError("it has no token that stands for an image")
    inputs = on_device(sample(), module)
    with refusing():
        is_image = inputs["input_ids"] == image_token(module)
        live = inputs.setdefault("attention_mask", torch.ones_like(is_image, dtype=torch.int64)).bool()
        if inputs.get("position_ids") is None:
            inputs["position_ids"] = generate_positions(module, inputs)
        expected, keywords, arithmetic = _own_forward(model, inputs)
        if keywords.get("inputs_embeds") is None or not is_image.any():
            raise UnsupportedModelError("it does not give its text model an image as embeddings")
        if unknown := sorted(
            name for name, value in keywords.items() if _is_data(value) and name not in _KNOWN
        ):
            raise UnsupportedModelError(f"its text model also takes {', '.join(unknown)}")

        row = int(is_image.any(1).int().argmax())
        tokens, places = inputs["input_ids"][row, live[row]].tolist(), live[row].nonzero()[:, 0]
        runs = Vision(module, False, 0).runs(tokens, lambda *_: -2)
        bidirectional = _is_bidirectional(keywords.get("attention_mask"), row, places, runs)
        weights = sum(weight.numel() for weight in module.get_decoder().parameters())
        backend = None if model.rewrite().keeps_ops else model.options.compute_backend
        vision = Vision(module, bidirectional, arithmetic / int(is_image.sum()) / weights, backend)
        encoding = Encoding(vision, None, held=image_embeddings(keywords, is_image))
        media = Images.of(
            encoding, vision.runs(tokens, lambda *_: -2), inputs["position_ids"][..., row, places]
        )
        found = _our_logits(model, forward, tokens, media)
        tolerance = 0.15 * bool(model.layers)
        check_logits("with an image", found, expected[row, -len(found) :], model.facts, module, tolerance)
    return vision


def _own_forward(model: Model, inputs: ModelInputs) -> tuple[Tensor, dict[str, Any], int]:
    """The last logits, the keywords that the text model got, and the multiplications that came before it."""
    seen, counter = dict[str, Any](), _Products()

    def watch(call: Callable[..., object], **keywords: object) -> object:
        seen.update(keywords, arithmetic=counter.count)
        return call(**keywords)

    with counter:
        logits = model.facts.logits(intercepted(model.module, watch), **inputs, logits_to_keep=3)
    return logits, seen, seen.pop("arithmetic", 0)


class _Products(TorchFunctionMode):
    """Counts the multiplications of linear layers."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.nn.functional.linear:
            self.count += args[0].numel() * result.shape[-1]
        return result


def _is_data(value: object) -> bool:
    parts = (
        value.values()
        if isinstance(value, Mapping)
        else value
        if isinstance(value, list | tuple)
        else [value]
    )
    return any(isinstance(part, Tensor) for part in parts)


def _is_bidirectional(mask: object, row: int, places: Tensor, runs: list[Run]) -> bool:
    """Whether the text model's masks let a run see its later tokens. Any other look ahead is refused."""
    within = torch.zeros(len(places), len(places), dtype=torch.bool, device=places.device)
    for run in runs:
        within[run.places.start : run.places.stop, run.places.start : run.places.stop] = True
    found = set()
    for each in mask.values() if isinstance(mask, Mapping) else [mask]:
        ahead = torch.zeros_like(within)
        if isinstance(each, Tensor) and each.dim() == 4:
            own = each[min(row, len(each) - 1), 0].to(places.device)[places][:, places]
            ahead = (own if own.dtype == torch.bool else own == 0).triu(1)
        found.add(bool(ahead.any()))
        if len(found) > 1 or (ahead.any() and not torch.equal(ahead, within.triu(1))):
            raise UnsupportedModelError(
                "its tokens see later ones otherwise than within one image, in every layer"
            )
    return found == {True}


def _our_logits(model: Model, forward: Forward, tokens: list[int], media: Images) -> Tensor:
    """Those of up to three last tokens, of which the later ones come as a draft."""
    device, drafted = model.facts.device, max(0, min(2, len(tokens) - 1 - media.runs[-1].places.stop))
    row = Sample(tokens[: len(tokens) - drafted], len(tokens) + 1, num_prompt_tokens=len(tokens), media=media)
    cache, draft = (
        model.cache(Memory(), Meter(device, Stats())),
        torch.tensor(tokens[len(row.tokens) :]).long(),
    )
    cache.reserve([row])
    while True:
        chunk = cache.prefill([row], {}) if cache.is_behind([row]) else None
        batch = chunk or cache.decode([row], [range(drafted)])
        inputs = batch.unpack(torch.from_numpy(batch.plan).to(device), draft.to(device))
        logits = forward(with_media(inputs, forward) if (with_media := media_of(batch)) else inputs).logits
        if not chunk:
            return logits
