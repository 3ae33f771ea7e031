from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analyses import residuals
from .._anndata import arguments, places
from .._anndata.guards import public
from .._anndata.places import Place
from .._anndata.reuse import load_fit
from .._anndata.schema import collapsed, read_record
from .._anndata.supplying import read_supply
from .._blocks.passes import choose_lazy
from .._models.df_resid import degrees_of_freedom, variance_of
from .._models.supplied import Supplied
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
    earlier = read_record(adata.uns.get(key, {})) if key in adata.layers else {}
    if "clipped_fraction" in earlier and not all(
        np.array_equal(earlier[name], record[name]) for name in ("fit_id", "clip")
    ):
        raise ValueError(
            f"`layers[{key!r}]` holds the residuals of another fit or clip, and would no longer "
            "match its variances. Delete that layer, or give `out` another name."
        )


@public
def pearson_residuals(
    adata: AnnData,
    *,
    use: Any = None,
    mean: Any = None,
    phi: Any = None,
    theta: Any = None,
    design: Any = None,
    rank: int | None = None,
    clip: float | None = None,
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
    design, rank
        With ``mean``, exactly one: the design that was fitted, or its rank (0 for known means).
    clip
        Limit residuals to ±clip. By default the model's clip; a supplied model has none.
    mask
        A boolean var column or array. Genes outside it get NaN.
    dtype
        ``"float32"`` or ``"float64"``.
    lazy
        Make the layer a Dask array. By default, if the input is not in memory.
    allow_fractional
        With ``mean``: accept counts that are not whole numbers.
    reuse_model
        Keep the stored model although cells have been dropped since the fit.
    out
        ``"layers.k"`` writes there, with ``k_variance``, ``k_df``, ``k_mean`` and ``uns["k"]``.
        ``"var.k"`` writes those without building a layer. ``True`` returns the result and writes
        nothing.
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
    genes, clip = arguments.read_mask(adata, mask), arguments.read_clip(clip)
    given = {"phi": phi, "theta": theta, "design": design, "rank": rank}
    supply = None
    if mean is not None:
        supply = read_supply(
            adata,
            genes,
            use=use,
            mean=mean,
            clip=clip,
            allow_fractional=allow_fractional,
            n_jobs=n_jobs,
            **given,
        )
        fitted = supply.fitted
    elif stray := [
        name
        for name, value in {**given, "allow_fractional": allow_fractional or None}.items()
        if value is not None
    ]:
        raise ValueError(
            f"`{stray[0]}` describes a supplied model, so it needs `mean=`. To change the stored "
            "model, fit again with `scp.pp.fit_nb`."
        )
    else:
        fitted = load_fit(adata, use, n_jobs, reuse_model=reuse_model)
        genes = fitted.covered(genes, adata.var_names, strict=False)
    counts, model, settings = fitted.select(genes)

    target = Place("layers")
    if out is not True:
        target = places.destination(adata, out or "pearson_residuals", "out", ("layers", "var"))
        places.protect(target, "out", fitted.inputs)
    layout = residuals.Layout(genes, adata.n_vars, arguments.float_dtype(dtype))
    wants_layer = target.container == "layers"
    lazy = wants_layer and choose_lazy(lazy, counts.in_memory)
    if wants_layer and not lazy:
        arguments.require_room_for_layer(adata.shape, layout.dtype, _WITHOUT_A_LAYER)

    found = residuals.pearson_residuals(
        counts, model.clipped_at(clip), layout if wants_layer else None, lazy=lazy
    )
    model = found.model
    if supply is not None and supply.design is not None:
        model = replace(model, design=supply.design.build(model.size_factors > 0))
    df_resid, full_rank = degrees_of_freedom(model, counts, found.summary)
    statistics = {"variance": variance_of(found.rss, df_resid), "df": df_resid, "mean": found.mean}
    table = layout.table(statistics, adata.var_names)
    if out is True:
        return ResidualsResult(found.layer, table["variance"], table["df"], table["mean"])

    changes: dict[Place, Any] = {}
    if supply is not None:
        assert isinstance(model, Supplied)
        fit = supply.as_fit(model, genes, found.summary)
        settings, changes = fit.record | supply.sources, {} if out else fit.changes()
    copied = "method", "mean", "phi", "theta", "design", "fit_id"
    record = changes[Place("uns", target.key)] = {
        **{key: settings[key] for key in copied if key in settings},
        "use": counts.matrix.place,
        "rank": full_rank,
        "n_obs": int(np.count_nonzero(model.size_factors)),
        "clip": collapsed(model.clip),
        "clipped_fraction": found.clipped_fraction,
        "variance_floor": collapsed(model.floor),
        "version": __version__,
    }
    if not wants_layer:
        _refuse_stale_layer(adata, target.key, record)
    changes |= places.columns(table, f"{target.key}_")
    places.write(adata, {**changes, target: found.layer} if wants_layer else changes)
    return None
