"""Residuals and fitted means of chosen genes, from the stored model."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from ._analyses import residuals as blocks
from ._analyses.quantile import Uniforms, quantile_block
from ._anndata import arguments
from ._anndata.designs import read_regressors
from ._anndata.embedding import nuisance_design
from ._anndata.entries import gene_labels, read_genes
from ._anndata.guards import public
from ._anndata.schema import LoadedModel, load_fit
from ._blocks.passes import storing
from ._kernels.compilation import Array

__all__ = ["fitted_means", "residuals"]

_KINDS: dict[str, Callable[..., Any]] = {
    "pearson": blocks.pearson_block,
    "deviance": blocks.deviance_block,
    "response": blocks.response_block,
    "quantile": quantile_block,
}


def _load(
    adata: AnnData, genes: Any, gene_symbols: Any, dtype: Any, use: Any, n_jobs: int | None
) -> tuple[LoadedModel, Array, Callable[[Array], pd.DataFrame]]:
    """The model of the distinct genes, their positions, and what makes their values a table."""
    wanted, labels = read_genes(adata, genes, gene_symbols), gene_labels(adata, gene_symbols)
    arguments.require_room_for_layer((adata.n_obs, len(wanted)), dtype, "Ask for fewer `genes`.")
    fitted = load_fit(adata, use, n_jobs, reuse_model=True)
    wanted = fitted.covered(wanted, labels, strict=genes is not None)
    order, distinct = pd.factorize(wanted)

    def as_table(values: Array) -> pd.DataFrame:
        values = values if len(distinct) == len(wanted) else values[:, order]
        return pd.DataFrame(values, adata.obs_names, labels[wanted], copy=False)

    return fitted.select(distinct), distinct, as_table


@public
def residuals(
    adata: AnnData,
    genes: Any = None,
    *,
    kind: Literal["pearson", "deviance", "response", "quantile"] = "pearson",
    clip: float | None = None,
    regress_out: Any = None,
    rng: Any = None,
    gene_symbols: str | None = None,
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
        root of the unit deviance) and ``"response"`` (y − μ) have neither. Nor has ``"quantile"``:
        randomised quantile residuals, which are standard normal under a true model at any mean.
        For those, fractional counts are rounded.
    clip
        For ``"pearson"``: limit residuals to ±clip, in place of the model's clip.
    regress_out
        A formula over obs, or names of obs columns. The residuals are centred and regressed on
        them, over the cells that are present.
    rng
        For ``"quantile"``: a seed or a NumPy generator. With one seed, an entry's random number
        depends only on the names of its cell and gene.
    gene_symbols
        A var column, such as ``"feature_name"``, by which genes are named in place of the index.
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
    if rng is not None and kind != "quantile":
        raise ValueError(f"Only kind='quantile' is random and takes `rng`, not {kind!r}.")
    dtype, regressors = arguments.float_dtype(dtype), read_regressors(adata, regress_out)
    (counts, model, _), chosen, as_table = _load(adata, genes, gene_symbols, dtype, use, n_jobs)
    model = model.clipped_at(arguments.read_clip(clip))
    if kind == "quantile":
        make = partial(make, Uniforms.of(adata.obs_names, adata.var_names, rng).select(chosen))
    if regressors is None:
        job = storing("Reading genes", partial(make, model, dtype), len(chosen))
        return as_table(counts.run(job)["matrix"])
    layout = blocks.Layout(np.arange(len(chosen)), len(chosen), dtype)
    make, design = partial(make, model, np.float64), nuisance_design(regressors, model)
    return as_table(
        blocks.regressed_residuals(counts, model, make, design, layout, lazy=False).layer
    )


@public
def fitted_means(
    adata: AnnData,
    genes: Any = None,
    *,
    gene_symbols: str | None = None,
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
    gene_symbols
        A var column, such as ``"feature_name"``, by which genes are named in place of the index.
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
    dtype = arguments.float_dtype(dtype)
    (counts, model, _), chosen, as_table = _load(adata, genes, gene_symbols, dtype, use, n_jobs)
    job = storing("Reading genes", partial(blocks.means_block, model, dtype), len(chosen))
    return as_table(counts.run(job)["matrix"])
