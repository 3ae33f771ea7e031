"""The sums behind a check of fit, for each gene and for each cell.

As in `nonzeros`, every entry first counts as a zero, and the non-zeros then correct that.
"""

import numpy as np

from .compilation import Array, kernel, summing_kernel
from .elementary import add_to_row, exp
from .nonzeros import StrataParameters, unclipped_residuals
from .probabilities import log_zero_probability
from .residuals import BlockParameters, read_settings, standard_deviation, variance
from .sparse import SparseRows, row

# With r₀ the residual of a zero and V the variance: μ > 0, r₀, r₀² = μ²/V, P(y = 0) and αμ/V.
N_ZERO_TERMS = 5
N_CORRECTIONS = 4  # r − r₀, r² − r₀², y > 0 and y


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
            per_count = (mu > 0) / standard_deviation(mu, phi[gene], settings)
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
