"""Products with the design matrix X of a GLM, and the solution of its normal equations.

Unsigned loop bounds spare numba's test for negative indices, which stops a loop from vectorising.
"""

from typing import NamedTuple

import numpy as np

from .compilation import Array, kernel, summing_kernel
from .sparse import SparseRows

_ZERO_PIVOT = 1e-12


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
