"""One gene's negative-binomial regression, and its Cox-Reid dispersion.

The data are weighted points. A point is either a cell, or an interpolation node that stands for
many cells; the solver cannot tell the difference.
"""

import math
from typing import NamedTuple

import numpy as np

from .compilation import Array, kernel, scalar_kernel, summing_kernel
from .elementary import exp
from .likelihood import count_term, mean_term
from .sparse import SparseRows

# What to do about φ once the coefficients are fitted at the given one.
KEEP, SCORE, ESTIMATE_ONCE, ESTIMATE_JOINTLY = range(4)
CONVERGED, SEPARATED, NOT_CONVERGED = range(3)

SMALLEST_PHI, LARGEST_PHI = 1e-8, 1e8
_COX_REID = 0.99 / 2
_MAX_STEPS = 200
_ZERO_PIVOT = 1e-12
_NEGLIGIBLE = 16.0  # A rate this far below the gene's mean, in logs, is as good as zero.


class Points(NamedTuple):
    """What all genes share. Points are sorted by group, and discrete columns come first."""

    starts: Array  # of the groups, uint64
    table: SparseRows  # groups × discrete columns, with sorted indices
    covariates: Array  # covariates × points
    offset: Array
    cells: Array  # how many cells a point stands for
    constant: Array  # the coefficients that give η = 1


class _State(NamedTuple):
    cells: Array  # 0 in groups from which the gene is absent
    counts: Array
    eta: Array
    mu: Array
    first: Array  # two arrays of per-point terms
    second: Array
    beta: Array
    step: Array
    matrix: Array  # upper triangles of XᵀWX and of its derivative
    derivative: Array


@kernel
def _predict(points: Points, beta: Array, out: Array) -> None:
    table = points.table
    for group in range(len(points.starts) - 1):
        eta = 0.0
        for entry in range(table.indptr[group], table.indptr[group + 1]):
            eta += table.data[entry] * beta[table.indices[entry]]
        for point in range(points.starts[group], points.starts[group + 1]):
            out[point] = eta
    for index in range(len(points.covariates)):
        coefficient = beta[table.n_columns + index]
        for point in range(len(out)):
            out[point] += coefficient * points.covariates[index, point]


@summing_kernel
def _cross(points: Points, terms: Array, out: Array) -> None:
    """out = Xᵀ terms."""
    table = points.table
    out[:] = 0.0
    for group in range(len(points.starts) - 1):
        total = 0.0
        for point in range(points.starts[group], points.starts[group + 1]):
            total += terms[point]
        for entry in range(table.indptr[group], table.indptr[group + 1]):
            out[table.indices[entry]] += table.data[entry] * total
    for index in range(len(points.covariates)):
        total = 0.0
        for point in range(len(terms)):
            total += terms[point] * points.covariates[index, point]
        out[table.n_columns + index] = total


@summing_kernel
def _gram(points: Points, weights: Array, out: Array) -> None:
    """The upper triangle of Xᵀ diag(weights) X."""
    table, covariates = points.table, points.covariates
    out[:] = 0.0
    for group in range(len(points.starts) - 1):
        start, stop = points.starts[group], points.starts[group + 1]
        first, last = table.indptr[group], table.indptr[group + 1]
        total = 0.0
        for point in range(start, stop):
            total += weights[point]
        for entry in range(first, last):
            for other in range(entry, last):
                product = table.data[entry] * table.data[other]
                out[table.indices[entry], table.indices[other]] += product * total
        for index in range(len(covariates)):
            total = 0.0
            for point in range(start, stop):
                total += weights[point] * covariates[index, point]
            for entry in range(first, last):
                out[table.indices[entry], table.n_columns + index] += table.data[entry] * total
    for index in range(len(covariates)):
        for other in range(index, len(covariates)):
            total = 0.0
            for point in range(len(weights)):
                total += weights[point] * covariates[index, point] * covariates[other, point]
            out[table.n_columns + index, table.n_columns + other] = total


@kernel
def _eliminate(matrix: Array, derivative: Array, differentiate: bool, diagonal: Array) -> float:
    """Gaussian elimination in place, passing over zeros and over columns that add nothing.

    If asked, carries `derivative` along and returns tr(matrix⁻¹ derivative).
    """
    size = len(matrix)
    for column in range(size):
        diagonal[column] = matrix[column, column]
    trace = 0.0
    for column in range(size):
        pivot = matrix[column, column]
        if not pivot > _ZERO_PIVOT * abs(diagonal[column]):
            matrix[column, column] = np.inf  # so that its coefficient does not move
            continue
        if differentiate:
            trace += derivative[column, column] / pivot
        for below in range(column + 1, size):
            ratio = matrix[column, below] / pivot
            if ratio == 0:
                continue
            for right in range(np.uint64(below), np.uint64(size)):
                matrix[below, right] -= ratio * matrix[column, right]
            if differentiate:
                change = (derivative[column, below] - ratio * derivative[column, column]) / pivot
                for right in range(np.uint64(below), np.uint64(size)):
                    derivative[below, right] -= (
                        ratio * derivative[column, right] + change * matrix[column, right]
                    )
    return trace


@kernel
def _substitute(matrix: Array, vector: Array) -> float:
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


@scalar_kernel
def _mean(eta: float, cells: float) -> float:
    return exp(eta if eta < 100.0 else 100.0) if (cells != 0) & (eta > -150.0) else 0.0


@kernel
def _fit_coefficients(points: Points, state: _State, phi: float, lowest: float) -> bool:
    """Newton's method from `state.beta`. Returns whether it converged.

    A point's curvature grows at most as fast as e^|Δη|. So a step that is shortened to about the
    logarithm of its largest Δη always gains, and the likelihood itself is never needed.
    """
    cells, counts, eta, mu, first, second, beta, step, matrix, derivative = state
    for _ in range(_MAX_STEPS):
        for point in range(len(mu)):
            shrink = 1 / (1 + phi * mu[point])
            first[point] = (counts[point] - cells[point] * mu[point]) * shrink
            second[point] = mu[point] * (cells[point] + phi * counts[point]) * shrink * shrink
        _gram(points, second, matrix)
        _eliminate(matrix, derivative, len(mu) < 0, step)
        _cross(points, first, step)
        decrement = _substitute(matrix, step)
        _predict(points, step, first)
        largest = np.int64(0)  # Non-negative floats order as their bits do, and those vectorise.
        for point in range(len(mu)):
            change = first[point]
            rises = (change > 0) & (eta[point] + change - points.offset[point] > lowest)
            steepens = (cells[point] != 0) & (rises | (phi * mu[point] > 1))
            largest = max(largest, np.float64(abs(change) if steepens else 0.0).view(np.int64))
        reach = np.int64(largest).view(np.float64)
        if not math.isfinite(reach + decrement):
            return False
        length = 1.0 if reach <= 1 else min(1 + math.log(reach), 5.0) / reach
        for column in range(len(beta)):
            beta[column] += length * step[column]
        for point in range(len(mu)):
            eta[point] += length * first[point]
            mu[point] = _mean(eta[point], cells[point])
        if decrement < 1e-9:
            return True
    return False


@summing_kernel
def _score(
    points: Points, state: _State, values: Array, weights: Array, phi: float
) -> tuple[float, float]:
    """The derivative of the Cox-Reid likelihood in φ with μ fixed, and about its curvature."""
    cells, counts, _, mu, first, second, _, step, matrix, derivative = state
    score = information = 0.0
    reduced = phi * values[-1] > 1e3
    for point in range(len(mu)):
        shrink = 1 / (1 + phi * mu[point])
        working = mu[point] * shrink
        per_count = shrink * (1 / phi) if reduced else -working
        score += cells[point] * mean_term(mu[point], phi) + counts[point] * per_count
        first[point] = cells[point] * working
        second[point] = cells[point] * working * working
        information += second[point]
    _gram(points, first, matrix)
    _gram(points, second, derivative)
    score += _COX_REID * _eliminate(matrix, derivative, len(mu) > 0, step)
    return score + count_term(values, weights, phi, reduced), information / 2


@kernel
def _estimate_phi(
    points: Points,
    state: _State,
    values: Array,
    weights: Array,
    phi: float,
    lowest: float,
    refit: bool,
) -> tuple[float, bool]:
    """The root of the score, by the secant method within a bracket, and whether it converged.

    With `refit` the coefficients follow φ, so that at the root both stand still.
    """
    low, high = 0.0, np.inf
    previous = previous_gap = np.nan
    # A likelihood that falls from the Poisson end means φ = 0, whatever it does further on.
    if _score(points, state, values, weights, np.float64(SMALLEST_PHI))[0] < 0:
        phi = 0.0
    phi = max(phi, SMALLEST_PHI)
    for _ in range(_MAX_STEPS):
        if refit:
            _fit_coefficients(points, state, phi, lowest)
        score, information = _score(points, state, values, weights, phi)
        if score <= 0 and phi == SMALLEST_PHI:
            return 0.0, True
        gap = score / information  # about the distance to the root
        low, high = (phi, high) if score > 0 else (low, phi)
        slope = (gap - previous_gap) / (phi - previous)
        if slope < 0:
            guess = phi - gap / slope
        else:
            guess = phi + gap if math.isnan(previous) else phi * (8.0 if score > 0 else 0.125)
        if abs(guess - phi) <= 1e-8 * phi or high - low <= 1e-8 * phi or low == LARGEST_PHI:
            return min(max(guess, low), high, LARGEST_PHI), True
        if not low < guess < high:
            guess = math.sqrt(low * high) if low > 0 else SMALLEST_PHI
        previous, previous_gap = phi, gap
        phi = min(max(guess, SMALLEST_PHI), LARGEST_PHI, max(30 * phi, 10.0))
    return phi, False


@kernel
def fit_genes(
    points: Points,
    counts: Array,
    present: Array,
    values: tuple[Array, Array, Array],
    task: int,
    phi: Array,
    coefficients: Array,
    scores: Array,
    outcome: Array,
) -> None:
    """Fit each row of `counts` (genes × points) on the groups in which it is `present`.

    `phi` and `coefficients` hold starting values, NaN for none, and receive the results.
    `values` is each gene's distribution of counts: its range of entries, their values and weights.
    """
    size, n_columns = counts.shape[1], coefficients.shape[1]
    work, matrices = np.empty((5, size)), np.empty((2, n_columns, n_columns))
    cells, eta, mu, step = work[0], work[1], work[2], np.empty(n_columns)
    exposure = np.empty(size)
    for point in range(size):
        exposure[point] = exp(points.offset[point])
    for gene in range(len(counts)):
        beta = coefficients[gene]
        state = _State(
            cells, counts[gene], eta, mu, work[3], work[4], beta, step, matrices[0], matrices[1]
        )
        total = expected = 0.0
        for group in range(len(points.starts) - 1):
            for point in range(points.starts[group], points.starts[group + 1]):
                cells[point] = points.cells[point] * present[gene, group]
                total += counts[gene, point]
                expected += cells[point] * exposure[point]
        log_rate = math.log(total / expected)
        if math.isnan(beta[0]):
            for column in range(n_columns):
                beta[column] = log_rate * points.constant[column]
        _predict(points, beta, eta)
        for point in range(size):
            eta[point] += points.offset[point]
            mu[point] = _mean(eta[point], cells[point])
        lowest = log_rate - _NEGLIGIBLE
        converged = _fit_coefficients(points, state, phi[gene], lowest)
        own = slice(values[0][gene, 0], values[0][gene, 1])
        if task == SCORE:
            scores[gene] = _score(points, state, values[1][own], values[2][own], phi[gene])[0]
        elif task != KEEP:
            refit = task == ESTIMATE_JOINTLY
            phi[gene], settled = _estimate_phi(
                points, state, values[1][own], values[2][own], phi[gene], lowest, refit
            )
            if refit:
                converged = _fit_coefficients(points, state, phi[gene], lowest)
            converged = converged and settled
        vanishing = 0
        for point in range(size):
            vanishing += (cells[point] != 0) & (eta[point] - points.offset[point] < lowest)
        outcome[gene] = SEPARATED if vanishing else CONVERGED if converged else NOT_CONVERGED
