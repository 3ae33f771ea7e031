"""μ = size × gene total / sum of sizes, with a given dispersion."""

from dataclasses import fields, replace

import numpy as np

from ..._kernels.compilation import Array
from ..model import OwnDepth, Regression
from .base import Method, Problem

DEFAULT_THETA = 100.0


def _fit(problem: Problem) -> Regression:
    phi = np.full(problem.shape, 1 / DEFAULT_THETA if problem.phi is None else problem.phi)
    return problem.model(coefficients=problem.log_rates()[:, None], phi=phi, rank=1)


def depth_from_genes(
    problem: Problem, model: Regression, genes: Array
) -> tuple[Regression, OwnDepth]:
    """The joint model in which depth is the total of `genes` alone, as in scanpy's recipe.

    The first result has all genes but still the old sizes. The second has only `genes`, and
    finds the new sizes in whichever pass comes next.
    """
    total = problem.survey.gene_totals[:, genes].sum()
    model = replace(model, coefficients=model.coefficients + np.log(model.size.sum() / total))
    selected = model.select(genes)
    return model, OwnDepth(
        **{field.name: getattr(selected, field.name) for field in fields(selected)},
        least_size=1e-30 if problem.counts.allows_fractional else 1.0,
        mean_size=total / len(model.size),
    )


ANALYTIC = Method(_fit, keywords=("phi", "theta"), needs_tallies=False, dispersion="given")
