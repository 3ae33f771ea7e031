"""A negative-binomial regression for every gene, with Cox-Reid dispersions."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._blocks.resources import map_threads
from ..._kernels.compilation import Array
from ..._kernels.glm import ESTIMATE_JOINTLY, KEEP_PHI, SCORE_PHI
from ..design import Design
from ..method import FitData, Method
from ..model import Status
from ..regression import Regression
from .dispersion import common_dispersion, dispersion_trend
from .fitter import GLMFitter, fitters
from .solver import Solver

_STATUS_OF_OUTCOME = np.array([Status.ok, Status.separated, Status.not_converged], np.int8)


class _Result(NamedTuple):
    """What the model keeps of one split. Genes are rows."""

    solver: Solver
    coefficients: Array
    absent: Array
    outcome: Array
    phi: Array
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
    results = {}
    for row, (index, split) in enumerate(splits.items()):
        fit = split.solution
        results[index] = _Result(
            split.solver, fit.coefficients, fit.absent, fit.outcome, phi[row], raw[row]
        )
    return results


def _model(data: FitData, design: Design, results: dict[int, _Result], sloped: bool) -> Regression:
    n_splits, n_genes = data.shape
    n_levels = max(result.absent.shape[1] for result in results.values())
    coefficients = np.zeros((n_splits, len(design.columns), n_genes))
    slope, absent = np.ones(data.shape), np.zeros((n_splits, n_levels, n_genes), bool)
    phi, raw, status = np.zeros(data.shape), np.zeros(data.shape), np.zeros(data.shape, np.int8)
    rows, columns = [], []
    for index, result in results.items():
        solver = result.solver
        solved = np.nan_to_num(result.coefficients)
        coefficients[index], slope[index] = solver.in_design_terms(solved)
        absent[index, : result.absent.shape[1]] = result.absent.T
        phi[index], raw[index] = result.phi, result.phi_raw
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
