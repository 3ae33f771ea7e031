"""SCTransform: estimate a sample of genes (step 1), then smooth their parameters over abundance."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from ..._blocks.resources import map_threads
from ..._kernels.compilation import Array
from ..._kernels.glm import ESTIMATE_ONCE, KEEP
from ..._kernels.likelihood import trigamma
from ..design import Design
from ..glm.dispersion import dispersion_trend
from ..glm.solver import Solver, moment_phi
from ..glm.sufficient import Request, Statistics, collect
from ..method import FitData, Method
from ..model import Status
from ..nodes import PROPORTIONAL_WIDTH, SLOPED_WIDTH, DepthNodes
from ..regression import Regression
from .regularisation import TooFewGenesError, regularise, sample_by_abundance

_LEAST_CELLS = 5
_STEP_ONE_GENES = 2000
_LARGEST_PHI = 1e7
_TREND_WINDOW = 0.2
_NEWTON_STEPS = 9  # v1 stops here whether or not θ has converged, and that shapes its result.
_ABSURD_SLOPE = 12.0  # Nodes say nothing about a gene that is steeper; it would be an outlier.


class _Estimates(NamedTuple):
    phi: Array
    intercept: Array  # at size 1
    slope: Array
    usable: Array


class _Split:
    """The statistics of one split's genes, and which of them take part in step 1."""

    def __init__(self, data: FitData, index: int, *, v2: bool) -> None:
        tallies = data.summary
        self.cells = data.cells[index]
        self.mean, self.variance = data.mean_and_variance(index)
        self.modelled = tallies.detected[index] >= _LEAST_CELLS
        self.geometric_mean = np.expm1(tallies.logs[index] / max(len(self.cells), 1))
        candidates = np.flatnonzero(self.modelled & ((self.variance > self.mean) | (not v2)))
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

        # Sizes go on the scale of cell totals, so that their unit changes no outlier or start.
        self.mean_depth = data.mean_depth(index)
        self.log_unit = np.log(self.mean_depth / data.size_factors[self.cells].mean())
        log_size = np.log(data.size_factors[self.cells]) + self.log_unit
        self.solver = Solver(Design.intercept(len(self.cells)), log_size, slope=not v2)
        width = PROPORTIONAL_WIDTH if v2 else SLOPED_WIDTH
        nodes = DepthNodes(log_size, self.solver.group, width)
        self.points = self.solver.at_nodes(nodes)
        median_of = self.modelled if v2 else None
        self.request = Request(self.cells, self.genes, nodes, squares=not v2, median_of=median_of)

    def solve(self, statistics: Statistics, task: int, phi: Array) -> tuple[Array, Array, Array]:
        """φ, intercept and slope of the step-1 genes."""
        assert statistics.counts is not None
        fit = self.solver.solve(self.points, statistics.counts, statistics.distribution, task, phi)
        (intercept,), slope = self.solver.in_design_terms(fit.coefficients)
        return fit.phi, intercept, slope


def _step_one_v2(split: _Split, statistics: Statistics) -> _Estimates:
    mean, variance = split.mean[split.genes], split.variance[split.genes]
    start = moment_phi(mean, variance, split.mean_depth)
    phi, intercept, _ = split.solve(statistics, ESTIMATE_ONCE, start)
    trend = dispersion_trend(intercept, phi, _TREND_WINDOW, intercept)
    _, intercept, slope = split.solve(statistics, KEEP, trend)
    phi[phi < 0.001 * (variance - mean) / mean**2] = 0
    return _Estimates(phi, intercept, slope, np.ones(len(phi), bool))


def _step_one_v1(split: _Split, statistics: Statistics) -> _Estimates:
    """Poisson regression, then a few Newton steps on θ with those means."""
    _, intercept, slope = split.solve(statistics, KEEP, np.zeros(len(split.genes)))
    y, squares, cells = statistics.counts, statistics.squares, split.points.cells
    assert y is not None
    assert squares is not None
    ranges, values, weights = statistics.distribution
    owner = np.repeat(np.arange(len(y)), ranges[:, 1] - ranges[:, 0])
    sum_by_gene = partial(np.bincount, owner, minlength=len(y))
    detected, moving = sum_by_gene(weights), np.ones(len(y), bool)
    with np.errstate(all="ignore"):  # Genes that go astray are left out below.
        mu = np.exp(intercept[:, None] + slope[:, None] * split.points.offset)
        theta = len(split.cells) / (squares / mu**2 - 2 * y / mu + cells).sum(axis=1)
        for _ in range(_NEWTON_STEPS):
            size = np.abs(theta)
            total, shifted = size[:, None] + mu, size[owner] + values
            score = sum_by_gene(weights * special.psi(shifted)) - detected * special.psi(size)
            score += ((cells * mu - y) / total - cells * np.log1p(mu / size[:, None])).sum(axis=1)
            information = detected * trigamma(size) - sum_by_gene(weights * trigamma(shifted))
            information -= ((cells * mu**2 / size[:, None] + y) / total**2).sum(axis=1)
            step = score / information
            theta = np.where(moving, size + step, theta)
            moving &= np.abs(step) > 2.0**-13
        phi = 1 / np.maximum(theta, 1 / _LARGEST_PHI)
    return _Estimates(phi, intercept, slope, np.isfinite(phi) & (np.abs(slope) < _ABSURD_SLOPE))


def _fit(
    step_one: Callable[[_Split, Statistics], _Estimates], data: FitData, *, v2: bool
) -> Regression:
    n_threads, tallies = data.counts.n_threads, data.summary
    filled = [index for index, cells in enumerate(data.cells) if len(cells)]
    prepared = map_threads(lambda index: _Split(data, index, v2=v2), filled, n_threads)
    splits = dict(zip(filled, prepared, strict=True))
    nothing = Request(np.empty(0, int), np.empty(0, int), None)
    requests = [splits[i].request if i in splits else nothing for i in range(data.shape[0])]
    statistics = collect(data.counts, tallies, requests)

    # Genes in too few cells keep these: the Poisson model with depth as offset.
    intercept, slope, phi = data.log_rates(), np.ones(data.shape), np.zeros(data.shape)
    raw, floor = np.full(data.shape, np.nan), np.zeros(data.shape[0])

    def finish(index: int) -> None:
        split = splits[index]
        first = step_one(split, statistics[index])
        raw[index, split.genes] = np.minimum(first.phi, _LARGEST_PHI)
        poisson = split.modelled & v2 & ((split.variance <= split.mean) | (split.mean < 0.001))
        genes, smoothed = split.genes[first.usable], split.modelled & ~poisson
        table = np.array([first.intercept] if v2 else [first.intercept, first.slope])
        try:
            phi[index, smoothed], fitted = regularise(
                split.geometric_mean[genes],
                raw[index, genes],
                table[:, first.usable],
                ~poisson[genes] & ((raw[index, genes] > 0) | (not v2)),
                split.geometric_mean[smoothed],
            )
        except TooFewGenesError:
            raise TooFewGenesError(data.where(index)) from None
        if v2:
            intercept[index, poisson] -= np.log(split.mean[split.modelled].sum() / split.mean.sum())
            floor[index] = (statistics[index].median / 5) ** 2
        else:
            slope[index, smoothed] = fitted[1]
        intercept[index, smoothed] = fitted[0] + slope[index, smoothed] * split.log_unit

    map_threads(finish, filled, n_threads)
    return data.model(
        np.where(tallies.detected >= _LEAST_CELLS, Status.ok, Status.few_cells),
        floor,
        coefficients=intercept[:, None],
        slope=None if v2 else slope,
        phi=phi,
        phi_raw=raw,
        rank=1 if v2 else 2,
    )


SCT_V2 = Method(partial(_fit, _step_one_v2, v2=True), dispersion="regularised")
SCT_V1 = Method(partial(_fit, _step_one_v1, v2=False), dispersion="regularised")
