"""Models and groups of cells, named as the user knows them."""

import re
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.places import annotations
from .._kernels.compilation import Array
from .._models.model import Model

_METHODS = {
    "analytic": "Analytic model",
    "glm": "GLM",
    "sct_v1": "SCTransform v1",
    "sct_v2": "SCTransform v2",
    "supplied": "Supplied model",
    "pydeseq2": "PyDESeq2 model",
}


def without_container(source: Any) -> str:
    return re.sub(r"\bobs\.", "", str(source))


def describe_model(adata: AnnData, settings: dict[str, Any]) -> str:
    parts = [_METHODS.get(settings["method"], settings["method"])]
    if settings["design"] not in ("", "~ 1", "array"):
        parts[0] += f" {without_container(settings['design'])}"
    if settings["split_by"]:
        parts.append(f"split by {without_container(settings['split_by'])}")
    if settings["amplification"] != 1:
        parts.append(f"amplification {settings['amplification']:g}")
    if adata.n_obs < settings["n_obs"]:
        parts.append(f"fitted before subsetting ({settings['n_obs']:,} cells)")
    return ", ".join(parts)


def _design_variables(adata: AnnData, design: str) -> pd.DataFrame:
    """The obs columns that a design names, in its order. The formula is only searched as text."""
    obs, design = annotations(adata, "obs"), without_container(design)
    found = {
        name: re.search(rf"(?<![\w.]){re.escape(str(name))}(?![\w.(])", design) for name in obs
    }
    starts = {name: match.start() for name, match in found.items() if match}
    return obs[sorted(starts, key=starts.__getitem__)].reset_index(drop=True)


def _value_name(column: pd.Series, cell: int) -> str:
    """A level speaks for itself, but True or 2 does not."""
    value = column[cell]
    if isinstance(value, str) and not value.isdigit():
        return value
    return f"{column.name} = {f'{value:g}' if isinstance(value, float) else value}"


def _design_row_name(model: Model, cell: int) -> list[str]:
    if model.design is None:
        return []
    row, columns = model.design.matrix[[cell]], model.design.columns
    return [
        columns[at] if value == 1 else f"{columns[at]} = {value:g}"
        for at, value in zip(row.indices, row.data, strict=True)
        if columns[at] != "Intercept"
    ] or ["baseline"]


def name_groups(
    adata: AnnData, settings: dict[str, Any], model: Model, cells: Array
) -> tuple[Array, list[str]]:
    """A code for each of `cells`, and the codes' names.

    The groups are the model's strata. If it has none, they are its splits and factors.
    """
    variables = _design_variables(adata, settings["design"]).iloc[cells]
    strata = None if model.strata is None else model.strata.code[cells]
    if strata is None:
        variables = variables.select_dtypes(exclude="number")
    else:
        variables = variables.loc[
            :, [c.groupby(strata).nunique().max() == 1 for _, c in variables.items()]
        ]
    keys = [model.split[cells], *(pd.factorize(c, sort=True)[0] for _, c in variables.items())]
    # obs does not tell the strata apart if the design was an array, or its columns are gone.
    is_named = strata is None or len(np.unique(keys, axis=1).T) == len(np.unique(strata))
    if strata is not None and not is_named:
        keys = [strata]
    _, first, codes = np.unique(keys, axis=1, return_index=True, return_inverse=True)
    names = []
    for cell in cells[first]:
        split = [str(settings["splits"][model.split[cell]])] if len(settings["splits"]) else []
        levels = [_value_name(column, cell) for _, column in variables.items()]
        names.append(", ".join(split + (levels if is_named else _design_row_name(model, cell))))
    return codes.reshape(-1), names
