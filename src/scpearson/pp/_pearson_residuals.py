from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analyses import residuals
from .._anndata import arguments, writing
from .._anndata.designs import read_regressors
from .._anndata.embedding import nuisance_design
from .._anndata.entries import open_counts, read_mask
from .._anndata.fitting import refuse_unclear_order, supply
from .._anndata.guards import public
from .._anndata.places import Place, read_record
from .._anndata.schema import collapsed, load_fit
from .._blocks.passes import choose_lazy
from .._models.design import variance_of
from .._version import __version__

_WITHOUT_A_LAYER = (
    "You may not need it: `pp.highly_variable_genes` and `pp.pca` work without it, "
    "out='var.name' gives variance and df alone, `get.residuals` gives chosen genes, and "
    "lazy=True gives a Dask array."
)


class ResidualsResult(NamedTuple):
    """What ``pearson_residuals(out=True)`` returns."""

    residuals: Any
    """Cells by genes: a NumPy array, or a Dask array if lazy."""
    variance: pd.Series
    """Σr² / df for each gene."""
    df: pd.Series
    """The degrees of freedom of each gene."""
    mean: pd.Series
    """Each gene's mean residual."""


def _refuse_stale_layer(adata: AnnData, key: str, record: dict[str, Any]) -> None:
    earlier, entries = read_record(adata, key), writing.listed(adata, "residuals").get(key, [])
    if (
        key in adata.layers
        and Place("layers", key) in entries
        and not all(
            np.array_equal(earlier.get(name, ""), record[name])
            for name in ("fit_id", "clip", "regress_out")
        )
    ):
        raise ValueError(
            f"`layers[{key!r}]` holds the residuals of another fit or clip, and would no longer "
            "match its variances. Delete that layer, or give `out` another name."
        )


def _refuse_without_mean(**given: Any) -> None:
    for name, value in given.items():
        if value is not None:
            raise ValueError(
                f"`{name}` describes a supplied model, so it needs `mean=`. To change the stored "
                "model, fit again with `scp.pp.fit_nb`."
            )


@public
def pearson_residuals(
    adata: AnnData,
    *,
    use: Any = None,
    mean: Any = None,
    phi: Any = None,
    theta: Any = None,
    amplification: float | None = None,
    design: Any = None,
    rank: int | None = None,
    clip: float | None = None,
    regress_out: Any = None,
    mask: Any = None,
    dtype: Any = "float32",
    lazy: bool | None = None,
    allow_fractional: bool = False,
    reuse_model: bool = False,
    out: Any = False,
    n_jobs: int | None = None,
) -> ResidualsResult | None:
    """Compute r = (y − μ) / √(μ + φμ²), and each gene's residual variance Σr² / df.

    The model is the stored one, or the one given by ``mean``. By default this writes
    ``layers["pearson_residuals"]``; ``pearson_residuals_variance``, ``pearson_residuals_df`` and
    ``pearson_residuals_mean`` in var; and ``uns["pearson_residuals"]``.

    Parameters
    ----------
    adata
        Cells by genes.
    use
        Where the raw counts are. By default where the fit read them, or ``"X"`` with ``mean``.
    mean
        Fitted means on the scale of the counts: a layer, a matrix, a DataFrame, or a value per
        gene. With ``out=False`` they replace the stored model.
    phi, theta
        With ``mean``, exactly one: φ, or θ = 1/φ, as a number, per gene or per entry.
    amplification
        With ``mean``, for read counts: α in Var(y) = αμ + φμ². 1 by default.
    design, rank
        With ``mean``, exactly one: the design that was fitted, or its rank (0 for known means).
    clip
        Limit residuals to ±clip. By default the model's clip; a supplied model has none.
    regress_out
        A formula over obs, or names of obs columns. The residuals are centred and regressed on
        them, as in :func:`pca`, and each gene loses a degree of freedom for each covariate.
    mask
        Gene names, or a boolean var column or array. Genes outside it get NaN, and ``mean`` and
        the dispersion need not hold them. The layer keeps its full size: for a few genes, use
        :func:`~scpearson.get.residuals`.
    dtype
        ``"float32"`` or ``"float64"``.
    lazy
        Make the layer a Dask array. By default, if the input is not in memory.
    allow_fractional
        With ``mean``: accept counts that are not whole numbers.
    reuse_model
        Keep the stored model although cells have been dropped since the fit.
    out
        ``"layers.k"`` writes there, and names the other entries after ``k``. ``"var.k"`` writes
        ``k_variance``, ``k_df``, ``k_mean`` and ``uns["k"]`` without building a layer. ``True``
        returns the result and writes nothing.
    n_jobs
        Threads. By default, all the cores that this process may use.

    Examples
    --------
    >>> import anndata, numpy as np, scpearson as scp
    >>> adata = anndata.AnnData(np.array([[8]]))
    >>> result = scp.pp.pearson_residuals(adata, mean=4, phi=0.25, rank=0, out=True)
    >>> round(float(result.residuals[0, 0]), 3)
    1.414
    """
    genes, clip = read_mask(adata, mask), arguments.read_clip(clip)
    dtype, regressors = arguments.float_dtype(dtype), read_regressors(adata, regress_out)
    given = dict(phi=phi, theta=theta, amplification=amplification, design=design, rank=rank)
    results = []
    if mean is not None:
        refuse_unclear_order(adata, mask, mean=mean, phi=phi, theta=theta)
        counts = open_counts(adata, "X" if use is None else use, allow_fractional, n_jobs)
        fitted, supplied = supply(adata, counts, genes, mean=mean, clip=clip, **given)
        results = [] if out else supplied.results(adata)
    else:
        _refuse_without_mean(**given, allow_fractional=allow_fractional or None)
        fitted = load_fit(adata, use, n_jobs, reuse_model=reuse_model)
        genes = fitted.covered(genes, adata.var_names, strict=False)
    counts, model, settings = fitted.select(genes)
    model, layout = model.clipped_at(clip), residuals.Layout(genes, adata.n_vars, dtype)

    target = Place("layers")
    if out is not True:
        containers, name = ("layers", "var"), out or "pearson_residuals"
        target = writing.destination(adata, name, "out", containers, inputs=fitted.inputs)
    wants_layer = target.container == "layers"
    lazy = wants_layer and choose_lazy(lazy, counts.in_memory)
    if wants_layer and not lazy:
        arguments.require_room_for_layer(adata.shape, dtype, _WITHOUT_A_LAYER)

    df, full_rank = model.df_resid(counts)
    if regressors is None:
        found = residuals.pearson_residuals(
            counts, model, layout if wants_layer else None, lazy=lazy
        )
    else:
        nuisance = nuisance_design(regressors, model)
        make = partial(residuals.pearson_block, model, np.float64)
        found = residuals.regressed_residuals(
            counts, model, make, nuisance, layout if wants_layer else None, lazy=lazy
        )
        spent = residuals.added_rank(model, nuisance)
        df, full_rank = np.maximum(df - spent, 0), full_rank + spent
    n_cells = model.n_cells or 1
    statistics = {"variance": variance_of(found.rss, df), "df": df, "mean": found.total / n_cells}
    table = layout.table(statistics, adata.var_names)
    if out is True:
        return ResidualsResult(found.layer, table["variance"], table["df"], table["mean"])

    copied = "method", "mean", "phi", "theta", "amplification", "design", "fit_id"
    record = {
        **{key: settings[key] for key in copied if key in settings},
        "use": counts.matrix.place,
        "rank": full_rank,
        "n_obs": model.n_cells,
        "clip": collapsed(model.clip),
        "clipped_fraction": found.n_clipped / (n_cells * model.n_genes),
        "variance_floor": collapsed(model.floor),
        "regress_out": "" if regressors is None else regressors.text,
        "version": __version__,
    }
    entries, layer = writing.columns(table, f"{target.key}_"), Place("layers", target.key)
    if wants_layer:
        entries[layer] = found.layer
    else:
        _refuse_stale_layer(adata, target.key, record)
    result = writing.Result("residuals", target.key, record, entries, kept=[layer])
    writing.write(adata, *results, result)
    return None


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
        target_depth = residuals.default_target(model)
    depth = arguments.number(target_depth, "target_depth", 0, np.inf, "()")
    lazy = choose_lazy(lazy, counts.in_memory)
    if out is True:
        return residuals.corrected_counts(counts, model, depth, lazy=lazy)
    out = out or "corrected_counts"
    target = writing.destination(adata, out, "out", ("layers",), inputs=fitted.inputs)
    layer = residuals.corrected_counts(counts, model, depth, lazy=lazy)
    record = {"target_depth": depth, "fit_id": settings["fit_id"]}
    writing.write(adata, writing.Result("corrected", target.key, record, {target: layer}))
    return None
