"""Pearson residuals, residual variance, gene selection and PCA for AnnData."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._settings import settings
from ._version import __version__

if TYPE_CHECKING:
    from . import datasets, get, io, pl, pp, tl

__all__ = ["__version__", "datasets", "get", "io", "pl", "pp", "settings", "tl"]


def __getattr__(name: str) -> Any:
    # Submodules load on first use, so that importing costs neither numba nor matplotlib.
    if name in __all__:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
