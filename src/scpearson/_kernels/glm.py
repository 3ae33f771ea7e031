"""Negative-binomial regressions, and their Cox-Reid dispersions.

The data are weighted points. A point is either a cell, or an interpolation node that stands for
many cells; the solver cannot tell the difference.

`fit_genes` holds all the loops, and calls only kernels that call no others. A kernel in between
would count references to all its arrays on each call, which takes as long as a small fit.
"""

import math
from typing import NamedTuple

import numpy as np

from .compilation import Array, allocating_kernel, kernel, scalar_kernel, summing_kernel
from .least_squares import DesignRows, cross, eliminate, gram, predict, substitute
from .likelihood import count_term, mean_term
from .products import dot
from .residuals import mean_of
from .sparse import SparseRows

# What to do once the coefficients are fitted at the given φ: nothing; evaluate the score for φ;
# estimate φ at those means; or estimate φ and the coefficients in turn until convergence.
KEEP_PHI, SCORE_PHI, ESTIMATE_ONCE, ESTIMATE_JOINTLY = range(4)
CONVERGED, SEPARATED, NOT_CONVERGED = range(3)

SMALLEST_PHI, LARGEST_PHI = 1e-8, 1e8
_COX_REID = 0.99 / 2
_MAX_STEPS = 400
_LAST_STEP = 1e-4  # A Newton step that moves no η by more than this leaves an error under 1e-8.
_NEAR_STEP = 0.3  # After one as short as this, the score for φ is worth a look.
_NEGLIGIBLE = 16.0  # A rate this far below the gene's mean, in logs, is as good as zero.
_ZERO_TOTAL = 0.1  # stands in for a total of 0 in the starting values


class Points(NamedTuple):
    """What all genes share. Each row of X has as many points, which differ only in size factor."""

    x: DesignRows
    levels: SparseRows  # groups × factor levels
    offset: Array  # per row: ln of its largest size factor
    exposure: Array  # per row: the sum of its cells' size factors
    row_cells: Array  # per row: the sum of `n_cells`
    relative_size: Array  # per point, row after row: its size factor over the largest
    n_cells: Array  # per point: how many cells it stands for; a node's weight may be negative


class Distribution(NamedTuple):
    """Each gene's non-zero counts, as weighted values that stand for them in a smooth sum."""

    ranges: Array  # genes × 2: the start and the stop of its entries
    values: Array  # per entry
    weights: Array  # per entry


class Solution(NamedTuple):
    """A row for each gene."""

    phi: Array
    coefficients: Array  # × columns of X
    outcome: Array  # int8
    absent: Array  # × factor levels, bool
    df_resid: Array
    # From the last evaluation of the score for φ, which is next to the root if there is one:
    phi_score: Array  # the derivative of the Cox-Reid likelihood
    weight_sums: Array  # × 3: the sums over cells of 1, w and w², where w = μ / (1 + φμ)


class _Search(NamedTuple):
    """The state of the secant method for φ."""

    low: float
    high: float
    previous: float
    previous_gap: float


@kernel
def _start(
    points: Points, counts: Array, absent: Array, eta: Array, weights: Array, terms: Array
) -> float:
    """Find the levels that a gene is `absent` from, and return ln(its rate in the others).

    Per row, `eta` gets −∞ in those levels and else 0, and `weights` and `terms` pose a regression
    of the groups' log rates. For a Poisson model with one factor that is already the answer.
    """
    starts, levels = points.x.starts, points.levels
    per_row = np.uint64(len(counts) // len(eta))
    for level in range(len(absent)):
        absent[level] = True
    for group in range(len(starts) - 1):
        total = 0.0
        for point in range(starts[group] * per_row, starts[group + 1] * per_row):
            total += counts[point]
        terms[starts[group]] = total  # until the next loop
        for entry in range(levels.indptr[group], levels.indptr[group + 1]):
            absent[levels.indices[entry]] &= total == 0
    gene_total = gene_exposure = 0.0
    for group in range(len(starts) - 1):
        total, exposure, present = terms[starts[group]], 0.0, True
        for entry in range(levels.indptr[group], levels.indptr[group + 1]):
            present &= not absent[levels.indices[entry]]
        for row in range(starts[group], starts[group + 1]):
            exposure += points.exposure[row]
        rate = (total or _ZERO_TOTAL) / exposure
        log_rate = math.log(rate)
        for row in range(starts[group], starts[group + 1]):
            eta[row] = 0.0 if present else -np.inf
            weights[row] = points.exposure[row] * rate * present
            terms[row] = weights[row] * log_rate
        gene_total, gene_exposure = gene_total + total, gene_exposure + exposure * present
    return math.log(gene_total / gene_exposure)


@scalar_kernel
def _newton_terms_at(n_cells: float, y: float, mu: float, phi: float) -> tuple[float, float]:
    inverse_scale = 1 / (1 + phi * mu)
    weight = mu * (n_cells + phi * y) * inverse_scale * inverse_scale
    return (y - n_cells * mu) * inverse_scale, weight


@summing_kernel
def _newton_terms(
    n_cells: Array, size: Array, counts: Array, mu: Array, phi: float, score: Array, weights: Array
) -> None:
    """Per row, the first derivative of the likelihood in η, and minus the second.

    The first three arrays are per point, and `size` is relative. The others are per row.
    """
    per_row = np.uint64(len(counts) // len(mu))
    if per_row == 1:  # Then it is the loop over rows that must vectorise.
        for row in range(len(mu)):
            score[row], weights[row] = _newton_terms_at(n_cells[row], counts[row], mu[row], phi)
        return
    for row in range(np.uint64(len(mu))):
        row_score = row_weight = 0.0
        for point in range(row * per_row, row * per_row + per_row):
            own = _newton_terms_at(n_cells[point], counts[point], mu[row] * size[point], phi)
            row_score, row_weight = row_score + own[0], row_weight + own[1]
        score[row], weights[row] = row_score, row_weight


@scalar_kernel
def _phi_terms_at(
    n_cells: float, y: float, mu: float, phi: float, reduced: bool
) -> tuple[float, float, float]:
    inverse_scale = 1 / (1 + phi * mu)
    weight = mu * inverse_scale
    per_count = inverse_scale * (1 / phi) if reduced else -weight
    return n_cells * mean_term(mu, phi) + y * per_count, n_cells * weight, n_cells * weight * weight


@summing_kernel
def _phi_terms(
    n_cells: Array,
    size: Array,
    counts: Array,
    mu: Array,
    phi: float,
    reduced: bool,
    weights: Array,
    squares: Array,
) -> float:
    """The part of the score for φ that depends on μ, and per row Σw and Σw², as above."""
    score, per_row = 0.0, np.uint64(len(counts) // len(mu))
    if per_row == 1:
        for row in range(len(mu)):
            own = _phi_terms_at(n_cells[row], counts[row], mu[row], phi, reduced)
            score, weights[row], squares[row] = score + own[0], own[1], own[2]
        return score
    for row in range(np.uint64(len(mu))):
        weight = square = 0.0
        for point in range(row * per_row, row * per_row + per_row):
            own = _phi_terms_at(n_cells[point], counts[point], mu[row] * size[point], phi, reduced)
            score, weight, square = score + own[0], weight + own[1], square + own[2]
        weights[row], squares[row] = weight, square
    return score


@scalar_kernel
def _magnitude(value: float) -> int:
    """The bits of |value|. They order as it does, NaN last, and their maximum vectorises."""
    return int(np.float64(abs(value)).view(np.int64))


@kernel
def _step_length(
    eta: Array, mu: Array, change: Array, phi: float, negligible: float
) -> tuple[float, float]:
    """How much to take of a Newton step that would `change` η, and its largest change.

    A point's curvature grows at most as fast as e^|Δη|. So a step that is shortened to about the
    logarithm of its largest Δη always gains, and the likelihood itself is never needed. Rows
    whose curvature only falls, or whose η stays `negligible`, need not shorten it.
    """
    largest = steepest = 0
    for row in range(len(mu)):
        own = change[row] if mu[row] > 0 else 0.0
        steepens = ((own > 0) & (eta[row] + own > negligible)) | (phi * mu[row] > 1)
        largest = max(largest, _magnitude(own))
        steepest = max(steepest, _magnitude(own if steepens else 0.0))
    reach = np.int64(steepest).view(np.float64)
    length = 1.0 if reach <= 1 else min(1 + math.log(reach), 5.0) / reach
    return length, np.int64(largest).view(np.float64)


@kernel
def _move(eta: Array, change: Array, length: float, offset: Array, mu: Array) -> None:
    for row in range(len(eta)):
        eta[row] += length * change[row]
        mu[row] = mean_of(eta[row] + offset[row])


@kernel
def _secant_step(search: _Search, phi: float, gap: float) -> tuple[_Search, float, bool]:
    """The next φ, and whether it is the root. `gap` is the step that Fisher scoring would take.

    A likelihood that falls from the Poisson end means φ = 0, whatever it does further on.
    """
    if gap <= 0 and phi == SMALLEST_PHI:
        return search, 0.0, True
    low, high = (phi, search.high) if gap > 0 else (search.low, phi)
    last_step = phi - search.previous
    slope = (gap - search.previous_gap) / last_step
    if slope < 0:
        guess = phi - gap / slope
        # The method's relative error is about the product of its last two relative steps.
        error = abs(guess - phi) * min(max(abs(last_step), abs(guess - phi)) / phi, 1.0)
    else:
        guess = phi + gap if math.isnan(last_step) else phi * (8.0 if gap > 0 else 0.125)
        error = abs(guess - phi)
    done = min(error, high - low) <= 1e-9 * phi or low == LARGEST_PHI
    if done:
        guess = min(max(guess, low), high)
    elif not low < guess < high:
        guess = math.sqrt(low * high) if low > 0 else SMALLEST_PHI
    guess = min(max(guess, SMALLEST_PHI), LARGEST_PHI, max(30 * phi, 10.0))
    return _Search(low, high, phi, gap), guess, done


@summing_kernel
def _census(points: Points, eta: Array, negligible: float) -> tuple[float, bool]:
    """The number of cells in the levels that have the gene, and whether a mean there vanishes."""
    n_cells, n_vanishing = 0.0, 0
    for row in range(len(eta)):
        n_cells += points.row_cells[row] if eta[row] > -np.inf else 0.0
        n_vanishing += (eta[row] > -np.inf) & (eta[row] < negligible)
    return np.rint(n_cells), n_vanishing > 0


@allocating_kernel
def fit_genes(
    points: Points, counts: Array, distribution: Distribution, task: int, solution: Solution
) -> None:
    """Fit each row of `counts`, genes × points, none of them all zero.

    `solution` holds φ and starting coefficients, NaN for none, and receives the results.
    """
    x, _, offset, _, _, size, n_cells = points
    n_columns = solution.coefficients.shape[1]
    per_row, matrices = np.empty((4, len(offset))), np.empty((2, n_columns, n_columns))
    eta, mu, weights, terms = per_row[0], per_row[1], per_row[2], per_row[3]  # η has no offset.
    information, derivative, no_derivative = matrices[0], matrices[1], matrices[1, :0]
    step, ones = np.empty(n_columns), np.ones(len(offset))
    for gene in range(len(counts)):
        y, beta, phi = counts[gene], solution.coefficients[gene], solution.phi[gene]
        own = slice(distribution.ranges[gene, 0], distribution.ranges[gene, 1])
        values, frequencies = distribution.values[own], distribution.weights[own]
        negligible = _start(points, y, solution.absent[gene], eta, weights, terms) - _NEGLIGIBLE
        if math.isnan(beta[0]):
            gram(x, weights, information)
            eliminate(information, no_derivative, step)
            cross(x, terms, beta)
            substitute(information, beta)
        predict(x, beta, terms)
        _move(eta, terms, np.float64(1), offset, mu)

        search, phi_is_final = _Search(0.0, np.inf, np.nan, np.nan), task == KEEP_PHI
        converged, largest, score, total_weight, total_square = False, np.inf, 0.0, 0.0, 0.0
        for _ in range(_MAX_STEPS):
            if not (converged and task == ESTIMATE_ONCE):  # One step of Newton's method for β.
                _newton_terms(n_cells, size, y, mu, phi, terms, weights)
                gram(x, weights, information)
                eliminate(information, no_derivative, step)
                cross(x, terms, step)
                decrement = substitute(information, step)
                predict(x, step, terms)
                length, largest = _step_length(eta, mu, terms, phi, negligible)
                if not math.isfinite(largest + decrement):
                    converged = False
                    break
                for column in range(n_columns):
                    beta[column] += length * step[column]
                _move(eta, terms, length, offset, mu)
                # Under separation the steps stay large, but gain nothing.
                converged = largest < _LAST_STEP or decrement < 1e-9
                if converged and task == ESTIMATE_ONCE:
                    phi = 0.0  # where every search starts
            if converged and phi_is_final:
                break
            if phi_is_final or not (
                converged or (task == ESTIMATE_JOINTLY and largest < _NEAR_STEP)
            ):
                continue

            phi = max(phi, SMALLEST_PHI)
            reduced = phi * values[-1] > 1e3  # See `count_term`.
            score = _phi_terms(n_cells, size, y, mu, phi, reduced, weights, terms)
            score += count_term(values, frequencies, phi, reduced)
            gram(x, weights, information)
            gram(x, terms, derivative)
            score += _COX_REID * eliminate(information, derivative, step)
            total_weight, total_square = dot(weights, ones), dot(terms, ones)
            gap = score / (total_square / 2)
            if task == SCORE_PHI:
                break
            # η is off by about largest² / 2. That may neither decide the sign, nor shift the root.
            following = _secant_step(search, phi, gap)
            if converged or (abs(gap) > 4 * largest**2 * (1 + phi) and not following[2]):
                search, phi, phi_is_final = following
        else:
            converged = False

        n_present, separated = _census(points, eta, negligible)
        outcome = CONVERGED if converged else NOT_CONVERGED
        solution.outcome[gene], solution.phi[gene] = SEPARATED if separated else outcome, phi
        solution.phi_score[gene], solution.df_resid[gene] = score, n_present
        for column in range(n_columns):
            solution.df_resid[gene] -= information[column, column] < np.inf
        sums = solution.weight_sums
        sums[gene, 0], sums[gene, 1], sums[gene, 2] = n_present, total_weight, total_square
