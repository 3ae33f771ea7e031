"""Fitted means as dense rows: computed from coefficients, or checked when supplied."""

import math

import numpy as np

from .compilation import Array, kernel, scalar_kernel, summing_kernel
from .counts import LARGEST
from .elementary import clamp, exp
from .sparse import SparseRows, row

LEAST_MEAN = 1e-30
_LOWEST, _HIGHEST = math.log(LEAST_MEAN), math.log(LARGEST)


@scalar_kernel
def mean_of(eta: float) -> float:
    """The inverse link. Only η = −∞ gives 0: separation must not underflow to it."""
    return exp(clamp(eta, _LOWEST, _HIGHEST)) if eta > -np.inf else 0.0


@kernel
def fill_means(
    design: SparseRows, split: Array, size: Array, coefficients: Array, slope: Array, out: Array
) -> None:
    """μ = size^slope · exp(design · coefficients), and 0 in empty cells."""
    for cell in range(len(out)):
        eta = out[cell]
        if size[cell] == 0:
            eta[:] = 0.0
            continue
        log_size, slopes = math.log(size[cell]), slope[split[cell]]
        for gene in range(len(eta)):
            eta[gene] = slopes[gene] * log_size
        columns, values = row(design, cell)
        for entry in range(len(columns)):
            value, beta = values[entry], coefficients[split[cell], columns[entry]]
            for gene in range(len(eta)):
                eta[gene] += value * beta[gene]
        for gene in range(len(eta)):
            eta[gene] = mean_of(eta[gene])


@summing_kernel
def inspect_means(counts: SparseRows, means: Array, cell_totals: Array, zeros: Array) -> int:
    """Total each row and count each gene's zeros. Returns the number of impossible means."""
    faults = 0
    for cell in range(len(means)):
        line = means[cell]
        total = 0.0
        valid = np.int32(0)
        for gene in range(len(line)):
            mean = line[gene]
            total += mean
            zeros[gene] += np.uint32(mean == 0)
            valid = np.int32(valid + np.int32((mean >= 0) & (mean <= np.float32(LARGEST))))
        cell_totals[cell] = total
        faults += len(line) - int(valid)
        genes, values = row(counts, cell)
        for entry in range(len(genes)):
            if line[genes[entry]] == 0:
                faults += values[entry] > 0
    return faults
