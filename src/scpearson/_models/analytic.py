"""μ = size factor × gene total / sum of size factors, with a given dispersion."""

from dataclasses import replace

import numpy as np

from .._blocks.resources import warn
from .._kernels.compilation import Array
from .method import CountTotals, FitData, Method, total_counts
from .regression import Regression

DEFAULT_THETA = 100.0
# In 30 real data sets, under 15% of the non-zeros were 1 for reads, and over 17% for molecules.
_MOST_ONES_IN_READS = 0.15


def _warn_of_reads(data: FitData[CountTotals]) -> None:
    """Amplified molecules leave many zeros, but few ones. Deep UMI counts have few of both."""
    totals, n_cells = data.summary, np.count_nonzero(data.size_factors)
    non_zeros, ones = totals.non_zeros_and_ones
    zeros = n_cells * np.count_nonzero(totals.column_totals) - non_zeros
    of_antibodies = np.minimum(totals.gene_totals[:, ~data.is_gene].sum(axis=0), n_cells).sum()
    share = ones / max(non_zeros - of_antibodies, 1)
    if share < _MOST_ONES_IN_READS and zeros > 2 * ones + 1000:
        warn(
            f"These look like read counts, not UMIs: only {share:.0%} of the non-zeros are 1. "
            "Reads vary far more than the default model allows, so abundant genes will seem "
            "variable. For Smart-seq2, pass amplification=50 and theta=10. For bulk data, "
            "use `fit_nb(method='glm')`. If they are UMIs, pass amplification=1."
        )


def _fit(
    data: FitData[CountTotals], phi: Array | None = None, amplification: float | None = None
) -> Regression:
    if phi is None and amplification is None and not data.counts.reader.allow_fractional:
        _warn_of_reads(data)
    phi = np.full(data.shape, 1 / DEFAULT_THETA if phi is None else phi)
    model = data.model(coefficients=data.log_rates()[:, None], phi=phi, rank=1)
    return replace(model, amplification=amplification or 1.0)


ANALYTIC = Method(
    _fit,
    {"phi": (), "theta": (), "amplification": ()},
    total_counts,
    bytes_per_gene=150,
    is_one_pass=True,
    dispersion="given",
)
