"""Sums of residuals at a cost that follows the non-zeros.

With r₀ the residual that a zero would have, r = r₀ + (r − r₀). The first term depends on a cell
only through its stratum and depth. The second, the correction, is 0 wherever the count is.
"""

import math

import numpy as np

from . import residuals as entrywise
from .compilation import Array, allocating_kernel, kernel, scalar_kernel, summing_kernel
from .elementary import add_to_row, exp, log1p
from .likelihood import log_zero_probability
from .residuals import BlockParameters, ResidualSettings, clipped, pearson, read_settings, variance
from .sparse import SparseRows, row

# With r₀ the residual of a zero and V the variance: μ > 0, r₀, r₀² = μ²/V, P(y = 0) and αμ/V.
N_ZERO_TERMS = 5
N_CORRECTIONS = 4  # r − r₀, r² − r₀², y > 0 and y


@kernel
def _unclipped(genes: Array, y: Array, model: BlockParameters, cell: int, work: Array) -> None:
    """Write r and r₀ at one cell's stored entries into `work`, which first holds μ and φ."""
    residuals, zeros, size, split = work[0], work[1], model.scale[cell], model.phi_row[cell]
    means, settings = model.means[model.mean_row[cell]], read_settings(model.settings[cell])
    entrywise.gather(genes, size, means, model.phi[split], residuals, zeros)
    if len(model.slope):
        log_size, slopes = math.log(size if size > 0 else 1.0), model.slope[split]
        for entry in range(len(genes)):
            residuals[entry] = means[genes[entry]] + slopes[genes[entry]] * log_size
        for entry in range(len(genes)):
            residuals[entry] = entrywise.mean_of(residuals[entry]) * (size > 0)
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
    counts: SparseRows,
    model: BlockParameters,
    work: Array,
    tighter: Array,
    sums: Array,
    changes: Array,
) -> int:
    """Add what the non-zeros change in Σr, Σr², Σy and Σy² to `sums`, splits × genes × 4.

    `changes`, splits × genes × 2, gains what the `tighter` clip of each split would add to the
    first two. Returns how many more of the r than of the r₀ were clipped.
    """
    residuals, zeros = work[0], work[1]
    n_clipped = 0
    for cell in range(len(model.scale)):
        genes, values = row(counts, cell)
        _unclipped(genes, values, model, cell, work)
        split = model.phi_row[cell]
        clip, tight, target = read_settings(model.settings[cell]).clip, tighter[split], sums[split]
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
def fill_nonzero_corrections(
    counts: SparseRows, model: BlockParameters, work: Array, out: Array
) -> None:
    """r − r₀ at every stored entry."""
    residuals, zeros = work[0], work[1]
    for cell in range(len(model.scale)):
        genes, values = row(counts, cell)
        _unclipped(genes, values, model, cell, work)
        clip = read_settings(model.settings[cell]).clip
        line = out[counts.indptr[cell] :]
        for entry in range(len(genes)):
            line[entry] = _corrections(residuals[entry], zeros[entry], clip)[0]


@scalar_kernel
def _mean_at(depth: float, rate: float, slope: float, is_sloped: bool) -> float:
    return entrywise.mean_of(rate + slope * depth) if is_sloped else rate * depth


@scalar_kernel
def _limits_reached(mu: float, phi: float, settings: ResidualSettings) -> int:
    """One bit for the floor, and one for the clip."""
    floored = variance(mu, phi, settings.amplification) <= settings.floor
    return 2 * floored + (pearson(0.0, mu, phi, settings) <= -settings.clip)


@summing_kernel
def add_zero_sums(cells: Array, nodes: Array, model: BlockParameters, sums: Array) -> float:
    """Add Σr₀ and Σr₀² over cells of similar depth to `sums[gene]`. Returns the number clipped.

    `cells` and `nodes` each have a row of ascending depths and one of weights. The nodes
    stand for the cells, except for genes whose floor or clip sets in among them: those have a kink.
    `model` is that of any one of the cells. If it has slopes, depths are logarithms.
    """
    settings, is_sloped, n_clipped = read_settings(model.settings[0]), len(model.slope) > 0, 0.0
    for gene in range(len(sums)):
        rate, phi = model.means[model.mean_row[0], gene], model.phi[model.phi_row[0], gene]
        slope = model.slope[model.phi_row[0], gene] if is_sloped else 1.0
        low = _limits_reached(_mean_at(cells[0, 0], rate, slope, is_sloped), phi, settings)
        high = _limits_reached(_mean_at(cells[0, -1], rate, slope, is_sloped), phi, settings)
        is_smooth = low == high and abs(slope) <= entrywise.STEEP_SLOPE
        points = nodes if is_smooth and nodes.size < cells.size else cells
        depths, weights, first, second = points[0], points[1], 0.0, 0.0
        for point in range(len(depths)):
            value = pearson(0.0, _mean_at(depths[point], rate, slope, is_sloped), phi, settings)
            n_clipped += weights[point] if value <= -settings.clip else 0.0
            value = clipped(value, settings.clip)
            first, second = first + weights[point] * value, second + weights[point] * value * value
        sums[gene, 0] += first
        sums[gene, 1] += second
    return n_clipped


@scalar_kernel
def saturated_likelihood(y: float, size: float, binomial: bool) -> float:
    """The log-likelihood of y at the mean y, up to terms that cancel in a deviance."""
    if y == 0:
        return 0.0
    rest = (size - y) * log1p(y / (size - y)) if binomial and y < size else 0.0
    return y * math.log(y / size) - rest


@allocating_kernel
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


@allocating_kernel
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
    counts: SparseRows,
    model: BlockParameters,
    work: Array,
    informative: Array,
    by_gene: Array,
    by_cell: Array,
) -> None:
    """Sum the corrections that the non-zeros make.

    `by_gene`, genes × corrections, gains their sums. `by_cell`, cells × corrections, is set to
    their sums over the genes where `informative` is 1.
    """
    residuals, zeros = work[0], work[1]
    for cell in range(len(by_cell)):
        genes, values = row(counts, cell)
        _unclipped(genes, values, model, cell, work)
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
