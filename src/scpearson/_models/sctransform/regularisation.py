"""SCTransform's smoothing of per-gene parameters over abundance."""

import numpy as np
from numpy.polynomial.polynomial import polyval

from ..._kernels.compilation import Array
from ..._kernels.smoothing import gaussian_sums, running_median

_LEAST_GENES = 10
_OUTLIER_SCORE = 10
_SIGMA_PER_BANDWIDTH = 3 * 0.3706506
_TREND_WINDOW = 0.2
_EPSILON = 2.0**-52


class TooFewGenesError(ValueError):
    def __init__(self, where: str = "") -> None:
        super().__init__(
            f"SCTransform smooths over genes, and found too few to learn from{where}: it needs "
            f"{_LEAST_GENES} overdispersed genes of different abundance, each seen in 5 cells. "
            'Merge or drop tiny batches, or use method="analytic" or "glm" (in `recipe`, the '
            "default flavor)."
        )


def median_trend(abundance: Array, phi: Array) -> Array:
    """glmGamPoi's trend: a weighted running median, over a share of the genes or at least 101."""
    reach = min(max(int(_TREND_WINDOW * len(phi)) // 2, 50), (len(phi) - 1) // 2)
    order = np.lexsort((phi, abundance))
    weights = np.exp(-0.5 * (3 * np.arange(-reach, reach + 1) / max(reach, 1)) ** 2)
    medians = np.pad(running_median(phi[order], weights), reach, mode="edge")
    # Genes of equal abundance get one value, whatever their order.
    levels, level = np.unique(abundance[order], return_inverse=True)
    return np.interp(abundance, levels, np.bincount(level, medians) / np.bincount(level))


def _spread(x: Array, iqr_of_normal: float) -> float:
    lower, upper = np.quantile(x, [0.25, 0.75])
    deviation = float(x.std(ddof=1))
    return min(deviation, (upper - lower) / iqr_of_normal) or deviation


def _gaussian_sums(x: Array, columns: Array, at: Array, sigma: float) -> Array:
    """Over the sorted `x` within 4σ. Where there is none, the nearest stands in."""
    starts = np.searchsorted(x, at - 4 * sigma)
    stops = np.searchsorted(x, at + 4 * sigma, side="right")
    columns = np.ascontiguousarray(columns)
    sums = gaussian_sums(x / sigma, columns, at / sigma, starts, stops)
    nearest = np.searchsorted((x[1:] + x[:-1]) / 2, at[starts == stops])
    sums[:, starts == stops] = np.exp(-8) * columns[:, nearest]
    return sums


def sample_by_abundance(x: Array, n_drawn: int) -> Array:
    """Positions of a systematic sample of the sorted `x` that favours where it is thin."""
    from scipy.optimize import brentq

    x = np.maximum.accumulate(x)  # Ties may have been sorted with less precision.
    bandwidth = max(1.06 * _spread(x, 1.34) * len(x) ** -0.2, 1e-9)
    grid = np.linspace(x[0] - 3 * bandwidth, x[-1] + 3 * bandwidth, 512)
    density = np.interp(x, grid, _gaussian_sums(x, np.ones((1, len(x))), grid, bandwidth)[0])
    rate = brentq(lambda t: -np.expm1(-t / density).sum() - n_drawn, 0, 50 * density.max())
    return np.searchsorted(np.cumsum(-np.expm1(-rate / density)), np.arange(n_drawn) + 0.5)


def sheather_jones(x: Array) -> float:
    """The solve-the-equation bandwidth, on pair distances binned as R bins them."""
    from scipy.optimize import brentq

    n = len(x)
    if n < _LEAST_GENES or np.ptp(x) < 1e-9:
        raise TooFewGenesError
    step = 1.01 * np.ptp(x) / 1000
    bins = np.trunc(x / step).astype(np.int64)
    occupancy = np.bincount(bins - bins.min()).astype(float)
    pairs = np.correlate(occupancy, occupancy, "full")[len(occupancy) - 1 :]
    pairs[1:] *= 2

    def roughness(width: float, hermite: tuple[int, ...]) -> float:
        u = (np.arange(len(pairs)) * step / width) ** 2
        total = pairs @ (polyval(u, hermite) * np.exp(-u / 2))
        return abs(total) / (n * (n - 1) * width ** (2 * len(hermite) - 1) * np.sqrt(2 * np.pi))

    fourth, sixth, scale = (3, -6, 1), (-15, 45, -15, 1), _spread(x, 1.349)
    ratio = roughness(1.24 * scale * n ** (-1 / 7), fourth)
    ratio /= roughness(1.23 * scale * n ** (-1 / 9), sixth)

    def excess(h: float) -> float:
        pilot = 1.357 * ratio ** (1 / 7) * h ** (5 / 7)
        return (2 * np.sqrt(np.pi) * n * roughness(pilot, fourth)) ** -0.2 - h

    upper = 1.144 * scale * n**-0.2
    lower = upper / 10
    for attempt in range(100):
        if excess(lower) * excess(upper) <= 0:
            # R's loose tolerance. The exact root is 0.1% away, which moves the outlier bins, and
            # with them some smoothed θ by 3%.
            return float(brentq(excess, lower, upper, xtol=0.1 * lower))
        lower, upper = (lower / 1.2, upper) if attempt % 2 else (lower, upper * 1.2)
    raise TooFewGenesError


def _medians_by_bin(values: Array, bins: Array) -> Array:
    """For each value, the median of its bin."""
    order = np.lexsort((values, bins))
    first, stop = (np.searchsorted(bins[order], bins, side) for side in ("left", "right"))
    return (values[order[(first + stop - 1) // 2]] + values[order[(first + stop) // 2]]) / 2


def _outliers(x: Array, table: Array) -> Array:
    """Genes that are far from their bin's median, in some row of `table`, on both of two grids."""
    width = np.ptp(x) * sheather_jones(x) / 2
    far = np.ones(table.shape, bool)
    for origin in (x.min() - 10 * _EPSILON, x.min() - 10 * _EPSILON - width / 2):
        bins = np.ceil((x - origin) / width)
        for index, values in enumerate(table):
            distance = np.abs(values - _medians_by_bin(values, bins))
            # The allowance keeps rounding from setting apart genes with equal parameters.
            far[index] &= (
                distance > _OUTLIER_SCORE * 1.4826 * _medians_by_bin(distance, bins) + 1e-9
            )
    return far.any(axis=0)


def regularise(
    geometric_mean: Array, phi: Array, coefficients: Array, trains: Array, at: Array
) -> tuple[Array, Array]:
    """φ and the coefficients (rows) at the geometric means `at`.

    All the given genes help to find outliers, but only those that `trains` marks are smoothed.
    """
    x = np.log10(geometric_mean)
    table = np.vstack([np.log10(1 + geometric_mean * phi), coefficients])
    training = np.flatnonzero(trains & ~_outliers(x, table))
    training = training[np.argsort(x[training])]
    x, columns = x[training], np.vstack([np.ones(len(training)), table[:, training]])
    sigma = _SIGMA_PER_BANDWIDTH * sheather_jones(x)
    points, point = np.unique(np.clip(np.log10(at), x[0], x[-1]), return_inverse=True)
    sums = _gaussian_sums(x, columns, points, sigma)
    smoothed = (sums[1:] / sums[0])[:, point]
    return (10 ** smoothed[0] - 1) / at, smoothed[1:]
