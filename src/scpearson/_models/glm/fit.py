"""A negative-binomial regression for every gene, with its own, a trended or a common dispersion."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._blocks.resources import map_threads
from ..._kernels.compilation import Array
from ..._kernels.glm import ESTIMATE_JOINTLY, KEEP_PHI, SCORE_PHI, SMALLEST_PHI, Solution
from ..design import Design
from ..method import FitData, Method
from ..model import Status
from ..regression import Regression
from .fitter import GLMFitter, fitters
from .solver import Solver

_KNOT_SPACING = 0.25  # in ln(1 + total count)
_CURVATURE_PENALTY, _SLOPE_PENALTY = 25.0, 2.0  # on the integrals of their squares, for ln φ
_GENE_SPREAD = 1.0  # the standard deviation of genes' true ln φ about the trend
# How fast a gene's weight falls, per standard deviation above the trend. Half the spread makes
# the trend follow the middle of the genes' ln φ.
_TILT = 0.5
_MAX_STEPS, _LAST_STEP = 50, 1e-3
_STATUS_OF_OUTCOME = np.array([Status.ok, Status.separated, Status.not_converged], np.int8)


class _Estimates(NamedTuple):
    """Each gene's estimate of its squared coefficient of variation, 1/μ + φ.

    That estimate is about unbiased and gamma distributed, whereas φ itself is cut off at 0.
    """

    cv2: Array
    poisson: Array  # the part 1/μ
    shape: Array  # of the gamma distribution: df / 2 for high counts and equal means
    noise: Array  # the relative variance to expect from sampling


def _estimates(totals: Array, fit: Solution, genes: Array) -> _Estimates:
    n_cells, weight, square = fit.weight_sums[genes].T
    phi, df_resid = fit.phi[genes], fit.df_resid[genes]
    information = square / 2 * df_resid / n_cells
    typical = weight / square  # 1/μ + φ, averaged over the cells as the likelihood does
    # Where φ is 0 the score is negative, and one step of Fisher scoring undoes the cut.
    cv2 = np.maximum(typical + fit.phi_score[genes] / information, 0)
    # Given their total, few counts vary less than the gamma distribution says. The half is from
    # simulations of four to eight samples.
    shape = information * typical**2 / (1 - 0.5 * (n_cells - df_resid) / totals[genes])
    # Two counts that meet in one cell raise the estimate by 2 / total, and make no outlier.
    return _Estimates(
        cv2, np.maximum(typical - phi, 0), shape, 1 / shape + (2 / totals[genes]) ** 2
    )


def _robust_score(estimates: _Estimates, phi: Array) -> tuple[Array, Array]:
    """Each gene's term in the estimating equation for ln φ, and its weight.

    The term is (x − c) e^(−ax), for x = observed / expected. Outliers count for nothing in it, and
    with c = shape / (shape + a) its mean under the gamma distribution is still exactly 0.
    """
    expected = estimates.poisson + phi
    ratio, share = estimates.cv2 / expected, phi / expected
    variance = estimates.noise + (_GENE_SPREAD * share) ** 2
    tilt = _TILT / np.sqrt(variance)
    weight = np.exp(tilt * (1 - ratio)) * share / variance
    return weight * (ratio - estimates.shape / (estimates.shape + tilt)), weight * share


def _roughness_penalty(n_knots: int) -> Array:
    slope, curvature = (np.diff(np.eye(n_knots), n, axis=0) / _KNOT_SPACING**n for n in (1, 2))
    integrands = _SLOPE_PENALTY * slope.T @ slope + _CURVATURE_PENALTY * curvature.T @ curvature
    return _KNOT_SPACING * integrands


def dispersion_trend(totals: Array, fit: Solution) -> Array:
    """φ at each gene's total count: a robust, penalised curve of ln φ over log abundance."""
    rank = np.rint(fit.weight_sums[:, 0]) - fit.df_resid
    genes = np.flatnonzero((fit.df_resid > 0) & (totals > rank))
    if not len(genes):
        return np.zeros(len(totals))
    estimates, abundance = _estimates(totals, fit, genes), np.log1p(totals) / _KNOT_SPACING
    nearest = np.rint(abundance[genes]).astype(np.intp)
    knots, knot = np.arange(nearest.min(), nearest.max() + 1), nearest - nearest.min()
    penalty, lowest = _roughness_penalty(len(knots)), np.log(SMALLEST_PHI)

    # Start from above, at the mean raw value: seen from far below, all genes are outliers.
    n_genes = np.bincount(knot)
    start = np.bincount(knot, fit.phi[genes])[n_genes > 0] / n_genes[n_genes > 0]
    curve = np.interp(knots, knots[n_genes > 0], np.log(start + 0.01))
    for _ in range(_MAX_STEPS):
        terms = _robust_score(estimates, np.exp(curve)[knot])
        score, weight = (np.bincount(knot, each) for each in terms)
        # The ridge keeps the step finite where the counts say nothing about φ.
        step = np.linalg.solve(np.diag(weight + 1e-9) + penalty, score - penalty @ curve)
        previous, curve = curve, np.maximum(curve + np.clip(step, -1, 1), lowest)
        if np.abs(curve - previous).max() < _LAST_STEP:
            break
    return SMALLEST_PHI * np.expm1(np.interp(abundance, knots, curve - lowest))  # 0 at the lowest


def common_dispersion(total_score: Callable[[Array, Array], Array], upper: Array) -> Array:
    """For each split, the root of `total_score(phi, splits)` below `upper`, or 0."""
    from scipy.optimize.elementwise import find_root

    splits, phi = np.arange(len(upper)), np.zeros(len(upper))
    rising = splits[total_score(np.full(len(upper), SMALLEST_PHI), splits) > 0]

    def balance(log_phi: Array, splits: Array) -> Array:
        # arcsinh brings a score that spans many orders of magnitude close to a straight line.
        return np.arcsinh(total_score(np.exp(log_phi), splits.astype(int)) * np.exp(log_phi))

    if len(rising):
        bracket = np.log(SMALLEST_PHI), np.log(2 * upper[rising] + 1)
        root = find_root(balance, bracket, args=(rising,), tolerances={"xatol": 1e-8})
        phi[rising] = np.where(root.success, np.exp(root.x), upper[rising])
    return phi


class _Result(NamedTuple):
    """What the model keeps of one split."""

    solver: Solver
    solution: Solution  # at the φ in use
    phi_raw: Array


def _common_phi(fitter: GLMFitter, raw: Array, is_gene: Array) -> Array:
    solutions = [split.solution for split in fitter.splits.values()]
    estimated = np.array([each.df_resid > 0 for each in solutions]) & is_gene
    phi = raw.copy()

    def total_score(values: Array, splits: Array) -> Array:
        phi[splits] = values[:, None]
        fitter.solve(SCORE_PHI, phi)
        return np.where(estimated, [each.phi_score for each in solutions], 0).sum(axis=1)[splits]

    upper = np.where(estimated, raw, 0).max(axis=1)
    return np.full(raw.shape, common_dispersion(total_score, upper)[:, None])


def _fit_splits(
    data: FitData, fitter: GLMFitter, dispersion: str, given: Array | None
) -> dict[int, _Result]:
    splits, shape = fitter.splits, (len(fitter.splits), data.shape[1])

    def trend(index: int) -> Array:
        solution = splits[index].solution
        of_genes = solution._replace(df_resid=solution.df_resid * data.is_gene)
        return dispersion_trend(data.summary.gene_totals[index], of_genes)

    if given is not None:
        raw, phi = np.full(shape, np.nan), np.broadcast_to(given, data.shape)[list(splits)]
    else:
        fitter.solve(ESTIMATE_JOINTLY, np.zeros(shape), again=dispersion != "gene")
        raw = phi = np.array([split.solution.phi for split in splits.values()])
        if dispersion == "common":
            phi = _common_phi(fitter, raw, data.is_gene)
        elif dispersion == "trend":
            phi = np.array(map_threads(trend, list(splits), data.counts.n_threads))
    if phi is not raw:
        fitter.solve(KEEP_PHI, phi)
    return {
        index: _Result(split.solver, split.solution._replace(phi=phi[row]), raw[row])
        for row, (index, split) in enumerate(splits.items())
    }


def _model(data: FitData, design: Design, results: dict[int, _Result], sloped: bool) -> Regression:
    n_splits, n_genes = data.shape
    n_levels = max(result.solution.absent.shape[1] for result in results.values())
    coefficients = np.zeros((n_splits, len(design.columns), n_genes))
    slope, absent = np.ones(data.shape), np.zeros((n_splits, n_levels, n_genes), bool)
    phi, raw, status = np.zeros(data.shape), np.zeros(data.shape), np.zeros(data.shape, np.int8)
    rows, columns = [], []
    for index, (solver, result, phi_raw) in results.items():
        coefficients[index], slope[index] = solver.in_design_terms(
            np.nan_to_num(result.coefficients)
        )
        absent[index, : result.absent.shape[1]] = result.absent.T
        phi[index], raw[index] = result.phi, phi_raw
        status[index] = _STATUS_OF_OUTCOME[result.outcome]
        cells, levels = solver.levels[solver.group].nonzero()
        rows.append(data.cells[index][cells])
        columns.append(levels)
    entries = np.concatenate(rows), np.concatenate(columns)
    shape = len(data.size_factors), n_levels
    model = data.model(
        np.maximum(status, Status.absent_in_group * absent.any(axis=1)),
        design=design,
        coefficients=coefficients,
        slope=slope if sloped else None,
        levels=sparse.csr_array((np.ones(len(entries[0]), np.float32), entries), shape=shape),
        absent=absent,
        phi=phi,
    )
    has_df = model.df_by_split > 0
    status = np.maximum(model.status, Status.saturated * ~has_df).astype(np.int8)
    return replace(model, phi_raw=np.where(has_df, raw, np.nan), status=status)


def _fit(
    data: FitData,
    design: Design | None = None,
    depth_model: str = "offset",
    dispersion: str = "trend",
    phi: Array | None = None,
) -> Regression:
    design = design or Design.intercept(len(data.size_factors))
    sloped = depth_model == "regression"
    results: dict[int, _Result] = {}
    for make_fitter in fitters(data, design, sloped=sloped):
        results |= _fit_splits(data, make_fitter(), dispersion, phi)
    model = _model(data, design, results, sloped)
    if phi is not None:
        return replace(model, phi=np.full(data.shape, phi))  # also in splits with no cells
    has_df = model.status < Status.saturated
    if not has_df.any():
        raise ValueError(
            "The design leaves no gene any degrees of freedom, so no dispersion can be estimated. "
            "Use fewer columns, or give `phi=` or `theta=`."
        )
    return replace(model, phi=model.phi * has_df) if dispersion == "gene" else model


GLM = Method(
    _fit,
    {
        "design": (),
        "depth_model": ("offset", "regression"),
        "dispersion": ("trend", "gene", "common"),
        "phi": (),
        "theta": (),
    },
    clips=False,
    dispersion="trend",
)
