"""Sums of residuals at a cost that follows the non-zeros.

With r₀ the residual that a zero would have, r = r₀ + (r − r₀). The first term depends on a cell
only through its stratum and depth. The second, the correction, is 0 wherever the count is.
"""

import math
from typing import NamedTuple

import numpy as np

from . import residuals as entrywise
from .compilation import Array, kernel, scalar_kernel, summing_kernel
from .elementary import add_to_row, exp, log1p
from .likelihood import log_zero_probability
from .residuals import BlockParameters, ResidualSettings, clipped, pearson, read_settings, variance
from .sparse import SparseRows, row

# With r₀ the residual of a zero and V the variance: μ > 0, r₀, r₀² = μ²/V, P(y = 0) and αμ/V.
N_ZERO_TERMS = 5
N_CORRECTIONS = 4  # r − r₀, r² − r₀², y > 0 and y


class StrataParameters(NamedTuple):
    """μ = rate · size factor or, if `slope` has rows, exp(log rate + slope · ln size factor)."""

    size_factors: Array  # cells
    stratum: Array  # cells
    split: Array  # strata
    rates: Array  # strata × genes
    log_rates: Array  # strata × genes
    slope: Array  # splits × genes
    phi: Array  # splits × genes
    settings: Array  # splits × the fields of ResidualSettings


@kernel
def unclipped_residuals(
    genes: Array, y: Array, model: StrataParameters, cell: int, residuals: Array, zeros: Array
) -> None:
    """r and r₀ at one cell's stored entries. The outputs first hold μ and φ."""
    size, stratum = model.size_factors[cell], model.stratum[cell]
    split = model.split[stratum]
    entrywise.gather(genes, size, model.rates[stratum], model.phi[split], residuals, zeros)
    if len(model.slope) and size > 0:
        log_size, log_rates, slopes = math.log(size), model.log_rates[stratum], model.slope[split]
        for entry in range(len(genes)):
            residuals[entry] = log_rates[genes[entry]] + slopes[genes[entry]] * log_size
        entrywise.to_means(residuals[: len(genes)])
    settings = read_settings(model.settings[split])
    for entry in range(len(y)):
        mu = residuals[entry]
        # `pearson` at y and at 0, sharing one square root.
        per_count = (mu > 0) / entrywise.standard_deviation(mu, zeros[entry], settings)
        residuals[entry], zeros[entry] = (y[entry] - mu) * per_count, -mu * per_count


@scalar_kernel
def _corrections(residual: float, zero: float, clip: float) -> tuple[float, float]:
    """r − r₀ and r² − r₀²."""
    residual, zero = clipped(residual, clip), clipped(zero, clip)
    return residual - zero, (residual - zero) * (residual + zero)


@kernel
def add_nonzero_corrections(
    counts: SparseRows, model: StrataParameters, tighter: Array, sums: Array, changes: Array
) -> int:
    """Add what the non-zeros change in Σr, Σr², Σy and Σy² to `sums`, splits × genes × 4.

    `changes`, splits × genes × 2, gains what the `tighter` clip of each split would add to the
    first two. Returns how many more of the r than of the r₀ were clipped.
    """
    residuals, zeros = np.empty(counts.n_columns), np.empty(counts.n_columns)
    n_clipped = 0
    for cell in range(len(model.stratum)):
        genes, values = row(counts, cell)
        unclipped_residuals(genes, values, model, cell, residuals, zeros)
        split = model.split[model.stratum[cell]]
        clip, tight, target = read_settings(model.settings[split]).clip, tighter[split], sums[split]
        n_beyond = 0
        for entry in range(len(genes)):
            n_beyond += (residuals[entry] >= tight) | (zeros[entry] <= -tight)
        for entry in range(len(genes) if n_beyond else 0):  # Most cells have none.
            residual, zero = residuals[entry], zeros[entry]
            if residual >= tight or zero <= -tight:
                wide = _corrections(residual, zero, clip)
                narrow = _corrections(residual, zero, tight)
                changes[split, genes[entry], 0] += narrow[0] - wide[0]
                changes[split, genes[entry], 1] += narrow[1] - wide[1]
                n_clipped += int(abs(residual) >= clip) - int(zero <= -clip)
        for entry in range(len(genes)):
            residuals[entry], zeros[entry] = _corrections(residuals[entry], zeros[entry], clip)
        for entry in range(len(genes)):
            y = np.float64(values[entry])
            add_to_row(target, genes[entry], (residuals[entry], zeros[entry], y, y * y))
    return n_clipped


@kernel
def fill_nonzero_corrections(counts: SparseRows, model: StrataParameters, out: Array) -> None:
    """r − r₀ at every stored entry."""
    residuals, zeros = np.empty(counts.n_columns), np.empty(counts.n_columns)
    for cell in range(len(model.stratum)):
        genes, values = row(counts, cell)
        unclipped_residuals(genes, values, model, cell, residuals, zeros)
        clip = read_settings(model.settings[model.split[model.stratum[cell]]]).clip
        line = out[counts.indptr[cell] :]
        for entry in range(len(genes)):
            line[entry] = _corrections(residuals[entry], zeros[entry], clip)[0]


@summing_kernel
def _sum_zeros(
    mu: Array, weights: Array, phi: float, settings: ResidualSettings
) -> tuple[float, float, float]:
    first = second = n_clipped = 0.0
    for point in range(len(mu)):
        value = pearson(0.0, mu[point], phi, settings)
        n_clipped += weights[point] if value <= -settings.clip else 0.0
        value = clipped(value, settings.clip)
        first += weights[point] * value
        second += weights[point] * value * value
    return first, second, n_clipped


@scalar_kernel
def _limits_reached(mu: float, phi: float, settings: ResidualSettings) -> int:
    """One bit for the floor, and one for the clip."""
    floored = variance(mu, phi, settings.amplification) <= settings.floor
    return 2 * floored + (pearson(0.0, mu, phi, settings) <= -settings.clip)


@kernel
def add_zero_sums(
    depths: Array,
    nodes: Array,
    node_weights: Array,
    rates: Array,
    slopes: Array,
    phi: Array,
    split_settings: Array,
    sums: Array,
) -> float:
    """Add Σr₀ and Σr₀² over cells of similar depth to `sums[gene]`. Returns the number clipped.

    A few weighted nodes stand for the cells, except for genes whose floor or clip sets in among
    them: those have a kink, and take the cells one by one. `rates`, `slopes` and `phi` are per
    gene. If there are `slopes`, then `depths`, `nodes` and `rates` are logarithms.
    """
    settings = read_settings(split_settings)
    low = high = depths[0]
    for depth in depths:  # An array's own min and max take long to compile.
        low, high = depth if depth < low else low, depth if depth > high else high
    ones, work = np.ones(len(depths)), np.empty(max(len(depths), len(nodes)))
    n_clipped = 0.0
    for gene in range(len(rates)):
        rate, slope = rates[gene], slopes[gene] if len(slopes) else 1.0
        if len(slopes):
            at_low, at_high = (
                entrywise.mean_of(rate + slope * low),
                entrywise.mean_of(rate + slope * high),
            )
        else:
            at_low, at_high = rate * low, rate * high
        if at_high == 0:
            continue
        smooth = (
            len(nodes) < len(depths)
            and abs(slope) <= entrywise.STEEP_SLOPE
            and _limits_reached(at_low, phi[gene], settings)
            == _limits_reached(at_high, phi[gene], settings)
        )
        points, weights = (nodes, node_weights) if smooth else (depths, ones)
        mu = work[: len(points)]
        if len(slopes):
            for point in range(len(mu)):
                mu[point] = rate + slope * points[point]
            entrywise.to_means(mu)
        else:
            for point in range(len(mu)):
                mu[point] = rate * points[point]
        first, second, beyond = _sum_zeros(mu, weights, phi[gene], settings)
        sums[gene, 0] += first
        sums[gene, 1] += second
        n_clipped += beyond
    return n_clipped


@scalar_kernel
def saturated_likelihood(y: float, size: float, binomial: bool) -> float:
    """The log-likelihood of y at the mean y, up to terms that cancel in a deviance."""
    if y == 0:
        return 0.0
    rest = (size - y) * log1p(y / (size - y)) if binomial and y < size else 0.0
    return y * math.log(y / size) - rest


@kernel
def add_saturated_likelihoods(
    counts: SparseRows, size_factors: Array, group: Array, binomial: bool, sums: Array
) -> None:
    """Add it and the count to `sums`, groups × genes × 2."""
    of_small_counts = np.empty(4)
    for cell in range(len(group)):
        size = size_factors[cell]
        if size == 0:
            continue
        for count in range(len(of_small_counts)):  # They are most entries, and logarithms are slow.
            of_small_counts[count] = saturated_likelihood(np.float64(count), size, binomial)
        genes, values = row(counts, cell)
        target = sums[group[cell]]
        for entry in range(len(genes)):
            y = np.float64(values[entry])
            if y < len(of_small_counts) and y == np.floor(y):
                term = of_small_counts[np.uint32(y)]
            else:
                term = saturated_likelihood(y, size, binomial)
            add_to_row(target, genes[entry], (term, y))


@kernel
def add_deviances(sums: Array, size: float, binomial: bool, out: Array) -> None:
    """Add the deviance of one rate for a group, from its `sums` and its total `size`."""
    for gene in range(len(out)):
        out[gene] += 2 * (sums[gene, 0] - saturated_likelihood(sums[gene, 1], size, binomial))


@summing_kernel
def _add_term(values: Array, weight: float, informative: Array, by_gene: Array) -> float:
    total = 0.0
    for gene in range(len(values)):
        by_gene[gene] += weight * values[gene]
        total += informative[gene] * values[gene]
    return total


@kernel
def add_zero_terms(
    model: BlockParameters, weights: Array, informative: Array, by_gene: Array, by_cell: Array
) -> None:
    """Sum the zero terms of real or imagined cells.

    `by_gene`, terms × genes, gains their sums under the cells' `weights`. `by_cell`, cells × terms,
    is set to their sums over the genes where `informative` is 1.
    """
    terms = np.empty(by_gene.shape)
    observed, first, second, zeros, sampling = terms[0], terms[1], terms[2], terms[3], terms[4]
    for cell in range(len(weights)):
        scale, means = model.scale[cell], model.means[model.mean_row[cell]]
        phi, settings = model.phi[model.phi_row[cell]], read_settings(model.settings[cell])
        for gene in range(len(means)):
            mu = scale * means[gene]
            zeros[gene] = (mu > 0) * exp(
                log_zero_probability(mu, phi[gene], settings.amplification)
            )
        for gene in range(len(means)):
            mu = scale * means[gene]
            per_count = (mu > 0) / entrywise.standard_deviation(mu, phi[gene], settings)
            observed[gene], first[gene] = mu > 0, -mu * per_count
            second[gene] = (mu * per_count) ** 2
            sampling[gene] = variance(mu, 0.0, settings.amplification) * per_count * per_count
        for term in range(N_ZERO_TERMS):
            by_cell[cell, term] = _add_term(terms[term], weights[cell], informative, by_gene[term])


@kernel
def add_corrections(
    counts: SparseRows, model: StrataParameters, informative: Array, by_gene: Array, by_cell: Array
) -> None:
    """Sum the corrections that the non-zeros make.

    `by_gene`, genes × corrections, gains their sums. `by_cell`, cells × corrections, is set to
    their sums over the genes where `informative` is 1.
    """
    residuals, zeros = np.empty(counts.n_columns), np.empty(counts.n_columns)
    for cell in range(len(by_cell)):
        genes, values = row(counts, cell)
        unclipped_residuals(genes, values, model, cell, residuals, zeros)
        total = squares = detected = depth = 0.0
        for entry in range(len(genes)):
            y, weight = np.float64(values[entry]), informative[genes[entry]]
            first = residuals[entry] - zeros[entry]
            second, found = first * (residuals[entry] + zeros[entry]), np.float64(first > 0)
            add_to_row(by_gene, genes[entry], (first, second, found, y))
            total, squares = total + weight * first, squares + weight * second
            detected, depth = detected + weight * found, depth + weight * y
        by_cell[cell, 0], by_cell[cell, 1] = total, squares
        by_cell[cell, 2], by_cell[cell, 3] = detected, depth
