"""Keeping safe the files that a backed or lazily opened AnnData still reads from.

anndata empties a target before it writes, so writing lazy data over its source destroys it. It
refuses to write while obs or var is still lazy, and that refusal must outlive our results.
scanpy's clustering and plots need obs as a DataFrame. So obs is loaded, and var stays lazy.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.experimental.backed import Dataset2D
from scipy import sparse

from .._blocks.stamps import visit


def is_dask(value: Any) -> bool:
    return hasattr(value, "__dask_graph__")


def _is_lazy(frame: Any) -> bool:
    return not isinstance(frame, pd.DataFrame)


def set_annotations(adata: AnnData, axis: str, changes: Mapping[str, Any]) -> None:
    """Set columns of "obs" or "var". None deletes one. A view first becomes a copy."""
    if adata.is_view:  # Setting a whole attribute makes it a copy, and spares its parent.
        adata.obs = adata.obs.copy()
    if _is_lazy(adata.obs) and _is_lazy(adata.var):
        adata.obs = adata.obs.to_memory()
        numbers, names = adata.var.index_dim, adata.var.true_index_dim
        if numbers != names:  # Under `load_annotation_index=False`, the genes need names too.
            adata.var = adata.var.ds.compute().swap_dims({numbers: names}).drop_vars(numbers)
    frame = getattr(adata, axis)
    columns = frame.ds if _is_lazy(frame) else frame
    for name, values in changes.items():
        if values is not None:
            frame[name] = values
        elif name in columns:
            del columns[name]


def _lazy_elements(value: Any) -> list[Any]:
    if is_dask(value) or isinstance(value, Dataset2D):
        return [value]
    if isinstance(value, Mapping):
        return [element for each in value.values() for element in _lazy_elements(each)]
    return []


def _sources_of(elements: list[Any]) -> set[Path]:
    """Every path that they might read, also through an open handle."""
    paths = set()

    def skips(value: Any) -> bool:
        if isinstance(value, h5py.HLObject):
            paths.add(Path(value.file.filename))
        elif isinstance(value, Path) or (isinstance(value, str) and os.path.isabs(value)):
            paths.add(Path(value))
        else:
            return isinstance(value, np.ndarray | pd.Index) or sparse.issparse(value)
        return True

    visit(elements, skips)
    return paths


def reads_from(adata: AnnData, target: Path) -> bool:
    """Whether any part of `adata` is still in the existing file or folder `target`."""
    names = "obs", "var", "layers", "obsm", "varm", "obsp", "varp", "uns"
    parts = {name: getattr(adata, name) for name in names}
    if not adata.isbacked:
        parts["X"] = adata.X
        if adata.raw is not None:
            parts["raw"] = {"X": adata.raw.X, "var": adata.raw.var, "varm": adata.raw.varm}
    elements = _lazy_elements(parts)
    paths = _sources_of(elements) if elements else set()
    if adata.isbacked:
        paths.add(Path(adata.filename))
    return any(
        os.path.exists(each) and each.samefile(target)
        for path in map(Path.resolve, paths)
        for each in (path, *path.parents)
    )
