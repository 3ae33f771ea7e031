"""Leading eigenpairs of a positive semi-definite matrix, held or only multiplied by."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from threading import Thread

import numpy as np
from scipy import linalg

from .._blocks.resources import require_memory
from .._kernels.compilation import Array

_TOLERANCE = 1e-6  # on each residual, relative to its eigenvalue
_SPARE_VECTORS = 14
_BLOCKS_IN_BASIS = 8
_MAX_PRODUCTS = 500


def _eigh(matrix: Array) -> tuple[Array, Array]:
    """On a thread that Ctrl-C leaves behind, because LAPACK itself cannot be interrupted."""
    result: Future[tuple[Array, Array]] = Future()

    def solve() -> None:
        try:
            result.set_result(np.linalg.eigh(matrix))
        except Exception as error:
            result.set_exception(error)

    Thread(target=solve, daemon=True).start()
    return result.result()


def _lanczos(matrix: Array, count: int) -> tuple[Array, Array]:
    from scipy.sparse.linalg import LinearOperator, eigsh

    # symv reads only half of the matrix, and that reading is all the cost.
    multiply = partial(linalg.get_blas_funcs("symv", (matrix,)), 1.0, matrix.T)
    operator = LinearOperator(matrix.shape, multiply, dtype=matrix.dtype)
    start = np.random.default_rng(0).standard_normal(len(matrix)).astype(matrix.dtype)
    return eigsh(operator, count, which="LA", v0=start, tol=1e-7)


def leading_of_matrix(matrix: Array, count: int) -> tuple[Array, Array]:
    """Descending eigenvalues, and their vectors as columns."""
    size, largest = len(matrix), matrix.diagonal().max()
    if size < 10 * count or size < 400 or largest <= 0:
        values, vectors = _eigh(matrix)
    else:
        values, vectors = _lanczos(matrix, count)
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
