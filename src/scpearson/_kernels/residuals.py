"""The Pearson residual, and the loops that write it for every entry.

Most counts are zero. So each loop first treats every entry as a zero, which needs no counts and
no branches, and then patches the non-zeros.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from .compilation import Array, allocating_kernel, kernel, scalar_kernel
from .elementary import clamp, exp
from .sparse import SparseRows, compress, row

# The least variance in each precision, so that μ = y = 0 gives r = 0.
_TINY_SINGLE, _TINY_DOUBLE = 1e-37, 1e-300
STEEP_SLOPE = 4.0  # Beyond this power of depth, interpolation in log depth loses accuracy.
_LARGEST_ETA = math.log(1e30)  # Within ± this, float32 holds the mean.


class ResidualSettings(NamedTuple):
    """What a residual needs besides y, μ and φ. All genes of a cell share it."""

    amplification: float
    floor: float
    clip: float


class BlockParameters(NamedTuple):
    """A model for a block of cells: μ = scale[cell] · means[mean_row[cell]]."""

    scale: Array  # cells
    means: Array  # distinct rows × genes
    mean_row: Array  # cells
    phi: Array  # distinct rows × genes
    phi_row: Array  # cells
    settings: Array  # cells × the fields of ResidualSettings
    # Rows as in `phi`, or none. With any, `means` holds logarithms and μ = e^mean · scale^slope.
    # Only the kernels for non-zeros take those.
    slope: Array


@register_jitable
def variance(mu: Any, phi: Any, amplification: Any) -> Any:
    """The variance function, for numbers in kernels and for arrays outside them."""
    return amplification * mu + phi * mu * mu


@scalar_kernel
def standard_deviation(mu: float, phi: float, settings: ResidualSettings) -> float:
    value = variance(mu, phi, settings.amplification)
    return np.sqrt(value if value > settings.floor else settings.floor)


@scalar_kernel
def pearson(y: float, mu: float, phi: float, settings: ResidualSettings) -> float:
    return (y - mu) / standard_deviation(mu, phi, settings)


@scalar_kernel
def clipped(residual: float, clip: float) -> float:
    return clamp(residual, -clip, clip)


@scalar_kernel
def read_settings(values: Array) -> ResidualSettings:
    floor = values[1] if values[1] > _TINY_DOUBLE else _TINY_DOUBLE
    return ResidualSettings(values[0], floor, values[2])


@kernel
def _add_moments(values: Array, sums: Array) -> None:
    """Add Σr and Σr² over rows, four at a time: the float64 sums are the larger traffic."""
    first, second = sums[0], sums[1]
    if len(values) == 4:
        for gene in range(len(first)):
            a, b = np.float64(values[0, gene]), np.float64(values[1, gene])
            c, d = np.float64(values[2, gene]), np.float64(values[3, gene])
            first[gene] += (a + b) + (c + d)
            second[gene] += (a * a + b * b) + (c * c + d * d)
    else:
        for index in range(len(values)):
            for gene in range(len(first)):
                a = np.float64(values[index, gene])
                first[gene] += a
                second[gene] += a * a


@kernel
def gather(genes: Array, scale: float, means: Array, phi: Array, mu: Array, out: Array) -> None:
    """μ and φ of some genes, side by side in memory so that the next loop vectorises."""
    for entry in range(len(genes)):
        mu[entry], out[entry] = scale * means[genes[entry]], phi[genes[entry]]


@kernel
def _fill_zeros(scale: float, means: Array, phi: Array, exact: ResidualSettings, out: Array) -> int:
    """All in the precision of `out`, since the residual of a zero has no cancellation."""
    real, n_clipped = out.dtype.type, np.uint32(0)
    floor = _TINY_SINGLE if out.itemsize == 4 and exact.floor < _TINY_SINGLE else exact.floor
    settings = ResidualSettings(real(exact.amplification), real(floor), real(exact.clip))
    for gene in range(len(out)):
        value = pearson(real(0), real(scale) * means[gene], phi[gene], settings)
        n_clipped = np.uint32(n_clipped + np.uint32(value <= -settings.clip))
        out[gene] = clipped(value, settings.clip)
    return int(n_clipped)


@kernel
def fill_residuals(
    counts: SparseRows, model: BlockParameters, group: Array, work: Any, out: Array, sums: Array
) -> int:
    """Write residuals into `out`, cells × genes, and return how many were clipped.

    Unless `sums` is empty, it is groups × 2 × genes, and gains Σr and Σr² of each `group` of cells.
    `work` is four vectors over genes: two of float64, and two in the precision of `out`.
    """
    real, (mu, dispersions, own_means, own_phi) = out.dtype.type, work
    n_clipped = summed = 0
    for cell in range(len(out)):
        line, scale, settings = out[cell], model.scale[cell], read_settings(model.settings[cell])
        means, phi = model.means[model.mean_row[cell]], model.phi[model.phi_row[cell]]
        before = model.mean_row[cell - 1], model.phi_row[cell - 1]
        if cell == 0 or (model.mean_row[cell], model.phi_row[cell]) != before:
            for gene in range(len(line)):
                own_means[gene], own_phi[gene] = means[gene], phi[gene]
        n_clipped += _fill_zeros(scale, own_means, own_phi, settings, line)
        genes, values = row(counts, cell)
        gather(genes, scale, means, phi, mu, dispersions)
        for entry in range(len(genes)):
            value = pearson(values[entry], mu[entry], dispersions[entry], settings)
            mu[entry] = clipped(value, settings.clip) if mu[entry] > 0 else 0.0
        for entry in range(len(genes)):
            value, clip = real(mu[entry]), real(settings.clip)
            n_clipped += int(abs(value) == clip) - int(line[genes[entry]] == -clip)
            line[genes[entry]] = value
        stop = cell + 1
        if len(sums) and (stop == len(out) or stop - summed == 4 or group[stop] != group[cell]):
            _add_moments(out[summed:stop], sums[group[cell]])
            summed = stop
    return n_clipped


@scalar_kernel
def _count_with(residual: float, mu: float, phi: float, amplification: float) -> float:
    value = mu + residual * np.sqrt(variance(mu, phi, amplification))
    return np.rint(value) if value > 0 else 0.0


@allocating_kernel
def fill_corrected(
    counts: SparseRows,
    model: BlockParameters,
    target: BlockParameters,
    indptr: Array,
    indices: Array,
    data: Array,
) -> None:
    """Write sparse rows, into buffers with room for every entry.

    A zero has a negative residual, so it stays 0 unless its mean under `target` is above ½.
    """
    width = counts.n_columns
    line, extent = np.zeros((1, width), np.float32), np.zeros(2, np.int64)
    genes, work = np.empty(2 * width, np.uint32), np.empty((4, 2 * width))
    y, mu, new_mu, phi = work[0], work[1], work[2], work[3]
    n_abundant, listed = 0, (-1, 0.0)
    for cell in range(len(model.scale)):
        new_scale, new_means = target.scale[cell], target.means[target.mean_row[cell]]
        if listed != (target.mean_row[cell], new_scale):
            n_abundant, listed = 0, (target.mean_row[cell], new_scale)
            for gene in range(width):
                genes[n_abundant] = gene
                n_abundant += new_scale * new_means[gene] > 0.5
        stored, values = row(counts, cell)
        own = genes[: n_abundant + len(stored)]  # Stored entries come last, and so prevail.
        for entry in range(n_abundant):
            y[entry] = 0.0
        for entry in range(len(stored)):
            own[n_abundant + entry], y[n_abundant + entry] = stored[entry], values[entry]
        means, dispersions = model.means[model.mean_row[cell]], model.phi[model.phi_row[cell]]
        gather(own, model.scale[cell], means, dispersions, mu, phi)
        gather(own, new_scale, new_means, dispersions, new_mu, phi)
        settings = read_settings(model.settings[cell])
        new_settings = read_settings(target.settings[cell])
        for entry in range(len(own)):
            residual = pearson(y[entry], mu[entry], phi[entry], settings)
            value = _count_with(residual, new_mu[entry], phi[entry], new_settings.amplification)
            y[entry] = value if mu[entry] > 0 else 0.0
        for entry in range(len(own)):
            line[0, own[entry]] = y[entry]
        compress(line, extent, indices[indptr[cell] :], data[indptr[cell] :])
        indptr[cell + 1] = indptr[cell] + extent[1]
        for gene in own:
            line[0, gene] = 0.0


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
