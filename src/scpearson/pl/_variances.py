"""Which residual variances to plot: only those of the stored model, with words for them."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analyses.residuals import pearson_residuals
from .._anndata.places import annotations, read_record, suggest
from .._anndata.reuse import load_fit
from .._anndata.schema import load_settings
from .._kernels.compilation import Array
from .._models.design import variance_of
from ._words import describe_model, without_container

_DEFAULT_KEYS = "hvg", "pearson_residuals"
_PER_DF = "Residual variance (Σr² / df)"


class Variances(NamedTuple):
    mean: Array
    variance: Array
    selected: Array  # a mask
    order: Array  # of all genes, the top one first
    title: str
    axis_label: str
    ranked_by: str = ""  # if not by the variance


def _remarks(record: dict[str, Any]) -> list[str]:
    remarks, clip = [], np.max(record.get("clip", np.inf))
    if np.isfinite(clip):
        remarks.append(f"residuals clipped at ±{clip:.0f}" if clip >= 10 else f"clip ±{clip:.2g}")
    if record.get("batch"):
        remarks.append(f"fitted within each {without_container(record['batch'])}")
    if record.get("regress_out"):
        remarks.append(f"{without_container(record['regress_out'])} regressed out")
    return remarks


def _title(model: str, source: str, record: dict[str, Any]) -> str:
    return f"{model}\n{', '.join([source, *_remarks(record)])}"


def _selection(var: pd.DataFrame, key: str, record: dict[str, Any], model: str) -> Variances | None:
    flag, prefix = ("highly_variable", "") if key == "hvg" else (key, f"{key}_")
    mean, variance = f"{prefix}means", f"{prefix}residual_variances"
    if not {flag, mean, variance} <= set(var):
        return None
    ranking = var.reindex(columns=[variance, f"{flag}_rank", f"{flag}_nbatches"])
    return Variances(
        var[mean].to_numpy(float),
        var[variance].to_numpy(float),
        var[flag].eq(True).to_numpy(bool, na_value=False),
        np.lexsort(ranking.to_numpy(float).T * [[-1], [1], [-1]]),
        _title(model, f"var[{variance!r}]", record),
        "Residual variance (of gene selection)",
        "deviance" if record.get("statistic") == "deviance" else "",
    )


def _unselected(mean: Array, variance: Array, title: str) -> Variances:
    order = np.argsort(-variance, kind="stable")
    return Variances(mean, variance, np.zeros(len(mean), bool), order, title, _PER_DF)


def _computed(adata: AnnData, use: Any) -> Array:
    fitted, variance = load_fit(adata, use, None, reuse_model=True), np.full(adata.n_vars, np.nan)
    genes = fitted.covered(np.arange(adata.n_vars), adata.var_names, strict=False)
    counts, model, _ = fitted.select(genes)
    rss = pearson_residuals(counts, model, None, lazy=False).rss
    variance[genes] = variance_of(rss, model.df_resid(counts)[0])
    return variance


def current_variances(adata: AnnData, key: str | None, use: Any) -> Variances:
    """The stored ones if they belong to the stored model, and otherwise new ones."""
    var, key = annotations(adata, "var"), "hvg" if key == "highly_variable" else key
    if "nb" not in adata.uns and key in (None, "hvg"):  # as after scanpy's own selection
        found = _selection(var, "hvg", read_record(adata, "hvg"), "No scpearson model is stored")
        if found is not None:
            return found
    settings = load_settings(adata)
    model, mean = describe_model(adata, settings), var["nb_total"].to_numpy() / settings["n_obs"]
    current: dict[str, Variances] = {}
    for name in dict.fromkeys([*_DEFAULT_KEYS, *adata.uns]):
        record, column = read_record(adata, name), f"{name}_variance"
        if record.get("fit_id") != settings["fit_id"]:
            continue
        if "computed_on" in record and (found := _selection(var, name, record, model)):
            current[name] = found
        elif "clipped_fraction" in record and column in var:
            title = _title(model, f"var[{column!r}]", record)
            current[name] = _unselected(mean, var[column].to_numpy(float), title)
    if key is not None and key not in current:
        raise ValueError(
            f"{key!r} names no gene selection or residuals of the stored model. "
            f"{suggest(key, current)} Run `scp.pp.highly_variable_genes` or "
            "`scp.pp.pearson_residuals` again, or leave out `key`."
        )
    if current:
        return current[key or next(iter(current))]
    return _unselected(
        mean, _computed(adata, use), _title(model, "computed for this plot", settings)
    )
