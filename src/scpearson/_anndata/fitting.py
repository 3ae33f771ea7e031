"""From the arguments of a fit to a fitted model. Nothing here writes."""

import warnings
from typing import Any

import numpy as np
from anndata import AnnData

from .._blocks.resources import count_threads, require_memory, serial_blas
from .._kernels.compilation import Array
from .._stats.counts import Counts
from .._stats.methods import METHODS, Problem, default_clip
from .._stats.model import Regression, Status
from .._stats.survey import take_survey
from .arguments import Labels, read_matrix, settle_sizes
from .schema import Fit


def open_counts(adata: AnnData, use: Any, allow_fractional: bool, n_jobs: int | None) -> Counts:
    matrix, columns = read_matrix(adata, use)
    return Counts.of(
        matrix, count_threads(n_jobs), allow_fractional=allow_fractional, columns=columns
    )


def pose_problem(
    adata: AnnData, counts: Counts, method: str, labels: Labels, size: Array | None, **options: Any
) -> Problem:
    """Read the counts once. `size` is None for cell totals."""
    tally = METHODS[method].needs_tallies
    require_memory(
        len(labels.names) * adata.n_vars * (600 if tally else 150),
        f"Fitting {len(labels.names):,} separate models",
        f"Check that {labels.source} labels samples, not cells.",
    )
    survey = take_survey(counts, labels.codes, tally=tally)
    if not survey.gene_totals.any():
        raise ValueError(
            f"All the counts in {counts.matrix.place} are zero, so there is nothing to fit."
        )
    return Problem(
        counts=counts,
        survey=survey,
        size=settle_sizes(adata, size, survey.cell_totals),
        split=labels.codes,
        split_names=labels.names,
        gene_names=adata.var_names,
        **options,
    )


@serial_blas()
def solve_problem(problem: Problem, method: str, clip: float | Array | None) -> Regression:
    model = METHODS[method].fit(problem)
    if n_failed := np.count_nonzero((model.status == Status.not_converged).any(axis=0)):
        warnings.warn(
            f"The fit of {n_failed:,} gene(s) did not converge. They keep their last estimates, "
            "and have 'not_converged' in `var['nb_status']`.",
            stacklevel=5,
        )
    if clip is None and METHODS[method].clips:
        clip = default_clip(model.cells_per_split.sum())
    return model.clipped_at(clip)


def describe_fit(problem: Problem, model: Regression, method: str, **settings: Any) -> Fit:
    counts, survey = problem.counts, problem.survey
    settings = {
        "method": method,
        "use": counts.matrix.place,
        "allow_fractional": counts.allows_fractional,
        "splits": problem.split_names,
        "depth_model": "offset" if model.slope is None else "regression",
        "dispersion": "given"
        if problem.phi is not None
        else METHODS[method].dispersion or problem.dispersion,
        "floor_given": problem.floor is not None,
        **settings,
    }
    return Fit(
        model, settings, survey.cell_totals, survey.gene_totals.sum(axis=0), counts.matrix.shape[1]
    )
