"""The options of a decoder, checked."""

from dataclasses import dataclass

from batchspec.model.weights.formats import FORMATS
from batchspec.requests.settings import check_integer
from specdec_kernels.backends import FAMILIES


@dataclass(frozen=True)
class Options:
    schedule: str = "exspec"
    layout: str = "auto"
    batch_size: int = 8
    window: int | None = None
    num_draft_tokens: int | str = "auto"
    backend: str = "auto"
    exact: bool = False
    compile: bool = False
    sort_by_length: bool = False
    kv_budget: int | None = None
    cuda_graphs: bool | str = "auto"
    prefix_sharing: bool = True
    draft_quantization: str | None = "auto"

    def __post_init__(self) -> None:
        choices = {
            "schedule": ("exspec", "eqspec"),
            "layout": ("auto", "aligned", "ragged"),
            "backend": ("auto", *FAMILIES),
            **dict.fromkeys(("exact", "compile", "sort_by_length", "prefix_sharing"), (False, True)),
            "cuda_graphs": ("auto", False, True),
            "draft_quantization": ("auto", *FORMATS, None),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}")
        check_integer("batch_size", self.batch_size, 1)
        if self.num_draft_tokens != "auto":
            check_integer('num_draft_tokens, unless it is "auto",', self.num_draft_tokens, 0)
        if self.kv_budget is not None:
            check_integer("kv_budget", self.kv_budget, 1)
        if self.window is not None:
            check_integer("window", self.window, self.batch_size)
            if self.schedule == "eqspec" and self.window != self.batch_size:
                raise ValueError('window belongs to schedule="exspec"')
        if self.layout == "aligned" and (self.exact or self.compile):
            raise ValueError("exact=True and compile=True need the ragged layout")
        if self.draft_quantization not in ("auto", None) and self.cuda_graphs is True:
            asked = f'draft_quantization="{self.draft_quantization}"'
            raise ValueError(f"{asked} needs a CPU, and cuda_graphs=True a GPU")
        if self.exact and self.backend == "reference":
            raise ValueError("exact=True needs a native backend")
