"""μ = size factor × gene total / sum of size factors, with a given dispersion."""

from dataclasses import dataclass, replace

import numpy as np

from .._blocks.counts import Counts
from .._blocks.resources import warn
from .._kernels.compilation import Array
from .method import CountTotals, FitData, Method
from .regression import Regression

DEFAULT_THETA = 100.0
# In 30 real data sets, under 15% of the non-zeros were 1 for reads, and over 17% for molecules.
_MOST_ONES_IN_READS = 0.15


@dataclass(frozen=True)
class _Totals(CountTotals):
    zeros: float  # among the cells and genes that have counts
    ones: float
    non_zeros: float


def _summarise(counts: Counts, split: Array) -> _Totals:
    summary = counts.run(split=split)
    cells, genes = summary["cell totals"], summary["gene totals"]
    non_zeros, ones = summary["non-zeros and ones"]
    zeros = np.count_nonzero(cells) * np.count_nonzero(genes.any(axis=0)) - non_zeros
    own = genes.take(counts.columns, axis=1)
    return _Totals(cells, own, genes.sum(axis=0), zeros, ones, non_zeros)


def _warn_of_reads(totals: _Totals) -> None:
    """Amplified molecules leave many zeros, but few ones. Deep UMI counts have few of both."""
    share = totals.ones / totals.non_zeros
    if share < _MOST_ONES_IN_READS and totals.zeros > 2 * totals.ones + 1000:
        warn(
            f"These look like read counts, not UMIs: only {share:.0%} of the non-zeros are 1. "
            "Reads vary far more than the default model allows, so abundant genes will seem "
            "variable. For Smart-seq2, pass amplification=50 and theta=10. For bulk data, "
            "use `fit_nb(method='glm')`. If they are UMIs, pass amplification=1."
        )


def _fit(
    data: FitData[_Totals], phi: Array | None = None, amplification: float | None = None
) -> Regression:
    if phi is None and amplification is None and not data.counts.allows_fractional:
        _warn_of_reads(data.summary)
    phi = np.full(data.shape, 1 / DEFAULT_THETA if phi is None else phi)
    model = data.model(coefficients=data.log_rates()[:, None], phi=phi, rank=1)
    return replace(model, amplification=amplification or 1.0)


ANALYTIC = Method(
    _fit,
    {"phi": (), "theta": (), "amplification": ()},
    _summarise,
    bytes_per_gene=150,
    is_one_pass=True,
    dispersion="given",
)
