"""Fitted means from linear predictors."""

import math

import numpy as np

from .compilation import Array, kernel, scalar_kernel
from .elementary import clamp, exp
from .sparse import SparseRows, row

_LARGEST_ETA = math.log(1e30)  # Within ± this, float32 holds the mean.


@scalar_kernel
def mean_of(eta: float) -> float:
    """The inverse link. Only η = −∞ gives 0: separation must not underflow to it."""
    return exp(clamp(eta, -_LARGEST_ETA, _LARGEST_ETA)) if eta > -np.inf else 0.0


@kernel
def to_means(eta: Array) -> None:
    """Apply the inverse link to a vector, in place."""
    for index in range(len(eta)):
        eta[index] = mean_of(eta[index])


@kernel
def fill_means(
    design: SparseRows,
    split: Array,
    size_factors: Array,
    coefficients: Array,
    slope: Array,
    out: Array,
) -> None:
    """μ = size factor^slope · exp(design · coefficients), and 0 in empty cells.

    `coefficients` is splits × columns × genes, `slope` splits × genes, and `out` cells × genes.
    """
    for cell in range(len(out)):
        eta = out[cell]
        if size_factors[cell] == 0:
            eta[:] = 0.0
            continue
        log_size, slopes = math.log(size_factors[cell]), slope[split[cell]]
        for gene in range(len(eta)):
            eta[gene] = slopes[gene] * log_size
        columns, values = row(design, cell)
        for entry in range(len(columns)):
            value, beta = values[entry], coefficients[split[cell], columns[entry]]
            for gene in range(len(eta)):
                eta[gene] += value * beta[gene]
        to_means(eta)
