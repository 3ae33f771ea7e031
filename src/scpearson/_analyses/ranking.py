"""Genes ranked by the variance of their residuals, alone or over batches."""

import numpy as np
import pandas as pd

from .._blocks.counts import Counts
from .._kernels.compilation import Array
from .._models.model import Model, Status
from .moments import residual_moments


def _best(eligible: Array, limit: int, keys: list[Array], names: pd.Index) -> Array:
    """Up to `limit` eligible genes, by descending `keys` and then by name."""
    genes = np.flatnonzero(eligible)
    if len(genes) > limit:  # Sorting names is slow, so only contenders are sorted.
        genes = genes[keys[0][genes] >= np.partition(keys[0][genes], -limit)[-limit]]
    order = np.lexsort([names[genes].to_numpy(str), *(-key[genes] for key in reversed(keys))])
    return genes[order[:limit]]


def rank_genes(
    counts: Counts,
    model: Model,
    names: pd.Index,
    *,
    by_split: bool,
    allowed: Array,
    n_top: int,
    least_variance: float = -np.inf,
) -> pd.DataFrame:
    """scanpy's table for its Pearson flavour. With `by_split`, the model's splits are batches.

    `allowed` holds the positions of the genes that may be selected.
    """
    if not model.size_factors.any():
        raise ValueError("All these cells are empty, so genes cannot be ranked.")
    moments = residual_moments(counts, model)
    n_cells, informative = model.cells_per_split[:, None], model.status < Status.few_cells
    n, totals = n_cells.sum(), moments.counts.sum(axis=0)
    batches = [moments.residuals, moments.squared_residuals, moments.counts, n_cells, informative]
    if by_split:
        batches = [each[n_cells[:, 0] > 0] for each in batches]
    else:
        batches = [each.sum(axis=0, keepdims=True) for each in batches]
    first, second, batch_totals, n_cells, informative = batches
    variance = np.maximum(second / n_cells - (first / n_cells) ** 2, 0)
    mean_variance = variance.mean(axis=0)

    # Variances are compared in float32, so that the order of summation cannot break a tie.
    informative = (informative > 0) & (np.bincount(allowed, minlength=len(names)) > 0)
    ranks = np.full(variance.shape, np.inf)
    for batch, own in enumerate(variance.astype(np.float32)):
        top = _best(informative[batch], n_top, [own, batch_totals[batch]], names)
        ranks[batch, top] = np.arange(len(top))
    ranks.sort(axis=0)
    n_batches, genes = np.isfinite(ranks).sum(axis=0), np.arange(len(names))
    median_rank = (ranks[(n_batches - 1) // 2, genes] + ranks[n_batches // 2, genes]) / 2
    keys = [n_batches, -median_rank, mean_variance.astype(np.float32), totals]
    selected = np.zeros(len(names), bool)
    selected[_best((n_batches > 0) & (mean_variance >= least_variance), n_top, keys, names)] = True

    table = {
        "means": totals / n,
        "variances": np.maximum(moments.squared_counts.sum(axis=0) - totals**2 / n, 0)
        / max(n - 1, 1),
        "residual_variances": mean_variance,
        "highly_variable_rank": np.where(n_batches > 0, median_rank, np.nan),
    }
    if by_split:
        table["highly_variable_nbatches"] = n_batches
        table["highly_variable_intersection"] = n_batches == len(variance)
    return pd.DataFrame({**table, "highly_variable": selected}, index=names)
