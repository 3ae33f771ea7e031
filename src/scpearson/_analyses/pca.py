"""Exact PCA of residuals, after regressing out a design that includes their mean."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.linalg import blas

from .._blocks.counts import Counts
from .._blocks.parts import Block
from .._blocks.passes import storing
from .._blocks.resources import require_memory
from .._kernels.compilation import Array
from .._models.design import Design, LeastSquares
from .._models.model import Model
from .covariance import COMMON_DENSITY, ResidualMatrix
from .residuals import pearson_block, residual_moments

_TOLERANCE = 1e-6  # on each residual, relative to its eigenvalue
_SPARE_VECTORS = 14
_BLOCKS_IN_BASIS = 8
_MAX_PRODUCTS, _MAX_RESTARTS = 500, 50
MAX_GRAM_GENES, _FEW_CELLS = 4096, 2500
_NARROW_SPECTRUM = 3e-3  # Single precision serves for eigenvalues above this share of the largest.
# Eigenvalues, eigenvectors, each gene's sum of squares after the regression, and XᵀR.
_Decomposition = tuple[Array, Array, Array, Array]


def _eigh(matrix: Array) -> tuple[Array, Array]:
    """On a thread that Ctrl-C leaves behind, because LAPACK itself cannot be interrupted."""
    return ThreadPoolExecutor(1).submit(np.linalg.eigh, matrix).result()


def _lanczos(matrix: Array, count: int, tolerance: float = 1e-7) -> tuple[Array, Array]:
    from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

    # symv reads only half of the matrix, and that reading is all the cost.
    multiply = partial(linalg.get_blas_funcs("symv", (matrix,)), 1.0, matrix.T)
    operator = LinearOperator(matrix.shape, multiply, dtype=matrix.dtype)
    start = np.random.default_rng(0).standard_normal(len(matrix)).astype(matrix.dtype)
    try:
        return eigsh(operator, count, which="LA", v0=start, tol=tolerance, maxiter=_MAX_RESTARTS)
    except ArpackError:  # It cannot separate eigenvalues that are equal but for rounding.
        return _eigh(matrix)


def _from_single_precision(matrix: Array, count: int) -> tuple[Array, Array] | None:
    """Find the subspace at half the memory traffic, then solve within it in double precision."""
    if 2 * np.median(matrix.diagonal()) < _NARROW_SPECTRUM * (norm := np.linalg.norm(matrix)):
        return None  # These are about the smallest and the largest eigenvalue that are wanted.
    single = np.multiply(matrix, 1 / norm, out=np.empty(matrix.shape, np.float32))
    basis = _lanczos(single, count + 3)[1][:, -count - 3 :].astype(np.float64)
    values, rotation = linalg.eigh(basis.T @ (matrix @ basis), basis.T @ basis)
    return (values, basis @ rotation) if values[3] > _NARROW_SPECTRUM * values[-1] else None


def leading_of_matrix(matrix: Array, count: int, *, precise: bool = False) -> tuple[Array, Array]:
    """Descending eigenvalues, and their vectors as columns."""
    size, largest = len(matrix), matrix.diagonal().max()
    if size < 10 * count or size < 400 or largest <= 0:
        values, vectors = _eigh(matrix)
    else:
        found = None if precise else _from_single_precision(matrix, count)
        values, vectors = found or _lanczos(matrix, count, 1e-13 if precise else 1e-7)
    return np.maximum(values[::-1][:count], 0), vectors[:, ::-1][:, :count]


def _new_directions(candidates: Array, basis: Array) -> Array:
    candidates = candidates / np.linalg.norm(candidates, axis=0)
    for _ in range(2):  # The second round removes the rounding error of the first.
        candidates = candidates - basis @ (basis.T @ candidates)
        squares, rotation = np.linalg.eigh(candidates.T @ candidates)
        kept = squares > 1e-12
        candidates = candidates @ (rotation[:, kept] / np.sqrt(squares[kept]))
    return candidates


def leading_of_operator(
    multiply: Callable[[Array], Array], size: int, count: int
) -> tuple[Array, Array]:
    """As `leading_of_matrix`, by restarted block Lanczos.

    Each product is a pass over the data, so it multiplies many vectors at once, and keeps every
    direction until the basis is full. Neither ARPACK nor LOBPCG does both.
    """
    width = min(count + _SPARE_VECTORS, size)
    capacity = min(_BLOCKS_IN_BASIS * width, size)
    require_memory(
        8 * capacity * (3 * size + 4 * capacity),
        f"Finding {count:,} components of {size:,} genes",
        "Ask for fewer components, or select genes first.",
    )
    basis, products = np.empty((2, capacity, size)).transpose(0, 2, 1)
    projected, used = np.empty((capacity, capacity)), 0
    candidates = np.random.default_rng(0).standard_normal((size, width))
    for _ in range(_MAX_PRODUCTS):
        directions = _new_directions(candidates, basis[:, :used])[:, : capacity - used]
        new = slice(used, used := used + directions.shape[1])
        basis[:, new], products[:, new] = directions, multiply(directions)
        projected[new, :used] = products[:, new].T @ basis[:, :used]
        values, rotation = _eigh(projected[:used, :used])
        values, rotation = values[::-1], np.ascontiguousarray(rotation[:, ::-1])
        vectors = basis[:, :used] @ rotation[:, :width]
        residuals = products[:, :used] @ rotation[:, :width] - vectors * values[:width]
        unsettled = (
            np.linalg.norm(residuals, axis=0) > _TOLERANCE * values[:width] + 1e-11 * values[0]
        )
        if not unsettled[:count].any():
            return np.maximum(values[:count], 0), vectors[:, :count]
        candidates = residuals[:, unsettled]
        if used + candidates.shape[1] > capacity and capacity < size:
            best = rotation[:, : 3 * width]
            for array in (basis, products):
                array[:, : 3 * width] = array[:, :used] @ best
            used = 3 * width
            projected[:used, :used] = np.diag(values[:used])
    raise RuntimeError("The PCA did not converge. Select genes first, so that it can be direct.")


class Components(NamedTuple):
    scores: Array  # cells × components, float32
    loadings: Array  # genes × components
    variance: Array
    gene_variances: Array  # of the residuals, after the regression
    coefficients: Array  # design columns × genes: what was taken off the residuals
    df: int  # the cells, less the rank of the design
    cell_squares: Array | None  # each cell's sum of squares, unless cells outnumber genes

    @property
    def mean(self) -> Array:
        """What centring took off the scores. After a regression it is 0 at all covariates."""
        return self.coefficients[0] @ self.loadings * (len(self.coefficients) == 1)


def _from_genes(
    counts: Counts, residuals: ResidualMatrix, fit: LeastSquares, count: int
) -> _Decomposition:
    gram, cross = residuals.gram(counts)
    explained = fit.coordinates(cross)
    gram = blas.dgemm(-1.0, explained.T, explained, 1.0, gram.T, overwrite_c=True).T
    precise = residuals.dtype is np.float64
    return *leading_of_matrix(gram, count, precise=precise), gram.diagonal().copy(), cross


def _iteratively(
    counts: Counts, model: Model, residuals: ResidualMatrix, fit: LeastSquares, count: int
) -> _Decomposition:
    squares = residual_moments(counts, model).residuals[1].sum(axis=0)[residuals.order]
    multiply = partial(residuals.matmat, counts.without_checks())
    cross = multiply(np.zeros((model.n_genes, 1))).cross
    explained = fit.coordinates(cross)
    values, vectors = leading_of_operator(
        lambda x: multiply(x).product - explained.T @ (explained @ x), model.n_genes, count
    )
    return values, vectors, squares - (explained**2).sum(axis=0), cross


def _cell_squares(model: Model, design: Design, coefficients: Array, block: Block) -> Array:
    left = pearson_block(model, np.float32, block) - design.matrix[block.rows] @ coefficients
    return np.einsum("cg,cg->c", left, left)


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
    # Rounding can change an integrated cell's matches, and among few cells each match counts.
    is_matched = model.factors is not None and n_cells <= _FEW_CELLS
    precise = is_matched or 2 * count > min(n_genes, df)
    residuals = ResidualMatrix.of(model, design, precise=precise, most_density=COMMON_DENSITY)
    values, vectors, squares, cross = (
        _from_genes(counts, residuals, fit, count)
        if n_genes <= MAX_GRAM_GENES
        else _iteratively(counts, model, residuals, fit, count)
    )
    positions = np.argsort(residuals.order)
    vectors, coefficients = vectors[positions], fit.coefficients(cross[:, positions])
    loadings = vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(count)])
    residuals = ResidualMatrix.of(
        model, design, precise=is_matched or values[-1] < 1e-4 * values[0]
    )
    scores = residuals.scores(counts.without_checks(), coefficients, loadings)
    variance, by_gene = values / (n_cells - 1), np.maximum(squares[positions], 0) / (n_cells - 1)
    by_cell = None
    if n_cells <= n_genes:  # Among more cells, no few of them are noisy enough to make a component.
        make = partial(_cell_squares, model, design, coefficients)
        by_cell = counts.without_checks().run(storing("Computing the PCA", make, n_genes))["matrix"]
    return Components(scores, loadings, variance, by_gene, coefficients, df, by_cell)


def without_factors(scores: Array, pca: Components, model: Model) -> Array:
    """A batch shows a gene's signal in proportion to √f, and so its scores times Vᵀ√fV.

    This undoes that, in place.
    """
    if model.factors is not None:
        loadings, mean = pca.loadings, pca.mean.astype(np.float32)
        shown = [loadings.T * np.sqrt(factors) @ loadings for factors in model.factors]
        inverses = np.linalg.inv(shown).astype(np.float32)
        for split, cells in model.chunks_of_splits():
            scores[cells] = (scores[cells] + mean) @ inverses[split] - mean
    return scores
