"""Exact PCA of residuals, after regressing out a design that includes their mean."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from .._blocks.counts import Counts
from .._blocks.resources import require_memory
from .._kernels.compilation import Array
from .._models.design import Design, LeastSquares
from .._models.model import Model
from .covariance import COMMON_DENSITY, ResidualMatrix
from .eigen import leading_of_matrix, leading_of_operator
from .moments import residual_moments

MAX_GRAM_GENES = 4096


class Components(NamedTuple):
    scores: Array  # cells × components, float32
    loadings: Array  # genes × components
    variance: Array
    gene_variances: Array  # of the residuals, after the regression
    coefficients: Array  # design columns × genes: what was taken off the residuals
    df: int  # the cells, less the rank of the design


class _Decomposition(NamedTuple):
    values: Array
    vectors: Array
    squares: Array  # each gene's sum of squares, after the regression
    cross: Array  # XᵀR


def _from_genes(
    counts: Counts, residuals: ResidualMatrix, fit: LeastSquares, count: int
) -> _Decomposition:
    gram, cross = residuals.gram(counts)
    explained = fit.coordinates(cross)
    gram = blas.dgemm(-1.0, explained.T, explained, 1.0, gram.T, overwrite_c=True).T
    return _Decomposition(*leading_of_matrix(gram, count), gram.diagonal().copy(), cross)


def _iteratively(
    counts: Counts, model: Model, residuals: ResidualMatrix, fit: LeastSquares, count: int
) -> _Decomposition:
    squares = residual_moments(counts, model).residuals[1].sum(axis=0)[residuals.order]
    multiply = partial(residuals.matmat, counts.without_checks())
    cross = multiply(np.zeros((model.n_genes, 1))).cross
    explained = fit.coordinates(cross)
    values, vectors = leading_of_operator(
        lambda vectors: multiply(vectors).product - explained.T @ (explained @ vectors),
        model.n_genes,
        count,
    )
    return _Decomposition(values, vectors, squares - (explained**2).sum(axis=0), cross)


def score_cells(
    counts: Counts,
    model: Model,
    design: Design,
    coefficients: Array,
    loadings: Array,
    *,
    precise: bool,
) -> Array:
    """(R − design · coefficients) · loadings. Empty cells lie at the origin."""
    residuals = ResidualMatrix.of(model, design, precise=precise)
    return residuals.scores(counts, coefficients[:, residuals.order], loadings[residuals.order])


def principal_components(counts: Counts, model: Model, design: Design, wanted: int) -> Components:
    n_rows, n_cells, n_genes = counts.n_cells, model.n_cells, model.n_genes
    if n_genes == 0 or n_cells == 0:
        raise ValueError("The chosen genes have no counts to compute a PCA from. Choose others.")
    size = 4 * n_rows * min(wanted, n_genes, n_rows)
    require_memory(size, f"Storing {wanted:,} components", "Ask for fewer.")
    fit = LeastSquares(design, model.size_factors > 0)
    if (df := n_cells - fit.rank) <= 0:
        raise ValueError(
            f"Centring and regression use up all {n_cells} cells that have counts, which leaves "
            "nothing for a PCA. It needs more cells, or less in `regress_out`."
        )
    count = min(wanted, n_genes, df)
    precise = 2 * count > min(n_genes, df)
    residuals = ResidualMatrix.of(model, design, precise=precise, most_density=COMMON_DENSITY)
    values, vectors, squares, cross = (
        _from_genes(counts, residuals, fit, count)
        if n_genes <= MAX_GRAM_GENES
        else _iteratively(counts, model, residuals, fit, count)
    )
    positions = np.argsort(residuals.order)
    vectors, coefficients = vectors[positions], fit.coefficients(cross[:, positions])
    loadings = vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(count)])
    scores = score_cells(
        counts.without_checks(),
        model,
        design,
        coefficients,
        loadings,
        precise=values[-1] < 1e-4 * values[0],
    )
    variance, by_gene = values / (n_cells - 1), np.maximum(squares[positions], 0) / (n_cells - 1)
    return Components(scores, loadings, variance, by_gene, coefficients, df)
