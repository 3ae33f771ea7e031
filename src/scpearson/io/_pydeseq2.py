"""Fits made by PyDESeq2."""

from typing import Any

import numpy as np
from anndata import AnnData

from .._anndata import places
from .._anndata.guards import public
from .._anndata.importing import store_regression
from .._models.design import Design


@public
def from_pydeseq2(dds: Any) -> AnnData:
    """A new AnnData with the counts of a PyDESeq2 data set, and its fit as the stored model.

    The means are size factor × exp(design · LFC), and φ is ``var["dispersions"]``. Residuals are
    not clipped. PyDESeq2 keeps every mean above 0, so only all-zero genes lose observations.

    Parameters
    ----------
    dds
        A ``pydeseq2.dds.DeseqDataSet`` after ``dds.deseq2()``. It is not changed.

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
    needed = (
        ("obs", "size_factors"),
        ("obsm", "design_matrix"),
        ("varm", "LFC"),
        ("var", "dispersions"),
    )
    if missing := [f"{each}.{key}" for each, key in needed if key not in places.keys(dds, each)]:
        raise ValueError(
            f"This is no finished fit: it lacks {', '.join(missing)}. Run `dds.deseq2()` first."
        )
    if "normalization_factors" in dds.layers:
        raise ValueError(
            "This fit has a normalisation factor for each gene. Pass its means to "
            "`scp.pp.pearson_residuals(mean=..., phi=..., design=...)` instead."
        )
    adata = AnnData(dds.X.copy(), obs=dds.obs.copy(), var=dds.var.copy())
    matrix, coefficients = dds.obsm["design_matrix"], np.asarray(dds.varm["LFC"], np.float64).T
    phi, size = dds.var["dispersions"].to_numpy(float), dds.obs["size_factors"].to_numpy(float)
    all_zero = ~dds.X.any(axis=0)
    if (unfitted := ~all_zero & ~np.isfinite(phi + coefficients.sum(axis=0))).any():
        raise ValueError(
            f"PyDESeq2 has no estimate for {adata.var_names[unfitted][0]!r}. Drop such genes first."
        )
    store_regression(
        adata,
        size_factors=size,
        design=Design.of(np.asarray(matrix, np.float64), getattr(matrix, "columns", None)),
        coefficients=np.where(all_zero, 0, coefficients),
        phi=np.where(all_zero, 0, phi),
        method="pydeseq2",
        formula=dds.design if isinstance(getattr(dds, "design", None), str) else "array",
    )
    return adata
