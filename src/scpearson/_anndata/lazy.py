"""Changing obs and var, also where `anndata.experimental.read_lazy` opened them.

anndata empties a target before it writes, so writing lazy data over its source destroys it. It
refuses to write while obs or var is still lazy, and that refusal must outlive our results.
scanpy's clustering and plots need obs as a DataFrame. So obs is loaded, and var stays lazy.
"""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from anndata import AnnData


def _is_lazy(frame: Any) -> bool:
    return not isinstance(frame, pd.DataFrame)


def set_annotations(adata: AnnData, axis: str, changes: Mapping[str, Any]) -> None:
    """Set columns of "obs" or "var". None deletes one. A view first becomes a copy."""
    if adata.is_view:  # Setting a whole attribute makes it a copy, and spares its parent.
        adata.obs = adata.obs.copy()
    if _is_lazy(adata.obs) and _is_lazy(adata.var):
        adata.obs = adata.obs.to_memory()
    frame = getattr(adata, axis)
    columns = frame.ds if _is_lazy(frame) else frame
    for name, values in changes.items():
        if values is not None:
            frame[name] = values
        elif name in columns:
            del columns[name]
