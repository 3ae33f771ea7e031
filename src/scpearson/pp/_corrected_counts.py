from typing import Any

import numpy as np
from anndata import AnnData

from .._analyses import corrected
from .._anndata import arguments, writing
from .._anndata.guards import public
from .._anndata.reuse import load_fit
from .._blocks.passes import choose_lazy


@public
def corrected_counts(
    adata: AnnData,
    *,
    target_depth: float | None = None,
    use: Any = None,
    lazy: bool | None = None,
    reuse_model: bool = False,
    out: Any = False,
    n_jobs: int | None = None,
) -> Any:
    """The counts that would have the same residuals if all cells had one depth.

    With μ* the mean at that depth and r the unclipped residual, a count becomes
    max(0, round(μ* + r √(μ* + φμ*²))). Writes the sparse ``layers["corrected_counts"]`` and
    ``uns["corrected_counts"]``.

    Use them for plots and marker ranks, not as input to a count model. In a cell far shallower than
    the target most zeros turn positive, and in a small panel the totals still follow depth.

    Parameters
    ----------
    adata
        With a model from :func:`fit_nb`.
    target_depth
        On the scale of the size factors. By default their median, or with ``split_by`` the least
        of the samples' medians.
    use
        Where the counts are, if they have moved since the fit.
    lazy
        Make the layer a Dask array. By default, if the counts are not in memory.
    reuse_model
        Keep the stored model although cells have been dropped since the fit.
    out
        ``"layers.k"`` writes there, and ``uns["k"]``. ``True`` returns the matrix and writes
        nothing.
    n_jobs
        Threads. By default, all the cores that this process may use.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=300, n_genes=500, rng=0)
    >>> scp.pp.fit_nb(adata, method="sct_v2")
    >>> scp.pp.corrected_counts(adata)
    >>> adata.layers["corrected_counts"].format
    'csr'
    """
    fitted = counts, model, settings = load_fit(adata, use, n_jobs, reuse_model=reuse_model)
    if target_depth is None:
        target_depth = corrected.default_target(model)
    depth = arguments.number(target_depth, "target_depth", 0, np.inf, "()")
    lazy = choose_lazy(lazy, counts.in_memory)
    if out is True:
        return corrected.corrected_counts(counts, model, depth, lazy=lazy)
    out = out or "corrected_counts"
    target = writing.destination(adata, out, "out", ("layers",), inputs=fitted.inputs)
    layer = corrected.corrected_counts(counts, model, depth, lazy=lazy)
    record = {"target_depth": depth, "fit_id": settings["fit_id"]}
    writing.write(adata, writing.Result("corrected", target.key, record, {target: layer}))
    return None
