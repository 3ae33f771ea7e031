"""Degrees of freedom: the observations that a gene really has, less the rank of their rows."""

from functools import partial

import numpy as np

from .._blocks.columns import map_columns
from .._blocks.counts import Counts
from .._blocks.summary import Summary
from .._kernels.compilation import Array
from .._settings import settings
from .design import Design, LeastSquares
from .model import Model, Regression
from .supplied import Supplied


def _split_design(model: Regression, cells: Array) -> Design:
    assert model.design is not None
    design = model.design.take(cells)
    if model.slope is None:
        return design
    return design.hstack(Design.of(np.log(model.size_factors[cells])[:, None]))


def regression_freedom(model: Regression) -> tuple[Array, int]:
    """Splits × genes, and the rank of the whole fit."""
    n_cells = model.cells_per_split
    if model.rank is not None:
        present = np.isfinite(model.coefficients[:, 0])
        df_resid = np.maximum(n_cells - model.rank, 0)[:, None] * present
        return df_resid, int(np.minimum(n_cells, model.rank).sum())
    assert model.levels is not None
    assert model.absent is not None
    df_resid, full_rank = np.zeros(model.phi.shape, np.int64), 0
    for split in np.flatnonzero(n_cells):
        cells = model.cells_by_split[split]
        design = _split_design(model, cells)
        repeats: Array = np.ones(len(cells))
        full_rank += LeastSquares(design, repeats).rank
        if not len(design.grouped.covariates):  # One row for each group will do.
            _, first, repeats = np.unique(
                design.grouped.group, return_index=True, return_counts=True
            )
            design, cells = design.take(first), cells[first]
        packed = np.ascontiguousarray(np.packbits(model.absent[split], axis=0).T)
        _, examples, pattern = np.unique(
            packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True
        )
        levels, by_pattern = model.levels[cells], []
        step = settings.block_bytes // (8 * len(cells)) + 1
        for start in range(0, len(examples), step):
            absent = model.absent[split][:, examples[start : start + step]]
            weights = (levels @ absent == 0).T * repeats
            by_pattern.append(weights.sum(axis=1) - design.fit_each(weights)[0])
        df_resid[split] = np.concatenate(by_pattern)[pattern]
    return df_resid, full_rank


def _rank_where_positive(design: Design, _: Array, means: Array) -> Array:
    return design.fit_each(means > 0)[0]


def _supplied_freedom(model: Supplied, counts: Counts, zero_means: Array) -> tuple[Array, int]:
    n_observed = len(model.size_factors) - zero_means.astype(np.int64)
    if model.design is None:
        assert model.rank is not None
        return np.maximum(n_observed - model.rank, 0), model.rank
    full_rank = LeastSquares(model.design, model.size_factors > 0).rank
    rank = np.where(n_observed > 0, full_rank, 0)
    partly = np.flatnonzero((n_observed > 0) & (n_observed < np.count_nonzero(model.size_factors)))
    if len(partly):
        source = counts.parameter_matrices[0], counts.genes[partly]
        find = partial(_rank_where_positive, model.design)
        rank[partly] = np.concatenate(
            map_columns("Finding ranks", find, [source], counts.n_threads)
        )
    return n_observed - rank, full_rank


def degrees_of_freedom(model: Model, counts: Counts, summary: Summary) -> tuple[Array, int]:
    """Per gene, and the rank of the whole fit. `summary` is that of a pass under the model."""
    if isinstance(model, Supplied):
        return _supplied_freedom(model, counts, summary["zero means"])
    assert isinstance(model, Regression)
    by_split, rank = regression_freedom(model)
    return by_split.sum(axis=0), rank


def variance_of(rss: Array, df_resid: Array) -> Array:
    """RSS / df, and NaN where nothing is left to estimate it from."""
    return np.divide(rss, df_resid, out=np.full(len(rss), np.nan), where=df_resid > 0)
