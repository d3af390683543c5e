"""What a target and its draft get from a decoder, and the reason for each thing that they do not."""

from dataclasses import replace

from batchspec.assembly import Assembly
from batchspec.decoder import Decoder, assembly_of
from batchspec.drafters.model import ModelDraft
from batchspec.errors import UnsupportedModelError
from batchspec.model.vision import image_token
from batchspec.requests.images import sample
from batchspec.runtime.source import ModelSource, Prepared
from specdec_kernels.backends import select


def report(decoder: Decoder, draft: str | None) -> str:
    parts = assembly_of(decoder)
    lines = [
        *_describe(parts.target.prepare()),
        *_describe_images(parts.target.prepare(), parts),
        _line("exact", _why_not_exact(parts.target), "yes" if parts.options.exact else "yes, with --exact"),
    ]
    if isinstance(parts.draft, ModelDraft):
        lines += _describe(prepared := parts.draft.source.prepare())
        lines += _describe_images(prepared, parts)
        if prepared.model.options.quantization:
            why_not_native = prepared.native if isinstance(prepared.native, str) else None
            format = "int4" if prepared.model.options.quantization == "int4" else "int8"
            lines += [_line(format, prepared.why_not_quantized), _line("native forward", why_not_native)]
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
