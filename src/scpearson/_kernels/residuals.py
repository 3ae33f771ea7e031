"""The Pearson residual, and the loops that apply it.

Most counts are zero. So each loop first treats every entry as a zero, which needs no counts and
no branches, and then corrects the non-zeros.
"""

import math
from typing import NamedTuple

import numpy as np

from .compilation import Array, kernel, scalar_kernel, summing_kernel
from .elementary import add_to_row, clamp
from .means import mean_of
from .sparse import SparseRows, row

# The least variance in each precision, so that μ = y = 0 gives r = 0.
_TINY_SINGLE, _TINY_DOUBLE = 1e-37, 1e-300
STEEP_SLOPE = 4.0  # Beyond this power of depth, interpolation in log depth loses accuracy.


@scalar_kernel
def variance(mu: float, phi: float, floor: float) -> float:
    value = mu + phi * mu * mu
    return value if value > floor else floor


@scalar_kernel
def pearson(y: float, mu: float, phi: float, floor: float) -> float:
    return (y - mu) / np.sqrt(variance(mu, phi, floor))


class BlockParameters(NamedTuple):
    """A model for a block of cells: μ = scale[cell] · means[mean_row[cell]]."""

    scale: Array
    means: Array
    mean_row: Array
    phi: Array
    phi_row: Array
    floor: Array  # per cell
    clip: Array  # per cell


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


@scalar_kernel
def _sloped(log_rate: float, slope: float, log_size: float) -> float:
    return mean_of(log_rate + slope * log_size)


@kernel
def _gather(genes: Array, scale: float, means: Array, phi: Array, mu: Array, out: Array) -> None:
    """μ and φ of some genes, side by side in memory so that the next loop vectorises."""
    for entry in range(len(genes)):
        mu[entry], out[entry] = scale * means[genes[entry]], phi[genes[entry]]


@kernel
def _fill_zeros(
    scale: float, means: Array, phi: Array, floor: float, clip: float, out: Array
) -> int:
    """All in the precision of `out`, since the residual of a zero has no cancellation."""
    real = out.dtype.type
    clipped = np.uint32(0)
    for gene in range(len(out)):
        value = pearson(real(0), scale * means[gene], phi[gene], floor)
        clipped = np.uint32(clipped + np.uint32(value <= -clip))
        out[gene] = -clip if value <= -clip else value
    return int(clipped)


@kernel
def _pearson_in_place(y: Array, mu: Array, phi: Array, floor: float, clip: float) -> None:
    for entry in range(len(y)):
        value = clamp(pearson(y[entry], mu[entry], phi[entry], floor), -clip, clip)
        mu[entry] = value if mu[entry] > 0 else 0.0


@kernel
def fill_residuals(
    counts: SparseRows, model: BlockParameters, group: Array, out: Array, sums: Array
) -> int:
    """Write residuals, and add Σr and Σr² to `sums[group[cell]]`. Returns how many were clipped."""
    real, width = out.dtype.type, out.shape[1]
    tiny = _TINY_SINGLE if out.itemsize == 4 else _TINY_DOUBLE
    first, second = np.empty(width), np.empty(width)
    own_means = np.asarray(model.means[model.mean_row[0]], real)
    own_phi = np.asarray(model.phi[model.phi_row[0]], real)
    clipped = summed = 0
    for cell in range(len(out)):
        line, scale, floor = out[cell], model.scale[cell], model.floor[cell]
        means, phi = model.means[model.mean_row[cell]], model.phi[model.phi_row[cell]]
        if cell and model.mean_row[cell] != model.mean_row[cell - 1]:
            own_means = np.asarray(means, real)
        if cell and model.phi_row[cell] != model.phi_row[cell - 1]:
            own_phi = np.asarray(phi, real)
        clip = real(model.clip[cell])
        clipped += _fill_zeros(real(scale), own_means, own_phi, real(max(floor, tiny)), clip, line)
        genes, values = row(counts, cell)
        _gather(genes, scale, means, phi, first, second)
        _pearson_in_place(values, first, second, max(floor, _TINY_DOUBLE), model.clip[cell])
        for entry in range(len(genes)):
            value = real(first[entry])
            clipped += int(abs(value) == clip) - int(line[genes[entry]] == -clip)
            line[genes[entry]] = value
        stop = cell + 1
        if len(sums) and (stop == len(out) or stop - summed == 4 or group[stop] != group[cell]):
            _add_moments(out[summed:stop], sums[group[cell]])
            summed = stop
    return clipped


@kernel
def _depart_in_place(y: Array, first: Array, second: Array, floor: float, clip: float) -> int:
    """From μ and φ to r − r₀ and r² − r₀², with r₀ the residual of a zero.

    Returns how many more of the r than of the r₀ were clipped.
    """
    clipped = 0
    for entry in range(len(y)):
        mu = first[entry]
        # `pearson` at y and at 0, sharing one square root.
        per_count = (mu > 0) / np.sqrt(variance(mu, second[entry], floor))
        value, zero = (y[entry] - mu) * per_count, -mu * per_count
        clipped += int(abs(value) >= clip) - int(zero <= -clip)
        value, zero = clamp(value, -clip, clip), clamp(zero, -clip, clip)
        first[entry], second[entry] = value - zero, (value - zero) * (value + zero)
    return clipped


@scalar_kernel
def _row_departures(
    counts: SparseRows, model: BlockParameters, slope: Array, cell: int, first: Array, second: Array
) -> int:
    """If `slope` has rows, `model.means` holds log rates, and μ = rate · scale^slope."""
    genes, values = row(counts, cell)
    scale, rates = model.scale[cell], model.means[model.mean_row[cell]]
    _gather(genes, scale, rates, model.phi[model.phi_row[cell]], first, second)
    if len(slope) and scale > 0:
        log_scale, slopes = math.log(scale), slope[model.phi_row[cell]]
        for entry in range(len(genes)):
            first[entry] = rates[genes[entry]] + slopes[genes[entry]] * log_scale
        for entry in range(len(genes)):
            first[entry] = mean_of(first[entry])
    floor = max(model.floor[cell], _TINY_DOUBLE)
    return _depart_in_place(values, first, second, floor, model.clip[cell])


@kernel
def add_departures(
    counts: SparseRows, model: BlockParameters, slope: Array, group: Array, sums: Array
) -> int:
    """Add what the non-zeros change in Σr, Σr², Σy and Σy² to `sums[group[cell], gene]`."""
    first, second = np.empty(counts.n_columns), np.empty(counts.n_columns)
    clipped = 0
    for cell in range(len(group)):
        if model.scale[cell] == 0:
            continue
        clipped += _row_departures(counts, model, slope, cell, first, second)
        genes, values = row(counts, cell)
        target = sums[group[cell]]
        for entry in range(len(genes)):
            y = np.float64(values[entry])
            add_to_row(target, genes[entry], (first[entry], second[entry], y, y * y))
    return clipped


@kernel
def fill_departures(counts: SparseRows, model: BlockParameters, slope: Array, out: Array) -> None:
    """r − r₀ at every stored entry."""
    unused = np.empty(counts.n_columns)
    for cell in range(len(model.scale)):
        _row_departures(counts, model, slope, cell, out[counts.indptr[cell] :], unused)


@summing_kernel
def _sum_zeros(
    mu: Array, weights: Array, phi: float, floor: float, clip: float
) -> tuple[float, float, float]:
    first = second = clipped = 0.0
    for point in range(len(mu)):
        value = pearson(0.0, mu[point], phi, floor)
        clipped += weights[point] if value <= -clip else 0.0
        value = -clip if value < -clip else value
        first += weights[point] * value
        second += weights[point] * value * value
    return first, second, clipped


@scalar_kernel
def _regime(mu: float, phi: float, floor: float, clip: float) -> int:
    return 2 * (variance(mu, phi, floor) == floor) + (pearson(0.0, mu, phi, floor) <= -clip)


@kernel
def add_zero_sums(
    depths: Array,
    nodes: Array,
    node_weights: Array,
    rates: Array,
    slopes: Array,
    phi: Array,
    floor: float,
    clip: float,
    sums: Array,
) -> float:
    """Add Σr₀ and Σr₀² over cells of similar depth to `sums[gene]`. Returns the number clipped.

    A few weighted nodes stand for the cells, except for genes whose floor or clip sets in among
    them: those have a kink, and take the cells one by one. If there are `slopes`, then `depths`,
    `nodes` and `rates` are logarithms.
    """
    floor = max(floor, _TINY_DOUBLE)
    low, high = depths.min(), depths.max()
    ones, work = np.ones(len(depths)), np.empty(max(len(depths), len(nodes)))
    clipped = 0.0
    for gene in range(len(rates)):
        rate, slope = rates[gene], slopes[gene] if len(slopes) else 1.0
        if len(slopes):
            at_low, at_high = _sloped(rate, slope, low), _sloped(rate, slope, high)
        else:
            at_low, at_high = rate * low, rate * high
        if at_high == 0:
            continue
        smooth = (
            len(nodes) < len(depths)
            and abs(slope) <= STEEP_SLOPE
            and _regime(at_low, phi[gene], floor, clip) == _regime(at_high, phi[gene], floor, clip)
        )
        points, weights = (nodes, node_weights) if smooth else (depths, ones)
        mu = work[: len(points)]
        if len(slopes):
            for point in range(len(mu)):
                mu[point] = _sloped(rate, slope, points[point])
        else:
            for point in range(len(mu)):
                mu[point] = rate * points[point]
        first, second, beyond = _sum_zeros(mu, weights, phi[gene], floor, clip)
        sums[gene, 0] += first
        sums[gene, 1] += second
        clipped += beyond
    return clipped


@scalar_kernel
def _corrected(y: float, mu: float, target: float, phi: float, floor: float) -> float:
    value = target + pearson(y, mu, phi, floor) * np.sqrt(variance(target, phi, 0.0))
    return np.rint(value) if value > 0 and mu > 0 else 0.0


@kernel
def fill_corrected(
    counts: SparseRows, model: BlockParameters, target: BlockParameters, out: Array
) -> None:
    """The counts that have the same unclipped residuals under the `target` model."""
    for cell in range(len(out)):
        line, floor = out[cell], max(model.floor[cell], _TINY_DOUBLE)
        scale, means = model.scale[cell], model.means[model.mean_row[cell]]
        new_scale, new_means = target.scale[cell], target.means[target.mean_row[cell]]
        phi = model.phi[model.phi_row[cell]]
        for gene in range(len(line)):
            mu, new_mu = scale * means[gene], new_scale * new_means[gene]
            line[gene] = _corrected(0.0, mu, new_mu, phi[gene], floor)
        genes, values = row(counts, cell)
        for entry in range(len(genes)):
            gene = genes[entry]
            mu, new_mu = scale * means[gene], new_scale * new_means[gene]
            line[gene] = _corrected(values[entry], mu, new_mu, phi[gene], floor)
