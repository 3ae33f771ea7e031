from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analyses.ranking import rank_genes
from .._anndata import arguments, places
from .._anndata.arguments import Labels
from .._anndata.fitting import fit_model, prepare_fit
from .._anndata.guards import public
from .._anndata.places import Place
from .._anndata.reuse import LoadedModel, load_fit
from .._anndata.schema import collapsed
from .._models import METHODS
from .._models.model import Model, Status

# Columns of other selections, which would pass for part of this one.
_STALE = "highly_variable_nbatches", "highly_variable_intersection"


def selection_changes(
    table: pd.DataFrame, model: Model, settings: dict[str, Any], batch: str, key: str = "hvg"
) -> dict[Place, Any]:
    record = {
        "flavor": "pearson_residuals",
        "computed_on": settings["use"],
        "batch": batch,
        "clip": collapsed(model.clip),
        "fit_id": settings["fit_id"],
    }
    changes = {**{Place("var", name): None for name in _STALE}, **places.columns(table)}
    if key != "hvg":
        renamed = (
            name.replace("highly_variable", key) if "highly" in name else f"{key}_{name}"
            for _, name in changes
        )
        changes = dict(zip((Place("var", name) for name in renamed), changes.values(), strict=True))
    return {**changes, Place("uns", key): record}


def _fit_by_batch(adata: AnnData, fitted: LoadedModel, labels: Labels) -> Model:
    """A temporary model with the settings of the stored one."""
    counts, model, settings = fitted
    method = settings["method"]
    if method not in METHODS:
        raise ValueError(
            "`batch` needs a fit in each batch, which supplied means cannot give. "
            "Run `scp.pp.fit_nb`."
        )
    if np.array_equal(model.split, labels.codes) and adata.n_obs == settings["n_obs"]:
        return model
    data = prepare_fit(adata, counts, method, labels, None)
    options = {
        "design": model.design,
        "depth_model": settings["depth_model"],
        "dispersion": settings["dispersion"],
        "phi": model.phi[0] if settings["dispersion"] == "given" else None,
        "floor": model.floor[0] if settings["floor_given"] else None,
    }
    return fit_model(
        replace(data, size_factors=model.size_factors), method, model.clip.max(), **options
    )


@public
def highly_variable_genes(
    adata: AnnData,
    *,
    n_top_genes: int | None = 2000,
    min_residual_variance: float | None = None,
    batch: Any = None,
    mask: Any = None,
    clip: float | None = None,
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

    Parameters
    ----------
    adata
        With a model from :func:`fit_nb`.
    n_top_genes
        The most genes to select, or ``None`` for no limit. Genes without information, such as
        those that are all zero, are never selected.
    min_residual_variance
        Select only genes with at least this ``residual_variances``.
    batch
        An obs column. Genes are ranked under a temporary fit in each batch, then ordered by the
        number of batches that select them, and by their median rank. The stored model stays.
    mask
        A boolean var column or array: the genes that may be selected. Depth is unaffected.
    clip
        Limit residuals to ±clip. By default the model's clip.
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
    n_top = (
        adata.n_vars
        if n_top_genes is None
        else arguments.whole_number(n_top_genes, "n_top_genes", 1)
    )
    least = arguments.number(min_residual_variance or 0, "min_residual_variance", 0, np.inf)
    allowed, clip = arguments.read_mask(adata, mask), arguments.read_clip(clip)
    labels = arguments.read_labels(adata, batch, "batch")
    if out is not True:
        key = places.destination(adata, out or "hvg", "out", ("var",), own="" if out else "hvg").key
    fitted = counts, model, settings = load_fit(adata, use, n_jobs, reuse_model=reuse_model)
    if settings["dispersion"] == "gene":
        raise ValueError(
            "Each gene has a dispersion of its own in this model, and that absorbs the variation "
            "to select for. Fit again with `scp.pp.fit_nb(dispersion='trend')` or another method."
        )
    if (model.status == Status.not_fitted).any():
        raise ValueError(
            "The stored model covers only the genes of a `mask`. Drop the other genes first."
        )
    model = (model if batch is None else _fit_by_batch(adata, fitted, labels)).clipped_at(clip)
    table = rank_genes(
        counts,
        model,
        adata.var_names,
        by_split=batch is not None,
        allowed=allowed,
        n_top=n_top,
        least_variance=least,
    )
    if out is True:
        return table
    key = "hvg" if key == "highly_variable" else key
    places.write(
        adata,
        selection_changes(
            table, model, {**settings, "use": counts.matrix.place}, labels.source, key
        ),
    )
    return None
