from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analyses import fit_check
from .._analyses.quantile import Uniforms
from .._anndata import arguments, writing
from .._anndata.entries import among_genes, read_mask
from .._anndata.fitting import fit_own_rates
from .._anndata.guards import public
from .._anndata.places import Place
from .._anndata.schema import load_fit, mean_counts
from .._version import __version__

MEAN_SQUARE, RECORD = Place("obs", "fit_mean_square"), Place("uns", "fit_check")


def read_by(adata: AnnData, by: Any) -> tuple[pd.Categorical, str]:
    """Each cell's group, and where that came from. Cells may be alone in a group, or in none."""
    if by is None:
        return pd.Categorical.from_codes(np.zeros(adata.n_obs, np.int8), ["all"]), ""
    codes, levels, source = arguments.read_groups(adata, by, "by")
    if not levels:
        raise ValueError(f"`by` ({source}) is missing for every cell. Name a column with labels.")
    return pd.Categorical(levels, pd.unique(np.array(levels))).take(codes, allow_fill=True), source


@public
def check_fit(
    adata: AnnData,
    *,
    by: Any = None,
    mask: Any = None,
    use: Any = None,
    reuse_model: bool = False,
    n_jobs: int | None = None,
) -> None:
    """Check how well the stored model fits genes, cells and samples, in one pass over the counts.

    Writes ``obs["fit_mean_square"]``, each cell's mean r² over the informative genes, which is
    adjusted for leverage and is 1 under a true model. ``uns["fit_check"]`` gets the tables
    ``by_abundance``, ``by_depth`` and ``by_group`` (residual mean and variance, and observed and
    expected zeros), ``quantiles``, and ``technical_theta``, the θ of the least variable genes. In
    a tissue that includes biology, so do not pass it to ``fit_nb``. The model's clip and variance
    floor are not applied.

    :func:`scpearson.pl.check_fit` draws the result. :doc:`/checking-a-fit` defines the statistics,
    and says how to read them.

    Parameters
    ----------
    adata
        With a model from :func:`~scpearson.pp.fit_nb` or :func:`~scpearson.pp.recipe`, or a
        supplied one.
    by
        An obs column, or a list of them: the rows of ``by_group``. A group may be a single sample.
        Cells without a label are left out of that table.
    mask
        Gene names, or a boolean var column or array: the genes to check. Depth is unaffected.
        Antibodies and guides are checked only if the mask holds no gene.
    use
        Where the counts are, if they have moved since the fit.
    reuse_model
        Check the stored model although cells have been dropped since the fit. Leverages are then
        those among the cells that are left.
    n_jobs
        Threads. By default, all the cores that this process may use.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=500, n_genes=500, phi=0.01, rng=0)
    >>> scp.pp.fit_nb(adata)
    >>> scp.tl.check_fit(adata)
    >>> round(float(adata.obs["fit_mean_square"].mean()), 1)
    1.0
    """
    writing.require_writable(adata)
    writing.require_replaceable(adata, "check", [MEAN_SQUARE, RECORD])
    (groups, source), wanted = read_by(adata, by), among_genes(adata, read_mask(adata, mask))
    fitted = load_fit(adata, use, n_jobs, reuse_model=reuse_model)
    genes = fitted.covered(wanted, adata.var_names, strict=False)
    counts, model, settings = fitted.select(genes)
    uniforms = Uniforms.of(adata.obs_names, adata.var_names, 0).select(genes)
    check = partial(fit_check.check_fit, mean=mean_counts(adata, fitted)[genes], uniforms=uniforms)
    if settings["dispersion"] == "regularised":  # Smoothed means are off, which would pass for θ.
        counts = counts.cached()
        result = check(counts, model)
        own_rates = fit_own_rates(adata, counts.without_checks(), model)
        result = result._replace(technical_theta=check(*own_rates).technical_theta)
    else:
        result = check(counts, model)

    record = result._asdict()
    cells = record.pop("cells")
    by_group = fit_check.cell_table(cells, groups)
    record |= {
        "by_group": by_group.set_axis(by_group.index.astype(object)),
        "by": source,
        "mask": arguments.describe(mask, mask),
        "n_obs": adata.n_obs,
        "fit_id": settings["fit_id"],
        "version": __version__,
    }
    mean_square = cells["mean_square"].to_numpy(copy=True)
    writing.write(adata, writing.Result("check", RECORD.key, record, {MEAN_SQUARE: mean_square}))
