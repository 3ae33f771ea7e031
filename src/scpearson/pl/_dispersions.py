"""Each gene's mean count and own dispersion in one split, also where the fit stored neither."""

from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from .._analyses.moments import residual_moments
from .._anndata.places import annotations
from .._anndata.reuse import load_fit
from .._anndata.schema import load_regression
from .._blocks.counts import Counts
from .._blocks.matrices import open_matrix
from .._blocks.resources import warn
from .._kernels.compilation import Array
from .._models.model import Model


def _only(model: Model, split: int) -> Model:
    return replace(model, size_factors=np.where(model.split == split, model.size_factors, 0))


def _weights(model: Model, like: Counts | None = None) -> Array:
    """Σ μ² / Var for each gene, which is Σr² if every count is zero."""
    shape = like.matrix.shape if like else (len(model.size_factors), model.n_genes)
    matrix = open_matrix(sparse.csr_matrix(shape, dtype=np.float32), "")
    zeros = Counts.of(matrix, 1, allow_fractional=False)
    if like is not None:  # Supplied means travel with the counts.
        zeros = replace(like.without_checks(), matrix=matrix)
    return residual_moments(zeros, model).residuals[1].sum(axis=0)


def _unadorned(model: Model) -> Model:
    return replace(model, floor=np.zeros(model.n_splits)).clipped_at(np.inf)


def _from_counts(adata: AnnData, split: int, use: Any) -> tuple[Array, Array]:
    """Under the model's φ₀, a gene with dispersion φ has E[r²] = 1 + (φ − φ₀) μ² / Var."""
    fitted = load_fit(adata, use, None, reuse_model=True)
    genes = fitted.covered(np.arange(adata.n_vars), adata.var_names, strict=False)
    counts, model, _ = fitted.select(genes)
    model = _unadorned(model)
    moments, own = residual_moments(counts, model), _only(model, split)
    df, rank = own.df_resid(counts)
    weights = _weights(own, counts) * (1 - rank / max(own.n_cells, 1))
    mean, phi = np.full((2, adata.n_vars), np.nan)
    mean[genes] = moments.counts[0, split] / max(np.count_nonzero(model.split == split), 1)
    excess = (moments.residuals[1, split] - df) / np.where(weights * df > 0, weights, np.nan)
    phi[genes] = np.maximum(model.phi[split] + excess, 0)
    return mean, phi


def _fitted_mean(model: Model, split: int) -> Array:
    """For Poisson counts, μ² / Var is μ."""
    poisson = replace(_unadorned(model), phi=np.zeros_like(model.phi), amplification=1.0)
    return _weights(_only(poisson, split)) / max(np.count_nonzero(model.split == split), 1)


def means_and_estimates(
    adata: AnnData, settings: dict[str, Any], split: int, raw: Array | None, use: Any
) -> tuple[Array, Array | None]:
    """`raw` are the fit's own estimates. Without them, moment estimates are made."""
    is_split = len(settings["splits"]) > 1
    mean = annotations(adata, "var")["nb_total"].to_numpy() / settings["n_obs"]
    if raw is not None and not is_split:
        return mean, raw
    try:
        mean, estimates = _from_counts(adata, split, use)
    except (KeyError, ValueError):
        if use is not None:
            raise
        # Counts are often normalised after the fit, and the stored model is still worth seeing.
        lost = "leaves out each gene's own estimate" if raw is None else "shows fitted means"
        warn(
            f"The counts of the fit are no longer in {settings['use']}, so the plot {lost}. "
            "Say where they are with `use=`."
        )
        return _fitted_mean(load_regression(adata, settings), split) if is_split else mean, raw
    return mean, estimates if raw is None else raw
