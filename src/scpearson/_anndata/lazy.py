"""Keeping safe the files that a backed or lazily opened AnnData still reads from.

anndata empties a target before it writes, so writing lazy data over its source destroys it. It
refuses to write while obs or var is still lazy, and that refusal must outlive our results.
scanpy's clustering and plots need obs as a DataFrame. So obs is loaded, and var stays lazy.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anndata import AnnData
from anndata.experimental.backed import Dataset2D

from .._blocks.files import paths_in


def is_dask(value: Any) -> bool:
    return hasattr(value, "__dask_graph__")


def _lazy_elements(value: Any) -> list[Any]:
    if is_dask(value) or isinstance(value, Dataset2D):
        return [value]
    if isinstance(value, Mapping):
        return [element for each in value.values() for element in _lazy_elements(each)]
    return []


def reads_from(adata: AnnData, target: Path) -> bool:
    """Whether any part of `adata` is still in the existing file or folder `target`."""
    names = "obs", "var", "layers", "obsm", "varm", "obsp", "varp", "uns"
    parts = {name: getattr(adata, name) for name in names}
    if not adata.isbacked:
        parts["X"] = adata.X
        if adata.raw is not None:
            parts["raw"] = {"X": adata.raw.X, "var": adata.raw.var, "varm": adata.raw.varm}
    elements = _lazy_elements(parts)
    paths = paths_in(elements) if elements else set()
    if adata.isbacked:
        paths.add(Path(adata.filename))
    return any(
        os.path.exists(each) and each.samefile(target)
        for path in map(Path.resolve, paths)
        for each in (path, *path.parents)
    )
