"""Fits made by PyDESeq2."""

from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from .._anndata import places
from .._anndata.arguments import read_labels
from .._anndata.entries import open_counts
from .._anndata.fitting import FitSettings, describe_fit, prepare_fit
from .._anndata.guards import public
from .._anndata.writing import write
from .._kernels.compilation import Array
from .._models.design import Design
from .._models.model import Status

_NEEDED = "obs.size_factors", "obsm.design_matrix", "varm.LFC", "var.dispersions"


def _require_supported(dds: Any) -> None:
    if "size_factors" in dds.obsm and "size_factors" not in dds.obs:
        raise ValueError(
            "This DeseqDataSet was fitted by a PyDESeq2 older than 0.5.2. Upgrade with "
            "`pip install 'pydeseq2>=0.5.2'`, and fit it again."
        )
    if missing := [each for each in _NEEDED if not places.exists(dds, places.Place.of(each))]:
        raise ValueError(
            f"This DeseqDataSet has not been fitted: it lacks {', '.join(missing)}. "
            "Run `dds.deseq2()` first."
        )
    if "normalization_factors" in dds.layers:
        raise ValueError(
            "This fit has a normalisation factor for each gene. Pass its means to "
            "`scp.pp.pearson_residuals(mean=..., phi=..., design=...)` instead."
        )


def _fitted_counts(dds: Any) -> Array:
    """The counts after the replacement of outliers, which PyDESeq2 keeps apart from X."""
    counts = np.array(dds.X)
    if "replaced" not in dds.var or not dds.var["replaced"].any():
        return counts
    if not hasattr(dds, "counts_to_refit"):
        raise ValueError(
            "PyDESeq2 replaced outliers in this fit, but the replaced counts are lost when a "
            "DeseqDataSet is sliced or saved as an AnnData. Pass the object that was fitted."
        )
    # A gene that is replaced but not refitted had no counts left.
    counts[:, dds.var["replaced"].to_numpy(bool)] = 0
    if (refitted := dds.var["refitted"].to_numpy(bool)).any():
        counts[:, refitted] = dds.counts_to_refit.X
    return counts


def _store_fit(adata: AnnData, dds: Any) -> None:
    """Store μ = size factor × exp(design · LFC) as the model of the counts in X."""
    size_factors, matrix = dds.obs["size_factors"].to_numpy(float), dds.obsm["design_matrix"]
    phi, coefficients = dds.var["dispersions"].to_numpy(float), np.asarray(dds.varm["LFC"], float).T
    all_zero = ~adata.X.any(axis=0)
    if (unfitted := ~all_zero & ~np.isfinite(phi + coefficients.sum(axis=0))).any():
        raise ValueError(
            f"PyDESeq2 has no estimate for {dds.var_names[unfitted][0]!r}. Drop such genes first."
        )
    settings = FitSettings(
        "analytic", read_labels(adata, None, ""), size_factors, "obs.size_factors"
    )
    data = prepare_fit(adata, open_counts(adata, "X", False, None), settings)
    model = data.model(
        design=Design.of(np.asarray(matrix, np.float64), getattr(matrix, "columns", None)),
        coefficients=np.where(all_zero, 0, coefficients)[None],
        levels=sparse.csr_array(np.ones((adata.n_obs, 1), np.float32)),
        absent=all_zero[None, None],
        phi=np.where(all_zero, 0, phi)[None],
    )
    saturated = Status.saturated * (model.df_by_split == 0)
    model = replace(model, status=np.maximum(model.status, saturated).astype(np.int8))
    formula = dds.design if isinstance(getattr(dds, "design", None), str) else "array"
    notes = {"method": "pydeseq2", "dispersion": "gene", "design": formula}
    write(adata, *describe_fit(adata, data, model, settings, **notes).results(adata))


@public
def from_pydeseq2(dds: Any) -> AnnData:
    """A new AnnData with the counts of a PyDESeq2 data set, and its fit as the stored model.

    The means are size factor × exp(design · LFC), and φ is ``var["dispersions"]``. Residuals are
    not clipped. PyDESeq2 keeps every mean above 0, so only all-zero genes lose observations.

    With seven or more replicates, PyDESeq2 replaces outlying counts and fits those genes again.
    ``X`` then holds the counts that it fitted, and ``layers["original_counts"]`` the ones that you
    gave. ``var["replaced"]`` marks the genes. For residuals of the original counts under a fit to
    them, use ``DeseqDataSet(..., refit_cooks=False)``.

    Parameters
    ----------
    dds
        A ``pydeseq2.dds.DeseqDataSet`` after ``dds.deseq2()``, from PyDESeq2 0.5.2 or later. It
        is not changed.

    Examples
    --------
    >>> import scpearson as scp
    >>> from pydeseq2.dds import DeseqDataSet
    >>> bulk = scp.datasets.simulate(n_cells=12, n_genes=200, n_groups=2, depth=1e5, rng=0)
    >>> options = dict(design="~ group", fit_type="mean", n_cpus=1, quiet=True)
    >>> dds = DeseqDataSet(counts=bulk.to_df(), metadata=bulk.obs, **options)
    >>> dds.deseq2()
    >>> adata = scp.io.from_pydeseq2(dds)
    >>> int(scp.pp.pearson_residuals(adata, out=True).df.max())
    10
    """
    _require_supported(dds)
    adata = AnnData(_fitted_counts(dds), obs=dds.obs.copy(), var=dds.var.copy())
    if not np.array_equal(adata.X, dds.X):
        adata.layers["original_counts"] = dds.X.copy()
    _store_fit(adata, dds)
    return adata
