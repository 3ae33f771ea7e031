"""μ = size factor × gene total / sum of size factors, with a given dispersion."""

import numpy as np

from .._kernels.compilation import Array
from .method import FitData, Method, total_counts
from .regression import Regression

DEFAULT_THETA = 100.0
_UNSEEN_COUNT = 0.5


def _rates_of_chosen_cells(data: FitData, chosen: Array) -> Array:
    n_splits = data.shape[0]
    sizes = np.bincount(data.split, data.size_factors * chosen, n_splits)
    if (lacking := (sizes == 0) & data.summary.gene_totals.any(axis=1)).any():
        raise ValueError(
            f"`fit_on` chooses no cell with counts{data.where(int(lacking.argmax()))}. Choose "
            "some, or drop those cells."
        )
    found = total_counts(data.counts, np.where(chosen, data.split + 1, 0)).gene_totals[1:]
    totals = np.pad(found, [(0, n_splits - len(found)), (0, 0)])
    # A gene that only the other cells have is the strongest effect of all. μ = 0 would hide it.
    totals = np.where(totals > 0, totals, _UNSEEN_COUNT * (data.summary.gene_totals > 0))
    with np.errstate(divide="ignore"):
        return np.log(totals / np.where(sizes > 0, sizes, 1)[:, None])


def _fit(data: FitData, phi: Array | None = None, fit_on: Array | None = None) -> Regression:
    log_rates = data.log_rates() if fit_on is None else _rates_of_chosen_cells(data, fit_on)
    phi = np.full(data.shape, 1 / DEFAULT_THETA if phi is None else phi)
    return data.model(coefficients=log_rates[:, None], phi=phi, rank=1)


ANALYTIC = Method(
    _fit,
    {"phi": (), "theta": (), "amplification": (), "fit_on": ()},
    total_counts,
    bytes_per_gene=150,
    is_one_pass=True,
    dispersion="given",
)
