"""Storing a regression that another package fitted."""

from dataclasses import replace

import numpy as np
from anndata import AnnData
from scipy import sparse

from .._models.design import Design
from .._models.model import Status
from .arguments import read_labels
from .entries import open_counts
from .fitting import FitSettings, describe_fit, prepare_fit
from .writing import write


def store_regression(
    adata: AnnData,
    *,
    size_factors: np.ndarray,
    design: Design,
    coefficients: np.ndarray,
    phi: np.ndarray,
    method: str,
    formula: str,
) -> None:
    """Store μ = size factor × exp(design · coefficients) as the model of the counts in X.

    `coefficients` is design columns × genes. It and `phi` are finite, and 0 for all-zero genes.
    """
    counts = open_counts(adata, "X", allow_fractional=False, n_jobs=None)
    no_split = read_labels(adata, None, "")
    settings = FitSettings("analytic", no_split, size_factors, "obs.size_factors")
    data = prepare_fit(adata, counts, settings)
    all_zero = data.summary.gene_totals[0] == 0
    model = data.model(
        design=design,
        coefficients=coefficients[None],
        levels=sparse.csr_array(np.ones((adata.n_obs, 1), np.float32)),
        absent=all_zero[None, None],
        phi=phi[None],
    )
    saturated = Status.saturated * (model.df_by_split == 0)
    model = replace(model, status=np.maximum(model.status, saturated).astype(np.int8))
    notes = {"method": method, "dispersion": "gene", "design": formula}
    record = describe_fit(adata, data, model, settings, **notes)
    write(adata, *record.results(adata))
