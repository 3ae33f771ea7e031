"""Arguments that choose genes: masks, names and symbols."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._kernels.compilation import Array
from .arguments import vector
from .places import annotations, is_place, keys, suggest

GENE_EXPRESSION = "Gene Expression"  # as Cell Ranger marks genes beside antibodies and guides


def expression_features(holder: Any) -> Array:
    """Marks the genes of an AnnData or its raw, where `var["feature_types"]` has others too."""
    if "feature_types" in keys(holder, "var"):
        is_gene = annotations(holder, "var")["feature_types"].isin([GENE_EXPRESSION])
        if is_gene.any():
            return is_gene.to_numpy(bool)
    return np.ones(holder.shape[1], bool)


def gene_labels(adata: AnnData, gene_symbols: Any) -> pd.Index:
    """What the user calls each gene. One without a symbol keeps its name."""
    if gene_symbols is None:
        return adata.var_names
    symbols = vector(adata, gene_symbols, "gene_symbols", "var").astype(object)
    return pd.Index(np.where(symbols.isna(), adata.var_names, symbols).astype(str))


def _advice_on_unknown(adata: AnnData, name: str, labels: pd.Index) -> str:
    for column, values in annotations(adata, "var").items():
        if values.dtype.kind == "O" and values.isin([name]).any():
            return (
                f"It is in `adata.var[{column!r}]`. In `get` and `pl`, pass "
                f"gene_symbols={column!r}; for a `mask`, use that column's `.isin(...)`."
            )
    return suggest(name, labels)


def _positions_of(adata: AnnData, names: pd.Index, gene_symbols: Any) -> Array:
    labels = gene_labels(adata, gene_symbols)
    positions, missing = labels.get_indexer_non_unique(names)
    if len(missing):
        name = str(names[missing[0]])
        where = "`adata.var_names`" if gene_symbols is None else f"`adata.var[{gene_symbols!r}]`"
        raise KeyError(f"{name!r} is not in {where}. {_advice_on_unknown(adata, name, labels)}")
    return positions


def listed_names(mask: Any) -> pd.Index | None:
    """The gene names, if a mask is a list of them."""
    mask = np.asarray(mask) if hasattr(mask, "dims") else mask
    if is_place(mask) or not pd.api.types.is_list_like(mask) or np.ndim(list(mask)) != 1:
        return None
    return names if (names := pd.Index(list(mask))).inferred_type == "string" else None


def read_mask(adata: AnnData, value: Any) -> Array:
    """The ascending positions of the genes to use."""
    if value is None:
        return np.arange(adata.n_vars)
    if (names := listed_names(value)) is not None:
        return np.unique(_positions_of(adata, names, None))
    if isinstance(value, str) and value in adata.var_names and value not in keys(adata, "var"):
        return _positions_of(adata, pd.Index([value]), None)
    series = vector(adata, value, "mask", "var")
    if series.isna().any() or pd.api.types.infer_dtype(series.astype(object)) != "boolean":
        raise TypeError(
            "A mask is a list of gene names, or True for each gene to use and False for the "
            f"others. {series.name} is neither."
        )
    if not (mask := series.to_numpy(bool)).any():
        raise ValueError(f"{series.name} leaves no gene. A mask is True for the genes to use.")
    return np.flatnonzero(mask)


def read_genes(adata: AnnData, genes: Any, gene_symbols: Any = None) -> Array:
    """The positions of genes given by name or as a mask. A repeated name gives all its genes."""
    if genes is None:
        return np.arange(adata.n_vars)
    genes = np.asarray(genes) if hasattr(genes, "dims") else genes  # a column of a lazy var
    names = pd.Index(list(genes) if pd.api.types.is_list_like(genes) else [genes])
    if names.inferred_type == "boolean":
        return read_mask(adata, genes)
    if not all(isinstance(name, str) for name in names):
        raise TypeError("Give genes by name, such as `adata.var_names[:10]`, or as a boolean mask.")
    if not len(names):
        raise ValueError("`genes` is empty. Name at least one gene, or pass None for all.")
    return _positions_of(adata, names, gene_symbols)
