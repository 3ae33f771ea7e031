from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata import arguments, writing
from .._anndata.flavors import DEFAULT, Steps
from .._anndata.guards import public
from .._anndata.reuse import load_fit
from .._anndata.selection import select


@public
def highly_variable_genes(
    adata: AnnData,
    *,
    flavor: Literal["recommended", "scanpy", "seurat"] | None = DEFAULT,
    statistic: Literal["variance", "deviance"] = "variance",
    n_top_genes: int | None = DEFAULT,
    min_residual_variance: float | None = None,
    batch: Any = DEFAULT,
    mask: Any = DEFAULT,
    clip: float | None = DEFAULT,
    use: Any = None,
    reuse_model: bool = False,
    out: Any = False,
    n_jobs: int | None = None,
) -> pd.DataFrame | None:
    """Select the genes whose residuals vary most, without building the residuals.

    As in scanpy, the variance is taken about each gene's own mean and divided by n. Writes
    ``highly_variable``, ``highly_variable_rank``, ``residual_variances``, ``means`` and
    ``variances`` to var, with ``batch`` also ``highly_variable_nbatches`` and
    ``highly_variable_intersection``, and ``uns["hvg"]``.

    After :func:`recipe`, the keywords that you leave out are as they were in the recipe.

    Parameters
    ----------
    adata
        With a model from :func:`fit_nb` or :func:`recipe`.
    flavor
        Rank as that flavor of :func:`recipe` does. ``"recommended"`` favours genes that vary in
        many cells, and keeps the strong markers of rare types. With ``None``, the default, genes
        are ranked once, under the model's clip.
    statistic
        ``"deviance"`` ranks by the binomial deviance from one rate per gene and batch, as scry
        does, and adds ``var["deviance"]``. With your own size factors it is the Poisson deviance.
    n_top_genes
        The most genes to select, or ``None`` for no limit. By default 2,000, or the flavor's
        number. Genes without information, such as those that are all zero, are never selected.
    min_residual_variance
        Select only genes with at least this ``residual_variances``.
    batch
        An obs column, or a list of them. Genes are ranked under a temporary fit in each batch,
        then ordered by the number of batches that select them, and by their median rank. A batch
        has no vote if it has under 100 cells, and is also under half the size of the batch that
        holds the median cell.
    mask
        Gene names, or a boolean var column or array: the genes that may be selected. Depth is
        unaffected.
    clip
        Limit residuals to ±clip. By default the flavor's clip, or else the model's.
    use
        Where the counts are, if they have moved since the fit.
    reuse_model
        Keep the stored model although cells have been dropped since the fit.
    out
        ``"var.k"`` writes ``k``, ``k_rank``, ``k_residual_variances`` and so on, and ``uns["k"]``.
        ``True`` returns the table and writes nothing.
    n_jobs
        Threads. By default, all the cores that this process may use.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=300, n_genes=500, n_groups=3, rng=0)
    >>> scp.pp.fit_nb(adata)
    >>> scp.pp.highly_variable_genes(adata, n_top_genes=50)
    >>> int(adata.var["highly_variable"].sum())
    50
    """
    arguments.choice(statistic, "statistic", ("variance", "deviance"))
    least = arguments.number(min_residual_variance or 0, "min_residual_variance", 0, np.inf)
    if out is not True:
        key = writing.destination(adata, out, "out", ("var",)).key if out else "hvg"
        writing.require_writable(adata)
    fitted = load_fit(adata, use, n_jobs, reuse_model=reuse_model)
    steps = Steps.of_recipe(adata, fitted.settings).updated(
        adata,
        flavor=flavor,
        n_top_genes=adata.n_vars if n_top_genes is None else n_top_genes,
        batch=batch,
        mask=mask,
        clip=clip,
    )
    fitted = fitted if steps.batch is None and statistic == "variance" else fitted.cached()
    selection = select(adata, fitted, steps, statistic=statistic, least_variance=least)
    if out is True:
        return selection.table
    writing.write(adata, selection.result("hvg" if key == "highly_variable" else key))
    return None
