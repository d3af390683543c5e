"""What a target and its draft get from a decoder, and the reason for each thing that they do not."""

from dataclasses import replace

from batchspec.decoder import Decoder
from batchspec.errors import UnsupportedModelError
from batchspec.model.quantized import QuantizedModel
from batchspec.model.source import Model
from specdec_kernels.backends import select


def report(decoder: Decoder, draft: str | None) -> str:
    parts = decoder._parts
    lines = [
        *_describe(parts.target),
        _line("exact", _why_not_exact(parts.target), "yes" if parts.target.exact else "yes, with --exact"),
    ]
    if parts.draft is not None:
        lines += _describe(parts.draft)
        if isinstance(parts.draft, QuantizedModel):
            lines += _describe_int8(parts.draft)
    elif draft is not None:
        lines.append(f"draft: {draft}")
    return "\n".join(lines)


def _describe(model: Model) -> list[str]:
    facts = model.facts()
    why_not_ragged = model.why_not_ragged(facts)
    kernels = {"realign": model.backend} if why_not_ragged else {"attention": model.compute_backend}
    kernels |= dict.fromkeys(["linear", *["state"] * bool(facts.states)], model.compute_backend)
    chosen = {
        family: select(name, family, facts.device).__name__.split(".")[1] for family, name in kernels.items()
    }
    why_not_shared = None if model.prefix_sharing else "it is turned off"
    if facts.states:
        why_not_shared = "its recurrent state cannot be taken from the middle of another row"
    shared = "only between equal prompts, because the layout is aligned" if why_not_ragged else "yes"
    dtype = str(model.module.dtype).removeprefix("torch.")
    return [
        f"{model.name}: {type(model.module).__name__}, {dtype} on {facts.device}",
        _line("layout", why_not_ragged, "ragged", "aligned"),
        _line("backend", None, ", ".join(f"{name} for {family}" for family, name in chosen.items())),
        _line("graphs", model.why_not_graphs(facts)),
        _line("prefix sharing", why_not_shared, shared),
    ]


def _describe_int8(model: QuantizedModel) -> list[str]:
    why_not = model.why_not_int8()
    return [_line("int8", why_not), _line("native forward", why_not or model.why_not_stacked)]


def _why_not_exact(model: Model) -> str | None:
    if model.backend == "reference":
        return "it needs a native backend"
    try:
        replace(model, exact=True, compile=False, cuda_graphs=False)
    except UnsupportedModelError as error:
        return str(error).partition(": ")[2]
    return None


def _line(name: str, why_not: str | None, yes: str = "yes", no: str = "no") -> str:
    return f"  {name + ':':<16}" + (f"{no}, because {why_not}" if why_not else yes)
