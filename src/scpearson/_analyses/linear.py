"""One linear model, fitted to every gene, and what follows from its variances."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from .._blocks.iteration import EntryError, Pass, Summary
from .._blocks.matrices import Matrix
from .._blocks.parts import Block, add_cross, as_dense, take, width_of
from .._blocks.passes import add_fingerprints, guarded_rows, map_columns, run, storing
from .._kernels import products
from .._kernels.compilation import Array
from .._models.design import LARGEST_VALUE, Design, LeastSquares
from .residuals import Layout

# Σy² − ‖Qᵀy‖² keeps about ten digits while it is above this share of Σy².
_CANCELLATION = 1e-5
BAD_WEIGHT = "Weights must be finite and not negative, with 0 or NaN for a missing value"


class Response(NamedTuple):
    """The genes to fit, and their weights."""

    values: Matrix
    columns: Array  # of the genes in `values`
    cell_weights: Array
    entry_weights: Matrix | None
    genes: Array  # of the genes in `entry_weights`

    @property
    def sources(self) -> list[tuple[Matrix, Array]]:
        weights = [] if self.entry_weights is None else [(self.entry_weights, self.genes)]
        return [(self.values, self.columns), *weights]


class LinearFit(NamedTuple):
    """Per gene."""

    rss: Array
    n_observed: Array
    rank: Array
    coefficients: Array  # genes × columns of the centred design; NaN where aliased
    orthogonality: Array  # the largest |xᵀWe| / (‖x‖ ‖y‖) over the design's columns


def _scaled(cross: Array, column_norms: Array, squares: Array) -> Array:
    scale = column_norms * np.sqrt(squares)
    return np.divide(np.abs(cross), scale, out=np.zeros(scale.shape), where=scale > 0)


def _add_cross(
    design: Design, weights: Array, columns: Array | None, block: Block, summary: Summary
) -> None:
    values = take(block.parts[0], columns)
    cross = summary.sums("cross", (len(design.columns), width_of(values)))
    squares = summary.sums("squares", (width_of(values),))
    add_cross(design.block(block.rows), values, cross, squares, weights[block.rows])


def _fit_jointly(
    response: Response, design: Design, shared: LeastSquares, n_threads: int
) -> tuple[LinearFit, Array]:
    """Fit from XᵀWY and Σwy² alone. Also marks the genes that need a fit of their own: those
    with missing values, or with an RSS too small to get by subtraction."""
    weights, n_genes = response.cell_weights, len(response.columns)
    everything = np.array_equal(response.columns, np.arange(response.values.shape[1]))
    summarise = partial(_add_cross, design, weights, None if everything else response.columns)
    job = Pass("Fitting", summarise, summary_bytes=8 * len(design.columns) * n_genes)
    summary = run(job, [response.values], n_threads)
    complete = np.isfinite(summary["squares"])
    cross = np.where(complete, summary["cross"], 0)
    squares = np.where(complete, summary["squares"], 0)
    rss = squares - (shared.coordinates(cross) ** 2).sum(axis=0)
    coefficients = shared.coefficients(cross)
    gram = (design.matrix.T @ (design.matrix * weights[:, None])).toarray()
    orthogonality = _scaled(cross - gram @ coefficients, shared.column_norms[:, None], squares)
    fit = LinearFit(
        rss,
        np.full(n_genes, np.count_nonzero(weights)),
        np.full(n_genes, shared.rank),
        np.where(shared.kept, coefficients.T, np.nan),
        orthogonality.max(axis=0, initial=0),
    )
    return fit, ~complete | (rss < _CANCELLATION * shared.condition * squares)


def _fit_gene_by_gene(
    design: Design,
    cell_weights: Array,
    places: list[tuple[str, Array]],
    positions: Array,
    values: Array,
    weights: Array | None = None,
) -> LinearFit:
    """On all the cells of a few genes, each with its own pattern of weights."""
    rule = f"Values must be finite (within ±{LARGEST_VALUE:g}), with NaN for a missing one"
    faults = [(np.abs(values) > LARGEST_VALUE, rule)]
    if weights is not None:
        faults.append(((weights < 0) | np.isinf(weights), BAD_WEIGHT))
    for (marked, rule), (place, columns) in zip(faults, places, strict=True):
        if marked.any():
            cell, gene = np.argwhere(marked.T)[0]
            message = rule + ": see {place} at cell {cell}, gene {gene}."
            raise EntryError(message, place, cell, columns[positions[gene]])
    missing = np.isnan(values) if weights is None else np.isnan(values) | np.isnan(weights)
    weights = np.where(missing, 0.0, cell_weights if weights is None else weights)
    values[missing] = 0
    rank, rss, coefficients = design.fit_each(weights, values)
    cross = design.matrix.T @ (
        weights.T * (values.T - design.matrix @ np.nan_to_num(coefficients).T)
    )
    norms = np.sqrt(design.matrix.power(2).T @ weights.T)
    orthogonality = _scaled(cross, norms, np.einsum("gc,gc,gc->g", weights, values, values))
    return LinearFit(
        rss, (weights > 0).sum(axis=1), rank, coefficients, orthogonality.max(axis=0, initial=0)
    )


def fit_linear(
    response: Response, design: Design, shared: LeastSquares, n_threads: int
) -> LinearFit:
    """`shared` is the factorisation under the response's cell weights."""
    if (centred := design.centred.design) is not design:
        design, shared = centred, LeastSquares(centred, response.cell_weights)
    fit, genes = None, np.arange(len(response.columns))
    if response.entry_weights is None:
        fit, remaining = _fit_jointly(response, design, shared, n_threads)
        if not remaining.any():
            return fit
        genes = genes[remaining]
    sources = [(matrix, columns[genes]) for matrix, columns in response.sources]
    places = [(matrix.place, columns) for matrix, columns in sources]
    fit_genes = partial(_fit_gene_by_gene, design, response.cell_weights, places)
    batches = map_columns("Fitting", fit_genes, sources, n_threads)
    refit = LinearFit(*map(np.concatenate, zip(*batches, strict=True)))
    if fit is None:
        return refit
    for target, values in zip(fit, refit, strict=True):
        target[genes] = values
    return fit


def _residual_block(
    design: Design,
    negated: Array,
    cell_weights: Array,
    columns: list[Array],
    layout: Layout,
    block: Block,
) -> Array:
    values, *weights = (as_dense(take(*each)) for each in zip(block.parts, columns, strict=True))
    residuals = values.astype(np.float64)
    products.add_product(design.block(block.rows), negated, residuals)
    residuals[~(weights[0] > 0) if weights else cell_weights[block.rows] == 0] = np.nan
    return layout.spread(residuals)


def linear_residuals(
    response: Response,
    design: Design,
    fit: LinearFit,
    layout: Layout,
    n_threads: int,
    *,
    lazy: bool,
) -> Any:
    """y − Xβ, and NaN where a value or its weight is missing."""
    matrices, columns = map(list, zip(*response.sources, strict=True))
    negated = np.ascontiguousarray(-np.nan_to_num(fit.coefficients).T)
    centred = design.centred.design
    make = partial(_residual_block, centred, negated, response.cell_weights, columns, layout)
    if lazy:
        seen = run(Pass("Reading values", add_fingerprints), matrices, n_threads)
        return guarded_rows(make, matrices, np.empty((0, layout.width), layout.dtype), seen)
    return run(storing("Writing residuals", make, layout.width), matrices, n_threads)["matrix"]


def confidence_interval(variance: Array, df_resid: Array, level: float) -> tuple[Array, Array]:
    """From df · s² / σ² ~ χ²(df)."""
    distinct, index = np.unique(np.maximum(df_resid, 1), return_inverse=True)
    low, high = (
        variance * (distinct / special.chdtri(distinct, tail))[index]
        for tail in ((1 - level) / 2, (1 + level) / 2)
    )
    return low, high


def moderate_variances(
    variance: Array, df_resid: Array, is_gene: Array
) -> tuple[Array, float, float]:
    """limma's empirical Bayes: the posterior variances, the prior's df and the prior's variance."""
    from scipy.optimize import brentq

    informs = is_gene & (variance > 0)  # neither NaN nor a constant gene
    if informs.sum() < 2:
        return variance.copy(), 0.0, float(variance[informs].sum()) or np.nan
    floored = np.maximum(variance[informs], 1e-5 * np.median(variance[informs]))
    half = df_resid[informs] / 2
    logs = np.log(floored) - special.psi(half) + np.log(half)
    excess = logs.var(ddof=1) - special.polygamma(1, half).mean()
    if excess <= 0:
        return np.full(len(variance), floored.mean()), np.inf, float(floored.mean())
    # 1/x < ψ′(x) < 1/x + 1/x² brackets the root.
    upper = 2 / excess + 2 / np.sqrt(excess)
    prior_half = brentq(lambda x: special.polygamma(1, x) - excess, 0.5 / excess, upper)
    prior = float(np.exp(logs.mean() + special.psi(prior_half) - np.log(prior_half)))
    posterior = (df_resid * np.nan_to_num(variance) + 2 * prior_half * prior) / (
        df_resid + 2 * prior_half
    )
    return posterior, 2 * float(prior_half), prior
