"""μ = size × gene total / sum of sizes, with a given dispersion."""

from dataclasses import fields, replace

import numpy as np

from .._kernels.compilation import Array
from .count_summary import total_counts
from .method import FitData, Method
from .model import OwnDepth, Regression

DEFAULT_THETA = 100.0


def _fit(data: FitData, phi: Array | None = None) -> Regression:
    phi = np.full(data.shape, 1 / DEFAULT_THETA if phi is None else phi)
    return data.model(coefficients=data.log_rates()[:, None], phi=phi, rank=1)


def depth_from_genes(data: FitData, model: Regression, genes: Array) -> tuple[Regression, OwnDepth]:
    """The joint model in which depth is the total of `genes` alone, as in scanpy's recipe.

    The first result has all genes but still the old sizes. The second has only `genes`, and
    finds the new sizes in whichever pass comes next.
    """
    total = data.summary.gene_totals[:, genes].sum()
    model = replace(
        model, coefficients=model.coefficients + np.log(model.size_factors.sum() / total)
    )
    selected = model.select(genes)
    return model, OwnDepth(
        **{field.name: getattr(selected, field.name) for field in fields(selected)},
        least_size=1e-30 if data.counts.allows_fractional else 1.0,
        mean_size=total / len(model.size_factors),
    )


ANALYTIC = Method(
    _fit, {"phi": (), "theta": ()}, total_counts, bytes_per_gene=150, dispersion="given"
)
