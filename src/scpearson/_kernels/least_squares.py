"""Weighted least squares with limma's rule for the rank.

Cells that share their discrete design columns form a group. Every vector splits into its group
means and the deviations from them, and only continuous columns have deviations. So factorising a
design with hundreds of levels costs little more per cell than factorising its continuous columns.

A GLM solves its normal equations instead. There, unsigned loop bounds spare numba's test for
negative indices, which stops a loop from vectorising.
"""

from typing import NamedTuple

import numpy as np

from .compilation import Array, allocating_kernel, kernel, summing_kernel
from .products import dot
from .sparse import SparseRows

RANK_TOLERANCE = 1e-7
_ROUNDING = 1e-14
_ZERO_PIVOT = 1e-12


class Grouped(NamedTuple):
    """A design, as groups of cells and continuous covariates."""

    group: Array  # per cell
    table: Array  # columns × groups; 0 in the rows of covariates
    covariates: Array  # covariates × cells
    covariate_columns: Array  # the position of each covariate in the design


class Factorisation(NamedTuple):
    """The QR factorisation of a weighted design."""

    weights: Array  # per cell
    group_weights: Array  # the sum of the weights in each group
    within: Array  # orthonormal rows that span the covariates about their group means
    basis: Array  # orthonormal rows that span the design, in (groups, within) coordinates
    triangle: Array  # design[:, j] = Σₖ triangle[j, k] · basis[k]; a zero diagonal marks aliasing


@kernel
def _project_out(vector: Array, basis: Array, count: int, coordinates: Array) -> None:
    for index in range(count):
        direction = basis[index]
        projection = dot(direction, vector)
        if projection != 0:
            coordinates[index] += projection
            for entry in range(len(vector)):
                vector[entry] -= projection * direction[entry]


@allocating_kernel
def _orthonormalise(vectors: Array, tolerance: float) -> Array:
    """Gram-Schmidt on rows, in place. A row that adds under `tolerance` of its norm becomes 0."""
    triangle = np.zeros((len(vectors), len(vectors)))
    for index in range(len(vectors)):
        vector = vectors[index]
        original = np.sqrt(dot(vector, vector))
        _project_out(vector, vectors, index, triangle[index])
        norm = np.sqrt(dot(vector, vector))
        if norm < original / 8:  # Cancellation has cost orthogonality; once more restores it.
            _project_out(vector, vectors, index, triangle[index])
            norm = np.sqrt(dot(vector, vector))
        kept = norm > tolerance * original
        triangle[index, index] = norm if kept else 0.0
        scale = 1 / norm if kept else 0.0
        for entry in range(len(vector)):
            vector[entry] *= scale
    return triangle


@allocating_kernel
def _split_by_group(
    values: Array, group: Array, weights: Array, group_weights: Array, between: Array, within: Array
) -> None:
    """Split `values`, one per cell, into their group means and the deviations from those.

    Adds √group weight · mean to `between` (per group), and sets `within` (per cell) to
    √weight · deviation.
    """
    for cell in range(len(group)):
        within[cell] = values[cell] if weights[cell] > 0 else 0.0
    for _ in range(2):  # The second round removes the rounding error of the first.
        means = np.zeros(len(group_weights))
        for cell in range(len(group)):
            means[group[cell]] += weights[cell] * within[cell]
        for index in range(len(group_weights)):
            means[index] = means[index] / group_weights[index] if group_weights[index] > 0 else 0.0
            between[index] += np.sqrt(group_weights[index]) * means[index]
        for cell in range(len(group)):
            within[cell] -= means[group[cell]]
    for cell in range(len(group)):
        within[cell] *= np.sqrt(weights[cell])


@allocating_kernel
def factorise(design: Grouped, weights: Array) -> Factorisation:
    n_columns, n_groups = design.table.shape
    group_weights = np.zeros(n_groups)
    for cell in range(len(weights)):
        group_weights[design.group[cell]] += weights[cell]
    within = np.empty(design.covariates.shape)
    basis = np.zeros((n_columns, n_groups + len(within)))
    for column in range(n_columns):
        for index in range(n_groups):
            basis[column, index] = np.sqrt(group_weights[index]) * design.table[column, index]
    for index, column in enumerate(design.covariate_columns):
        _split_by_group(
            design.covariates[index],
            design.group,
            weights,
            group_weights,
            basis[column],
            within[index],
        )
    coordinates = _orthonormalise(within, _ROUNDING)
    for index, column in enumerate(design.covariate_columns):
        for other in range(len(within)):
            basis[column, n_groups + other] = coordinates[index, other]
    return Factorisation(
        weights, group_weights, within, basis, _orthonormalise(basis, RANK_TOLERANCE)
    )


@allocating_kernel
def _solve(design: Grouped, qr: Factorisation, values: Array, coefficients: Array) -> float:
    """Write the coefficients, NaN where aliased, and return the residual sum of squares."""
    between, within = np.zeros(qr.basis.shape[1]), np.empty(len(values))
    _split_by_group(values, design.group, qr.weights, qr.group_weights, between, within)
    total = dot(between, between) + dot(within, within)
    _project_out(within, qr.within, len(qr.within), between[len(qr.group_weights) :])
    _project_out(between, qr.basis, len(qr.basis), coefficients)
    for column in range(len(coefficients) - 1, -1, -1):
        if qr.triangle[column, column] > 0:
            coefficients[column] /= qr.triangle[column, column]
            for earlier in range(column):
                coefficients[earlier] -= qr.triangle[column, earlier] * coefficients[column]
        else:
            coefficients[column] = np.nan
    rss = dot(between, between) + dot(within, within)
    return rss if rss > _ROUNDING**2 * total else 0.0


@allocating_kernel
def fit_each(
    design: Grouped, values: Array, weights: Array, order: Array
) -> tuple[Array, Array, Array]:
    """The rank, RSS and coefficients of each row of `values` under its row of `weights`.

    Both are genes × cells, and the coefficients genes × columns.
    Rows that follow each other in `order` with equal weights share a factorisation. With no
    `values`, only the ranks are found.
    """
    rank, rss = np.zeros(len(order), np.int64), np.zeros(len(order))
    coefficients = np.zeros((len(values), len(design.table)))
    qr = factorise(design, weights[order[0]])
    for gene in order:
        if np.any(weights[gene] != qr.weights):
            qr = factorise(design, weights[gene])
        for column in range(len(design.table)):
            rank[gene] += qr.triangle[column, column] > 0
        if len(values):
            rss[gene] = _solve(design, qr, values[gene], coefficients[gene])
    return rank, rss, coefficients


class DesignRows(NamedTuple):
    """X, with its rows sorted by group. The discrete columns come first, then the covariates."""

    starts: Array  # groups + 1, uint64
    table: SparseRows  # groups × discrete columns, with sorted indices
    covariates: Array  # covariates × rows


@kernel
def predict(x: DesignRows, beta: Array, out: Array) -> None:
    """out = X beta."""
    table = x.table
    for group in range(len(x.starts) - 1):
        eta = 0.0
        for entry in range(table.indptr[group], table.indptr[group + 1]):
            eta += table.data[entry] * beta[table.indices[entry]]
        for row in range(x.starts[group], x.starts[group + 1]):
            out[row] = eta
    for index in range(len(x.covariates)):
        coefficient = beta[table.n_columns + index]
        for row in range(len(out)):
            out[row] += coefficient * x.covariates[index, row]


@summing_kernel
def cross(x: DesignRows, terms: Array, out: Array) -> None:
    """out = Xᵀ terms."""
    table = x.table
    for column in range(len(out)):
        out[column] = 0.0
    for group in range(len(x.starts) - 1):
        total = 0.0
        for row in range(x.starts[group], x.starts[group + 1]):
            total += terms[row]
        for entry in range(table.indptr[group], table.indptr[group + 1]):
            out[table.indices[entry]] += table.data[entry] * total
    for index in range(len(x.covariates)):
        total = 0.0
        for row in range(len(terms)):
            total += terms[row] * x.covariates[index, row]
        out[table.n_columns + index] = total


@summing_kernel
def gram(x: DesignRows, weights: Array, out: Array) -> None:
    """The upper triangle of Xᵀ diag(weights) X."""
    table, covariates = x.table, x.covariates
    for column in range(len(out)):
        for other in range(np.uint64(column), np.uint64(len(out))):
            out[column, other] = 0.0
    for group in range(len(x.starts) - 1):
        start, stop = x.starts[group], x.starts[group + 1]
        head, tail = table.indptr[group], table.indptr[group + 1]
        total = 0.0
        for row in range(start, stop):
            total += weights[row]
        for entry in range(head, tail):
            for other in range(entry, tail):
                product = table.data[entry] * table.data[other]
                out[table.indices[entry], table.indices[other]] += product * total
        for index in range(len(covariates)):
            total = 0.0
            for row in range(start, stop):
                total += weights[row] * covariates[index, row]
            for entry in range(head, tail):
                out[table.indices[entry], table.n_columns + index] += table.data[entry] * total
    for index in range(len(covariates)):
        for other in range(index, len(covariates)):
            total = 0.0
            for row in range(len(weights)):
                total += weights[row] * covariates[index, row] * covariates[other, row]
            out[table.n_columns + index, table.n_columns + other] = total


@kernel
def eliminate(matrix: Array, derivative: Array, diagonal: Array) -> float:
    """Gaussian elimination of an upper triangle in place, passing over zeros.

    An aliased column gets an infinite pivot, so that its coefficient does not move. Unless
    `derivative` is empty it is carried along, and the result is tr(matrix⁻¹ derivative).
    `diagonal` is work space, with an entry for each column.
    """
    n_columns, differentiate = len(matrix), len(derivative) > 0
    for column in range(n_columns):
        diagonal[column] = matrix[column, column]
    trace = 0.0
    for column in range(n_columns):
        pivot = matrix[column, column]
        if not pivot > _ZERO_PIVOT * abs(diagonal[column]):
            matrix[column, column] = np.inf
            continue
        if differentiate:
            trace += derivative[column, column] / pivot
        for below in range(column + 1, n_columns):
            ratio = matrix[column, below] / pivot
            if ratio == 0:
                continue
            for right in range(np.uint64(below), np.uint64(n_columns)):
                matrix[below, right] -= ratio * matrix[column, right]
            if differentiate:
                change = (derivative[column, below] - ratio * derivative[column, column]) / pivot
                for right in range(np.uint64(below), np.uint64(n_columns)):
                    derivative[below, right] -= (
                        ratio * derivative[column, right] + change * matrix[column, right]
                    )
    return trace


@kernel
def substitute(matrix: Array, vector: Array) -> float:
    """Solve the eliminated system in place. Returns vectorᵀ matrix⁻¹ vector."""
    decrement = 0.0
    for column in range(len(vector)):
        share = vector[column] / matrix[column, column]
        decrement += share * vector[column]
        for below in range(np.uint64(column + 1), np.uint64(len(vector))):
            vector[below] -= share * matrix[column, below]
    for column in range(len(vector) - 1, -1, -1):
        total = vector[column]
        for right in range(np.uint64(column + 1), np.uint64(len(vector))):
            total -= matrix[column, right] * vector[right]
        vector[column] = total / matrix[column, column]
    return decrement
