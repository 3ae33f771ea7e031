"""Residuals and fitted means of chosen genes, from the stored model."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import pandas as pd
from anndata import AnnData

from ._analyses.residuals import deviance_block, means_block, pearson_block, response_block
from ._anndata import arguments
from ._anndata.guards import public
from ._anndata.reuse import load_fit
from ._blocks.passes import storing

__all__ = ["fitted_means", "residuals"]

_KINDS = {"pearson": pearson_block, "deviance": deviance_block, "response": response_block}


def _fetch(
    adata: AnnData,
    genes: Any,
    make: Callable[..., Any],
    clip: float | None,
    dtype: Any,
    use: Any,
    n_jobs: int | None,
) -> pd.DataFrame:
    wanted, dtype = arguments.read_genes(adata, genes), arguments.float_dtype(dtype)
    arguments.require_room_for_layer((adata.n_obs, len(wanted)), dtype, "Ask for fewer `genes`.")
    fitted = load_fit(adata, use, n_jobs, reuse_model=True)
    wanted = fitted.covered(wanted, adata.var_names, strict=genes is not None)
    order, distinct = pd.factorize(wanted)
    counts, model, _ = fitted.select(distinct)
    values = counts.run(
        storing("Reading genes", partial(make, model.clipped_at(clip), dtype), len(distinct))
    )["matrix"]
    values = values if len(distinct) == len(wanted) else values[:, order]
    return pd.DataFrame(values, adata.obs_names, adata.var_names[wanted], copy=False)


@public
def residuals(
    adata: AnnData,
    genes: Any = None,
    *,
    kind: Literal["pearson", "deviance", "response"] = "pearson",
    clip: float | None = None,
    dtype: Any = "float32",
    use: Any = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """The residuals of some genes, cells by genes. This also works after cells were dropped.

    Parameters
    ----------
    adata
        With a model from :func:`~scpearson.pp.fit_nb`.
    genes
        A name, several names or a boolean mask. All genes by default.
    kind
        ``"pearson"`` has the model's clip and floor, as the layer does. ``"deviance"`` (the signed
        root of the unit deviance) and ``"response"`` (y − μ) have neither.
    clip
        For ``"pearson"``: limit residuals to ±clip, in place of the model's clip.
    dtype
        ``"float32"`` or ``"float64"``.
    use
        Where the counts are, if they have moved since the fit.
    n_jobs
        Threads. By default, all the cores that this process may use.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=100, n_genes=50, rng=0)
    >>> scp.pp.fit_nb(adata)
    >>> scp.get.residuals(adata, ["gene_3", "gene_7"], kind="deviance").shape
    (100, 2)
    """
    make = _KINDS[arguments.choice(kind, "kind", _KINDS)]
    if clip is not None and kind != "pearson":
        raise ValueError(f"Only kind='pearson' takes `clip`, not {kind!r}.")
    return _fetch(adata, genes, make, arguments.read_clip(clip), dtype, use, n_jobs)


@public
def fitted_means(
    adata: AnnData,
    genes: Any = None,
    *,
    dtype: Any = "float32",
    use: Any = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """The fitted means μ of some genes, cells by genes. This also works after cells were dropped.

    Parameters
    ----------
    adata
        With a model from :func:`~scpearson.pp.fit_nb`.
    genes
        A name, several names or a boolean mask. All genes by default.
    dtype
        ``"float32"`` or ``"float64"``.
    use
        Where the counts are, if they have moved since the fit. They are read to check that the
        model is still theirs.
    n_jobs
        Threads. By default, all the cores that this process may use.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=100, n_genes=50, rng=0)
    >>> scp.pp.fit_nb(adata)
    >>> means = scp.get.fitted_means(adata, "gene_3", dtype="float64")
    >>> round(means["gene_3"].sum()) == int(adata[:, "gene_3"].X.sum())
    True
    """
    return _fetch(adata, genes, means_block, None, dtype, use, n_jobs)
