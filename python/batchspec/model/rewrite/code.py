"""Tells whether a module's code is, to the letter, that of a class which transformers ships."""

from types import FunctionType

from torch import nn

_SHIPPED = ("transformers.", "kernels.")  # the packages of its methods and their decorators


def has_code_of(module: nn.Module, kind: type) -> bool:
    """Compares `forward` and any `_norm`, with their decorators. Nothing matches a class that was patched."""
    for name in ("forward", "_norm") if hasattr(kind, "_norm") else ("forward",):
        wanted, found = (_functions(getattr(owner, name, None)) for owner in (kind, type(module)))
        if not wanted or list(map(_letters, found)) != list(map(_letters, wanted)):
            return False
        # A wrapper has the same code whatever its closure holds.
        if wanted[-1].__closure__ or not all(map(_is_shipped, wanted)):
            return False
    return True


def _functions(function: object) -> list[FunctionType]:
    """The function, and then what it wraps."""
    if not isinstance(function, FunctionType):
        return []
    return [function, *_functions(getattr(function, "__wrapped__", None))]


def _letters(function: FunctionType) -> tuple[object, ...]:
    return function.__code__.co_code, function.__code__.co_names, function.__code__.co_consts


def _is_shipped(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith(_SHIPPED)
