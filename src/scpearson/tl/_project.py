from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData

from .._anndata import arguments, schema, writing
from .._anndata.embedding import DEFAULT_KEYS, NOVELTY, default_key, load_pca, spellings
from .._anndata.entries import open_counts
from .._anndata.fitting import depth_features, warn_of_reads
from .._anndata.guards import public, require_anndata
from .._anndata.integrating import batch_table, require_room_for_batches
from .._anndata.places import Place
from .._blocks.resources import limited_openmp
from .._kernels.compilation import Array


def _coordinates(query: AnnData, key: str, scores: Array, own: Any) -> writing.Result:
    """`own` is the record of the PCA if the query is the reference itself."""
    names = spellings(query, key) if key in DEFAULT_KEYS else [key]
    entries: writing.Changes = {Place("obsm", name): scores for name in names}
    if key not in DEFAULT_KEYS:
        return writing.Result("pca", key, {}, entries)
    if own:
        return writing.Result("pca", "pca", own, entries, writing.listed(query, "pca")["pca"])
    entries |= {
        Place("varm", name): None for name in DEFAULT_KEYS.values()
    }  # They no longer apply.
    return writing.Result("pca", "pca", None, entries)


@public
def project(
    query: AnnData,
    reference: AnnData,
    *,
    integrate: bool | None = None,
    batch: Any = None,
    amplification: Any = None,
    use: Any = "X",
    size_factors: Any = None,
    max_missing: float = 0.1,
    allow_fractional: bool = False,
    out: Any = False,
    n_jobs: int | None = None,
) -> Array | None:
    """Place new cells in a reference's PCA, and say how new each one is.

    Genes are matched by name. Without ``integrate`` nothing is fitted, so a cell's coordinates do
    not depend on the other cells of the query.

    Writes the query's ``obsm["X_pca"]``, and ``obs["novelty"]``: the distance to the reference's
    nearest cell state, which is about 1 for the reference's own cells, and NaN for an empty one.
    ``uns["projection"]`` has
    the ``missing_genes``, which the query lacks, the ``silent_genes``, which were all zero in the
    reference, and with ``integrate`` how well the ``batches`` were matched.

    Parameters
    ----------
    query
        The new cells. Keep all their genes: their depth is their total over the genes that the
        reference was fitted on, including any that it has dropped since.
    reference
        After :func:`~scpearson.pp.recipe` or :func:`~scpearson.pp.pca`, under a model with no
        covariates. It may have many samples. Its counts are not needed, and it never changes.
    integrate
        Give each batch of the query its own gene rates, from its matches in the reference. Use it
        for another chemistry, species or condition, and for a panel of genes. By default, if
        ``batch`` is given, or if the reference's batches have rates of their own.
    batch
        An obs column of the query, or a list of them. By default it is one batch.
    amplification
        The query's reads per molecule, as in :func:`~scpearson.pp.recipe`. By default the
        reference's least.
    use
        Where the query's raw counts are.
    size_factors
        An obs column or an array, on the reference's scale. Required if the reference was fitted
        with size factors of its own. ``flavor="scanpy"`` needs none: it takes depth from the genes
        of its PCA.
    max_missing
        The largest share of the PCA's genes that the query may lack, unless it is integrated.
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
    from .._analyses import matching, projection  # scikit-learn loads slowly.
    from .._anndata import references

    require_anndata(reference)
    settings = schema.load_settings(reference)
    rates, pca = references.load_rates(reference, settings), load_pca(reference, "reference")
    if pca.record["regress_out"]:
        raise ValueError(
            "The reference's PCA used `regress_out`, which new cells cannot follow. "
            "Run `scp.pp.pca(reference, regress_out=None)`."
        )
    if integrate is None:
        integrate = batch is not None or settings["split_by"] not in ("", "amplification")
    elif not arguments.flag(integrate, "integrate") and batch is not None:
        raise ValueError("`batch` gives each batch its own rates. Leave it or `integrate` out.")
    if out is not True:
        own = "X_pca", default_key()
        key = writing.destination(query, out or default_key(), "out", ("obsm",), own=own).key
        writing.require_replaceable(query, "projection", [NOVELTY])
    batches = arguments.read_labels(query, batch, "batch")
    names, least = batches.names or ["query"], rates.amplification[0]
    require_room_for_batches(len(names), len(pca.genes))
    by_cell = arguments.read_amplification(
        query, least if amplification is None else amplification, batches
    )
    limit = None if integrate else arguments.number(max_missing, "max_missing", 0, 1)
    positions = references.find_genes(query, reference, pca.genes, settings["n_columns"], limit)
    found = positions >= 0
    known = references.load_reference(reference, rates, pca, found)
    if integrate and len(known.points) < matching.N_NEIGHBOURS:
        raise ValueError(
            "To be matched with, the reference needs 10 cells and their PC scores. Run "
            "`scp.pp.pca` on it, or pass integrate=False."
        )

    fractional = allow_fractional or settings["allow_fractional"]
    counts = open_counts(query, use, fractional, n_jobs).cached()
    given = arguments.read_size_factors(query, size_factors)[0]
    sizes, summary = references.query_depths(
        query, counts, reference, pca, positions, given, integrate
    )
    totals = summary["gene totals"][0]
    if amplification is None and least == 1 and settings["method"] == "analytic" and not fractional:
        seen = summary["non-zeros and ones"], totals, np.sum(~depth_features(query, counts))
        warn_of_reads(
            *seen, batches, "cells will seem novel. For Smart-seq2, pass amplification=50."
        )
    expressed = query.var_names[totals[counts.columns] > 0]
    model = replace(known.model, size_factors=sizes, split=0 * batches.codes)
    model = model.with_factors(np.ones((len(names), model.n_genes)), batches.codes)
    model = replace(model, amplification=arguments.amplification_by_batch(by_cell, batches))
    counts, depths = counts.select(positions[found]), sizes * least / by_cell
    record: dict[str, Any] = {"integrate": bool(integrate)}
    with limited_openmp(counts.n_threads):
        scales = None
        if integrate:
            sample = matching.sample_cells(model, query.obs_names)
            model, scales, matched = projection.with_own_factors(
                counts, model, depths, sample, known
            )
            record["batches"] = batch_table(model, matched, names, "projection")
        scores, novelty = projection.place(counts, model, depths, known, scales)
    if not integrate:
        scores[sizes > 0] -= known.center @ known.loadings
        scores = known.denoiser.apply(scores, depths) if known.is_denoised else scores
    if out is True:
        return scores

    gene_totals = schema.read_entry(reference, settings, "var", "total")
    record |= {
        "key": key,
        "fit_id": settings["fit_id"],
        "missing_genes": list(reference.var_names[pca.genes[~found]]),
        "silent_genes": list(gene_totals.index[gene_totals == 0].intersection(expressed)),
    }
    writing.write(
        query,
        _coordinates(query, key, scores, query is reference and pca.record),
        *(writing.Result("projection", each, None) for each in writing.listed(query, "projection")),
        writing.Result("projection", "projection", record, {NOVELTY: novelty}),
    )
    return None
