"""SCTransform: estimate a sample of genes (step 1), then smooth their parameters over abundance."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial.polynomial import polyval
from scipy import special

from .._blocks.resources import map_threads
from .._kernels.compilation import Array
from .._kernels.glm import ESTIMATE_ONCE, KEEP_PHI, fit_genes
from .._kernels.likelihood import trigamma
from .._kernels.products import gaussian_sums
from .._kernels.residuals import to_means
from .design import Design
from .glm.solver import Solver
from .glm.sufficient import Request, Statistics, collect
from .method import FitData, Method
from .model import Status
from .nodes import PROPORTIONAL_WIDTH, SLOPED_WIDTH, DepthNodes
from .regression import Regression

_LEAST_GENES = 10
_OUTLIER_SCORE = 10
_SIGMA_PER_BANDWIDTH = 3 * 0.3706506
_TREND_WINDOW = 0.2
_EPSILON = 2.0**-52
_LEAST_CELLS = 5
_STEP_ONE_GENES = 2000
_LARGEST_PHI = 1e7
_NEWTON_STEPS = 9  # v1 stops here whether or not θ has converged, and that shapes its result.
_ABSURD_SLOPE = 12.0  # Nodes say nothing about a gene that is steeper; it would be an outlier.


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
    # Each value's rank and its place in the window (under 1,024) sort as one number.
    ranks, ordered = np.argsort(np.argsort(phi[order])), np.sort(phi)
    keys = sliding_window_view(ranks.astype(np.int32) << 10, len(weights)) + np.arange(
        len(weights), dtype=np.int32
    )
    keys.sort(axis=1)
    middle = (weights.take(keys & 1023).cumsum(axis=1) >= weights.sum() / 2).argmax(axis=1)
    medians = np.pad(ordered[keys[np.arange(len(keys)), middle] >> 10], reach, mode="edge")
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


class _Estimates(NamedTuple):
    phi: Array
    intercept: Array  # at a size factor of 1
    slope: Array
    usable: Array


class _Split:
    """The statistics of one split's genes, and which of them take part in step 1."""

    def __init__(self, data: FitData, index: int, *, v2: bool) -> None:
        histogram = data.summary
        self.cells = data.cells[index]
        self.mean, self.variance = data.mean_and_variance(index)
        self.modelled = histogram.detected[index] >= _LEAST_CELLS
        self.geometric_mean = np.expm1(histogram.logs[index] / max(len(self.cells), 1))
        candidates = np.flatnonzero(
            self.modelled & data.is_gene & ((self.variance > self.mean) | (not v2))
        )
        if len(candidates) > _STEP_ONE_GENES:
            # Rounded, so that the order of summation cannot break a tie.
            keys = (
                each[candidates].astype(np.float32)
                for each in (self.variance, self.mean, self.geometric_mean)
            )
            candidates = candidates[np.lexsort((data.gene_order[candidates], *keys))]
            abundance = np.log10(self.geometric_mean[candidates])
            candidates = candidates[sample_by_abundance(abundance, _STEP_ONE_GENES)]
        self.genes = np.sort(candidates)
        if len(self.genes) == 0:
            raise TooFewGenesError(data.where(index))

        # On the scale of cell totals, the unit of the size factors changes no outlier or start.
        self.mean_depth = data.mean_depth(index)
        self.log_unit = np.log(self.mean_depth / data.size_factors[self.cells].mean())
        log_size = np.log(data.size_factors[self.cells]) + self.log_unit
        self.solver = Solver(Design.intercept(len(self.cells)), log_size, sloped=not v2)
        width = PROPORTIONAL_WIDTH if v2 else SLOPED_WIDTH
        nodes = DepthNodes(log_size, self.solver.group, width)
        self.points = self.solver.at_nodes(nodes)
        median_of = self.modelled & data.is_gene if v2 else None
        self.request = Request(self.cells, self.genes, nodes, squares=not v2, median_of=median_of)

    def solve(self, statistics: Statistics, task: int, phi: Array) -> tuple[Array, Array, Array]:
        """φ, intercept and slope of the step-1 genes."""
        fit = self.solver.start(phi)
        fit_genes(self.points, statistics.at_nodes(), statistics.distribution, task, fit)
        (intercept,), slope = self.solver.in_design_terms(fit.coefficients)
        return fit.phi, intercept, slope


def _step_one_v2(split: _Split, statistics: Statistics) -> _Estimates:
    mean, variance = split.mean[split.genes], split.variance[split.genes]
    start = np.maximum((variance - mean / split.mean_depth) / mean**2, 0)  # as in glmGamPoi
    phi, intercept, _ = split.solve(statistics, ESTIMATE_ONCE, start)
    _, intercept, slope = split.solve(statistics, KEEP_PHI, median_trend(intercept, phi))
    phi[phi < 0.001 * (variance - mean) / mean**2] = 0
    return _Estimates(phi, intercept, slope, np.ones(len(phi), bool))


def _step_one_v1(split: _Split, statistics: Statistics) -> _Estimates:
    """Poisson regression, then a few Newton steps on θ with those means."""
    _, intercept, slope = split.solve(statistics, KEEP_PHI, np.zeros(len(split.genes)))
    y = statistics.at_nodes()
    squares = statistics.at_nodes(name="squares")
    cells = split.points.n_cells
    ranges, values, weights = statistics.distribution
    owner = np.repeat(np.arange(len(y)), ranges[:, 1] - ranges[:, 0])
    sum_by_gene = partial(np.bincount, owner, minlength=len(y))
    detected, moving = sum_by_gene(weights), np.ones(len(y), bool)
    with np.errstate(all="ignore"):  # Genes that go astray are left out below.
        mu = intercept[:, None] + slope[:, None] * split.points.offset
        to_means(mu.reshape(-1))
        theta = len(split.cells) / (squares / mu**2 - 2 * y / mu + cells).sum(axis=1)
        for _ in range(_NEWTON_STEPS):
            old = np.abs(theta)
            total, shifted = old[:, None] + mu, old[owner] + values
            score = sum_by_gene(weights * special.psi(shifted)) - detected * special.psi(old)
            score += ((cells * mu - y) / total - cells * np.log1p(mu / old[:, None])).sum(axis=1)
            information = detected * trigamma(old) - sum_by_gene(weights * trigamma(shifted))
            information -= ((cells * mu**2 / old[:, None] + y) / total**2).sum(axis=1)
            step = score / information
            theta = np.where(moving, old + step, theta)
            moving &= np.abs(step) > 2.0**-13
        phi = 1 / np.maximum(theta, 1 / _LARGEST_PHI)
    return _Estimates(phi, intercept, slope, np.isfinite(phi) & (np.abs(slope) < _ABSURD_SLOPE))


def _fit(
    step_one: Callable[[_Split, Statistics], _Estimates], data: FitData, *, v2: bool
) -> Regression:
    n_threads, histogram = data.counts.n_threads, data.summary
    filled = [index for index, cells in enumerate(data.cells) if len(cells)]
    prepared = map_threads(lambda index: _Split(data, index, v2=v2), filled, n_threads)
    splits = dict(zip(filled, prepared, strict=True))
    requests = {index: split.request for index, split in splits.items()}
    statistics = collect(data.counts, histogram, requests)

    # Genes in too few cells keep these: the Poisson model with depth as offset.
    intercept, slope, phi = data.log_rates(), np.ones(data.shape), np.zeros(data.shape)
    raw, floor = np.full(data.shape, np.nan), np.zeros(data.shape[0])

    def finish(index: int) -> None:
        split = splits[index]
        estimates = step_one(split, statistics[index])
        raw[index, split.genes] = np.minimum(estimates.phi, _LARGEST_PHI)
        poisson = split.modelled & v2 & ((split.variance <= split.mean) | (split.mean < 0.001))
        genes, smoothed = split.genes[estimates.usable], split.modelled & ~poisson
        table = np.array([estimates.intercept] if v2 else [estimates.intercept, estimates.slope])
        try:
            phi[index, smoothed], fitted = regularise(
                split.geometric_mean[genes],
                raw[index, genes],
                table[:, estimates.usable],
                ~poisson[genes] & ((raw[index, genes] > 0) | (not v2)),
                split.geometric_mean[smoothed],
            )
        except TooFewGenesError:
            raise TooFewGenesError(data.where(index)) from None
        if v2:
            means = split.mean * data.is_gene
            intercept[index, poisson] -= np.log(means[split.modelled].sum() / means.sum())
            floor[index] = (statistics[index].median / 5) ** 2
        else:
            slope[index, smoothed] = fitted[1]
        intercept[index, smoothed] = fitted[0] + slope[index, smoothed] * split.log_unit

    map_threads(finish, filled, n_threads)
    return data.model(
        np.where(histogram.detected >= _LEAST_CELLS, Status.ok, Status.few_cells),
        floor,
        coefficients=intercept[:, None],
        slope=None if v2 else slope,
        phi=phi,
        phi_raw=raw,
        rank=1 if v2 else 2,
    )


SCT_V2 = Method(partial(_fit, _step_one_v2, v2=True), dispersion="regularised")
SCT_V1 = Method(partial(_fit, _step_one_v1, v2=False), dispersion="regularised")
