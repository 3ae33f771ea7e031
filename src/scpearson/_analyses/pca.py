"""Exact PCA of residuals, after regressing out a design that includes their mean."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas

from .._blocks.counts import Counts
from .._blocks.parts import Block
from .._blocks.passes import Pass
from .._blocks.resources import require_memory
from .._blocks.summary import Summary
from .._kernels.compilation import Array
from .._kernels.products import add_product
from .._models.design import Design, LeastSquares
from .._models.model import Model
from .covariance import Covariance
from .eigen import leading_of_matrix, leading_of_operator
from .moments import residual_moments
from .residuals import pearson_block

MAX_GRAM_GENES = 4096
_MAX_HELD_CELLS, _MAX_HELD_BYTES = 1000, 2**27


class Components(NamedTuple):
    scores: Array  # cells × components, float32
    loadings: Array  # genes × components
    variance: Array
    variance_ratio: Array
    coefficients: Array  # design columns × genes: what was taken off the residuals
    size: Array  # the cells' size factors


class _Axes(NamedTuple):
    values: Array
    vectors: Array
    total: float  # the sum of all eigenvalues
    coefficients: Array
    size: Array


def _prepare(design: Design, size: Array, n_genes: int, wanted: int) -> tuple[LeastSquares, int]:
    """The projection, and as many of the wanted components as there can be."""
    fit, n_cells = LeastSquares(design, size > 0), int(np.count_nonzero(size))
    if n_cells <= fit.rank:
        raise ValueError(
            f"Centring and regression use up all {n_cells} cells that have counts, which leaves "
            "nothing for a PCA. It needs more cells, or less in `regress_out`."
        )
    return fit, min(wanted, n_genes, n_cells - fit.rank)


def _hold(model: Model, block: Block, summary: Summary) -> None:
    summary.rows("residuals", block.rows, (model.n_genes,))[:] = pearson_block(
        model, np.float64, block
    )
    summary.rows("size", block.rows)[:] = model.sizes(block)


def _from_cells(counts: Counts, model: Model, design: Design, wanted: int) -> _Axes:
    """With few cells, their Gram matrix is the smaller one."""
    summary = counts.run(Pass("Computing the PCA", partial(_hold, model), 8 * model.n_genes))
    residuals, size = summary["residuals"], summary["size"]
    fit, count = _prepare(design, size, model.n_genes, wanted)
    coefficients = fit.coefficients(design.matrix.T @ residuals)
    residuals -= (design.matrix * (size > 0)[:, None]) @ coefficients
    gram = residuals @ residuals.T
    values, vectors = leading_of_matrix(gram, count)
    return _Axes(values, np.linalg.qr(residuals.T @ vectors)[0], gram.trace(), coefficients, size)


def _from_genes(counts: Counts, model: Model, design: Design, wanted: int) -> _Axes:
    covariance = Covariance(counts, model, design)
    gram, cross, size, positions = covariance.whole(precise=2 * wanted > model.n_genes)
    fit, count = _prepare(design, size, model.n_genes, wanted)
    explained = fit.coordinates(cross)
    gram = blas.dgemm(-1.0, explained.T, explained, 1.0, gram.T, overwrite_c=True).T
    values, vectors = leading_of_matrix(gram, count)
    coefficients = fit.coefficients(cross[:, positions])
    return _Axes(values, vectors[positions], gram.trace(), coefficients, size)


def _iteratively(counts: Counts, model: Model, design: Design, wanted: int) -> _Axes:
    covariance = Covariance(counts, model, design)
    _, cross, size, _ = covariance.times(np.zeros((model.n_genes, 1)))
    fit, count = _prepare(design, size, model.n_genes, wanted)
    explained = fit.coordinates(cross)
    values, vectors = leading_of_operator(
        lambda probe: covariance.times(probe).product - explained.T @ (explained @ probe),
        model.n_genes,
        count,
    )
    total = residual_moments(counts, replace(model, size_factors=size)).squared_residuals.sum()
    return _Axes(values, vectors, total - (explained**2).sum(), fit.coefficients(cross), size)


def _score(
    model: Model, design: Design, loadings: Array, shift: Array, block: Block, summary: Summary
) -> None:
    scores = (pearson_block(model, loadings.dtype, block) @ loadings).astype(np.float64)
    add_product(design.block(block.rows), shift, scores)
    scores[model.sizes(block) == 0] = 0
    summary.rows("scores", block.rows, scores.shape[1:], np.float32)[:] = scores


def score_cells(
    counts: Counts, model: Model, design: Design, coefficients: Array, loadings: Array, dtype: Any
) -> Array:
    """(R − design · coefficients) · loadings, in `dtype`. Empty cells lie at the origin."""
    shift = np.ascontiguousarray(-coefficients @ loadings)
    summarise = partial(_score, model, design, loadings.astype(dtype), shift)
    return counts.run(Pass("Placing cells", summarise, row_bytes=8 * model.n_genes))["scores"]


def principal_components(counts: Counts, model: Model, design: Design, wanted: int) -> Components:
    n_cells, n_genes = counts.n_cells, model.n_genes
    if n_genes == 0 or not model.size_factors.any():
        raise ValueError("The chosen genes have no counts to compute a PCA from. Choose others.")
    require_memory(
        4 * n_cells * min(wanted, n_genes, n_cells),
        f"Storing {wanted:,} components",
        "Ask for fewer.",
    )
    if n_cells <= min(n_genes, _MAX_HELD_CELLS) and 8 * n_cells * n_genes <= _MAX_HELD_BYTES:
        find_axes = _from_cells
    else:
        find_axes = _from_genes if n_genes <= MAX_GRAM_GENES else _iteratively
    values, vectors, total, coefficients, size = find_axes(counts, model, design, wanted)
    largest = vectors[np.abs(vectors).argmax(axis=0), np.arange(len(values))]
    loadings = np.ascontiguousarray(vectors * np.sign(largest))
    dtype = np.float64 if values[-1] < 1e-4 * values[0] else np.float32
    scores = score_cells(counts, model, design, coefficients, loadings, dtype)
    variance = values / (np.count_nonzero(size) - 1)
    return Components(scores, loadings, variance, values / max(total, 1e-300), coefficients, size)
