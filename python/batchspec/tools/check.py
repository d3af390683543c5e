"""What a target and its draft get from a decoder, and the reason for each thing that they do not."""

from collections import Counter
from dataclasses import replace

from batchspec.assembly import Assembly
from batchspec.decoder import Decoder, assembly_of
from batchspec.drafters.model import ModelDraft
from batchspec.errors import UnsupportedModelError
from batchspec.model.vision import image_token
from batchspec.model.weights.formats import FORMATS
from batchspec.model.weights.packed import PackedTensor, packed_tensors
from batchspec.requests.images import sample
from batchspec.runtime.source import ModelSource, Prepared
from specdec_kernels.backends import select


def report(decoder: Decoder, draft: str | None) -> str:
    parts = assembly_of(decoder)
    lines = [
        *_describe(parts.target.prepare()),
        *_describe_images(parts.target.prepare(), parts),
        *_describe_weights(parts.target.prepare()),
        _line("exact", _why_not_exact(parts.target), "yes" if parts.options.exact else "yes, with --exact"),
    ]
    if isinstance(parts.draft, ModelDraft):
        lines += _describe(prepared := parts.draft.source.prepare())
        lines += _describe_images(prepared, parts)
        lines += _describe_weights(prepared)
    elif draft is not None:
        lines.append(f"draft: {draft}")
    return "\n".join(lines)


def _describe(prepared: Prepared) -> list[str]:
    module, options, facts = prepared.model.module, prepared.model.options, prepared.model.facts
    kernels = {"realign": options.backend} if facts.why_not_ragged else {"attention": options.compute_backend}
    kernels |= dict.fromkeys(["linear", *["state"] * bool(facts.states)], options.compute_backend)
    chosen = {
        family: select(name, family, facts.device).__name__.split(".")[1] for family, name in kernels.items()
    }
    why_not_shared = None if options.prefix_sharing else "it is turned off"
    if facts.states:
        why_not_shared = "its recurrent state cannot be taken from the middle of another row"
    shared = "only between equal prompts, because the layout is aligned" if facts.why_not_ragged else "yes"
    dtype = str(module.dtype).removeprefix("torch.")
    return [
        f"{options.name}: {type(module).__name__}, {dtype} on {facts.device}",
        _line("layout", facts.why_not_ragged, "ragged", "aligned"),
        _line("backend", None, ", ".join(f"{name} for {family}" for family, name in chosen.items())),
        _line("graphs", prepared.why_not_graphs),
        _line("prefix sharing", why_not_shared, shared),
    ]


def _describe_weights(prepared: Prepared) -> list[str]:
    """Lines for a model whose weights are packed, or of which a quantised copy was asked for."""
    module, format, lines = prepared.model.module, prepared.model.options.quantization, []
    if packed := packed_tensors(module):
        sizes, counts = [weight.nbytes for tensor in packed for weight in tensor.weights], Counter[str]()
        sizes += [weight.nbytes for weight in module.parameters() if not isinstance(weight, PackedTensor)]
        for weight in (weight for tensor in packed for weight in tensor.weights):
            counts[f"in {weight.format.bits} bits"] += weight.columns * weight.depth
        counts["as floats"] = (total := module.num_parameters()) - counts.total()
        shares = [f"{n / total:.0%} {form}" for form, n in counts.most_common() if n / total > 0.005]
        lines.append(_line("weights", None, f"packed, {sum(sizes) / 1e6:,.0f} MB: {', '.join(shares)}"))
    if format in FORMATS or (format and not packed):
        lines.append(_line("int8" if format == "auto" else str(format), prepared.why_not_quantized))
    why_not_native = prepared.native if isinstance(prepared.native, str) else None
    return [*lines, _line("native forward", why_not_native)] if lines else []


def _describe_images(prepared: Prepared, parts: Assembly) -> list[str]:
    """A line, if the target is a multimodal model."""
    if image_token(parts.target.module) is None:
        return []
    try:
        prepared.see(lambda: sample(parts.processor()))
    except ValueError as error:
        return [_line("images", str(error).rpartition("cannot be given images: ")[2])]
    return [_line("images", None)]


def _why_not_exact(target: ModelSource) -> str | None:
    if target.options.backend == "reference":
        return "it needs a native backend"
    try:
        ModelSource(target.source, replace(target.options, exact=True, compile=False, cuda_graphs=False))
    except UnsupportedModelError as error:
        return str(error).partition(": ")[2]
    return None


def _line(name: str, why_not: str | None, yes: str = "yes", no: str = "no") -> str:
    return f"  {name + ':':<16}" + (f"{no}, because {why_not}" if why_not else yes)
