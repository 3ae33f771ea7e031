import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData

from .._analyses.pca import score_cells
from .._anndata import arguments, places
from .._anndata.embedding import load_axes
from .._anndata.fitting import open_counts
from .._anndata.guards import public, require_anndata
from .._anndata.places import Place
from .._anndata.schema import SELECTED_GENES, load_model, load_settings
from .._blocks.passes import storing
from .._kernels.compilation import Array
from .._models.count_summary import total_counts
from .._models.design import Design
from .._models.model import Regression, block_totals

_MOST_LACKING_COUNTS = 0.25


def _depth_only_model(reference: AnnData, settings: dict[str, Any]) -> Regression:
    """The reference's model, reduced to a rate per gene."""
    model = load_model(reference, settings)
    if isinstance(model, Regression) and not settings["split_by"]:
        if model.design is None:
            return model
        rows = model.design.matrix[model.size_factors > 0]
        if rows.shape[0] and not (rows.max(axis=0) != rows.min(axis=0)).nnz:
            coefficients = (rows[:1] @ model.coefficients[0])[None]
            return replace(model, coefficients=coefficients, design=None, levels=None, absent=None)
    raise ValueError(
        "New cells can only be placed under a joint model of depth alone: not one with `split_by`, "
        "a design or supplied means. Fit the reference again without those, and rerun its PCA."
    )


def _warn_if_shallower(query: AnnData, reference: AnnData) -> None:
    """A query that was cut down to selected genes has totals on another scale."""
    totals = places.read(reference, Place("var", "nb_total")).to_numpy()
    share = totals[~reference.var_names.isin(query.var_names)].sum() / totals.sum()
    if share > _MOST_LACKING_COUNTS:
        warnings.warn(
            f"The query lacks genes that hold {share:.0%} of the reference's counts, so its depths "
            "are too low. Keep all its genes, or pass its full totals as `size_factors`.",
            stacklevel=4,
        )


def _match(query: AnnData, reference: AnnData, genes: Array) -> Array:
    """Where the reference's `genes` are in the query, or −1."""
    names = reference.var_names[genes]
    if query.var_names.equals(reference.var_names):
        return genes
    for adata, role in ((query, "query"), (reference, "reference")):
        repeated = names.intersection(adata.var_names[adata.var_names.duplicated()])
        if len(repeated):
            raise ValueError(
                f"Genes are matched by name, and {repeated[0]!r} occurs more than once in the "
                f"{role}. Use gene IDs, or call `.var_names_make_unique()` on both."
            )
    return query.var_names.get_indexer_non_unique(names)[0]


@public
def project(
    query: AnnData,
    reference: AnnData,
    *,
    use: Any = "X",
    size_factors: Any = None,
    max_missing: float = 0.1,
    allow_fractional: bool = False,
    out: Any = False,
    n_jobs: int | None = None,
) -> Array | None:
    """Place new cells in a reference's PCA, under the reference's model.

    Nothing is fitted, so a cell's coordinates do not depend on the other cells of the query.
    Genes are matched by name. Writes the query's ``obsm["X_pca"]``, and ``uns["projection"]`` with
    the genes that count 0: ``missing_genes``, which the query lacks, and ``silent_genes``, which
    it has but which were all zero in the reference.

    Parameters
    ----------
    query
        The new cells. Keep all their genes, since their depth is their total count.
    reference
        With a joint, depth-only model and its PCA, from :func:`~scpearson.pp.recipe` or
        :func:`~scpearson.pp.pca`. Its counts are not needed.
    use
        Where the query's raw counts are.
    size_factors
        An obs column or an array, on the reference's scale. Required if the reference was fitted
        with size factors of its own.
    max_missing
        The largest share of the PCA's genes that the query may lack.
    allow_fractional
        Accept counts that are not whole numbers.
    out
        ``"obsm.k"`` writes there. ``True`` returns the coordinates and writes nothing.
    n_jobs
        Threads. By default, all the cores that this process may use.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=400, n_genes=300, n_groups=3, rng=0)
    >>> reference, query = adata[:300].copy(), adata[300:].copy()
    >>> scp.pp.recipe(reference, n_comps=10)
    >>> scp.tl.project(query, reference)
    >>> query.obsm["X_pca"].shape
    (100, 10)
    """
    require_anndata(reference)
    settings = load_settings(reference)
    model = _depth_only_model(reference, settings)
    axes = load_axes(reference, settings["fit_id"])
    max_missing = arguments.number(max_missing, "max_missing", 0, 1)
    if out is not True:
        target = places.destination(query, out or "X_pca", "out", ("obsm",))
    size, _ = arguments.read_size_factors(query, size_factors)
    if size is None and settings["size_factors"] not in ("", SELECTED_GENES):
        raise ValueError(
            f"The reference was fitted with its own size factors ({settings['size_factors']}). "
            "Pass the query's, on the same scale, as `size_factors`."
        )
    positions = _match(query, reference, axes.genes)
    found = positions >= 0
    missing = reference.var_names[axes.genes[~found]]
    if len(missing):
        shortfall = (
            f"The query lacks {len(missing):,} of the PCA's {len(found):,} genes, such as "
            f"{missing[0]!r}."
        )
        if len(missing) > max_missing * len(found) or not found.any():
            raise ValueError(
                f"{shortfall} Check that both use the same kind of gene name, or raise "
                "`max_missing`."
            )
        warnings.warn(f"{shortfall} They count 0.", stacklevel=3)
    if size is None and not settings["size_factors"]:
        _warn_if_shallower(query, reference)

    counts = open_counts(query, use, allow_fractional or bool(settings["allow_fractional"]), n_jobs)
    shared = counts.select(positions[found])
    survey = total_counts(counts, np.zeros(query.n_obs, np.int32))
    if size is None and settings["size_factors"] == SELECTED_GENES:
        size = shared.run(storing("Reading counts", block_totals, 1))["matrix"]
    else:
        size = arguments.resolve_size_factors(query, size, survey.cell_totals)
    model = replace(
        model.select(axes.genes[found]), size_factors=size, split=np.zeros(len(size), np.int32)
    )
    scores = score_cells(
        shared,
        model.clipped_at(axes.clip),
        Design.intercept(len(size)),
        axes.center[None, found],
        axes.loadings[found],
        np.float64,
    )
    if out is True:
        return scores
    all_zero = reference.var_names[places.read(reference, Place("var", "nb_total")).to_numpy() == 0]
    record = {
        "fit_id": settings["fit_id"],
        "missing_genes": list(missing),
        "silent_genes": list(all_zero.intersection(query.var_names[survey.gene_totals[0] > 0])),
    }
    changes: dict[Place, Any] = {target: scores, Place("uns", "projection"): record}
    if target.key == "X_pca" and query is not reference:  # The query's own axes no longer apply.
        stale = ("uns", "pca"), ("varm", "PCs"), ("var", "pca_center"), ("var", "pca_check")
        changes |= {Place(*each): None for each in stale}
    places.write(query, changes)
    return None
