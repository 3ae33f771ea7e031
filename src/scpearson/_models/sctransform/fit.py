"""SCTransform: estimate a sample of genes (step 1), then smooth their parameters over abundance."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from ..._blocks.resources import map_threads
from ..._kernels.compilation import Array
from ..._kernels.glm import ESTIMATE_ONCE, KEEP_PHI, fit_genes
from ..._kernels.likelihood import trigamma
from ..._kernels.means import to_means
from ..design import Design
from ..glm.solver import Solver
from ..glm.sufficient import Request, Statistics, collect
from ..method import FitData, Method
from ..model import Status
from ..nodes import PROPORTIONAL_WIDTH, SLOPED_WIDTH, DepthNodes
from ..regression import Regression
from .regularisation import TooFewGenesError, median_trend, regularise, sample_by_abundance

_LEAST_CELLS = 5
_STEP_ONE_GENES = 2000
_LARGEST_PHI = 1e7
_NEWTON_STEPS = 9  # v1 stops here whether or not θ has converged, and that shapes its result.
_ABSURD_SLOPE = 12.0  # Nodes say nothing about a gene that is steeper; it would be an outlier.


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
    y, squares, cells = (
        statistics.at_nodes(),
        statistics.at_nodes(name="squares"),
        split.points.n_cells,
    )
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
