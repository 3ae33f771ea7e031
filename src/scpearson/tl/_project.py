from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analyses.covariance import ResidualMatrix
from .._analyses.denoising import Denoiser
from .._anndata import arguments, schema, writing
from .._anndata.embedding import DEFAULT_KEYS, default_key, load_pca, spellings
from .._anndata.entries import column_names, open_counts
from .._anndata.fitting import depth_features
from .._anndata.guards import public, require_anndata
from .._anndata.places import Place, annotations
from .._blocks.counts import Counts
from .._blocks.resources import warn
from .._kernels.compilation import Array
from .._models.design import Design
from .._models.regression import Regression

_MOST_LACKING_COUNTS = 0.25
_TOTALS = "", schema.GENE_EXPRESSION_TOTAL, schema.SELECTED_GENES  # as sources of size factors


def _rate_per_gene(reference: AnnData, settings: dict[str, Any]) -> Regression:
    if "mean" not in settings and (
        model := schema.load_regression(reference, settings).with_shared_rates()
    ):
        return model
    raise ValueError(
        "New cells can only be placed under a model with no batches or covariates: not one with "
        "`split_by`, a design or supplied means. Fit the reference again without those, and rerun "
        "its PCA."
    )


def _refuse_numbered_genes(query: AnnData, reference: AnnData, n_fitted: int) -> None:
    """Numbers in place of names match only if nothing shows that they count other genes."""
    if not all(each.var_names.str.isdigit().all() for each in (query, reference)):
        return
    advice = "Both objects number their genes, and the numbers do not stand for the same genes."
    ours, theirs = (
        var.loc[:, (var.nunique() > len(var) / 2) & (var.dtypes.map(lambda each: each.kind) == "O")]
        for var in (annotations(query, "var"), annotations(reference, "var"))
    )
    for left, right in product(ours, theirs):
        names = pd.merge(ours[left], theirs[right], left_index=True, right_index=True).astype(str)
        a, b = names.to_numpy().T
        if (a != b).any() and pd.Index(a).isin(b).mean() > 0.5:
            raise ValueError(
                f"{advice} Use their names: `query.var_names = list(query.var[{left!r}])`, and "
                f"`reference.var_names = list(reference.var[{right!r}])`."
            )
    numbers = np.sort(query.var_names.to_numpy(float))
    is_counted = numbers[0] <= 1 and (np.diff(numbers) == 1).all()
    if is_counted and query.n_vars != n_fitted and not query.var_names.equals(reference.var_names):
        raise ValueError(f"{advice} Put the names of the genes into `var_names` of both.")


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


def _require_enough_genes(missing: pd.Index, n_genes: int, max_missing: float) -> None:
    if len(missing):
        shortfall = (
            f"The query lacks {len(missing):,} of the PCA's {n_genes:,} genes, such as "
            f"{missing[0]!r}."
        )
        if len(missing) > max_missing * n_genes or len(missing) == n_genes:
            raise ValueError(
                f"{shortfall} Check that both use the same kind of gene name, or raise "
                "`max_missing`."
            )
        warn(f"{shortfall} They contribute 0 to the scores.")


def _depth_genes(reference: AnnData, settings: dict[str, Any], others: pd.Index) -> pd.Series:
    """The total of each gene that the reference's depths were taken over, by its present name."""
    if "depth_genes" in settings:
        names = np.array(settings["depth_genes"], object)
        columns = schema.read_entry(reference, settings, "var", "column").to_numpy(int)
        names[columns[columns >= 0]] = reference.var_names[columns >= 0]
        return pd.Series(np.asarray(settings["depth_totals"]), names)
    # Format 1 does not name the genes that were dropped, so any `others` stand in for them.
    cells, genes = (
        schema.read_entry(reference, settings, axis, "total") for axis in ("obs", "var")
    )
    if reference.n_vars == settings["n_columns"]:
        return genes
    unnamed = others.difference(reference.var_names).append(pd.Index([""]))
    dropped = max(cells.mean() * settings["n_obs"] - genes.sum(), 0)
    share = np.ones(len(unnamed)) if len(unnamed) == 1 else np.r_[np.ones(len(unnamed) - 1), 0]
    return pd.concat([genes, pd.Series(dropped * share / share.sum(), unnamed)])


def _depths(query: AnnData, counts: Counts, totals: pd.Series, is_gene: Any) -> tuple[Array, Array]:
    """Over the genes that have the given `totals` in the reference, scaled up for those lacking."""
    names = column_names(query, counts)
    lacking = totals[~totals.index.isin(names)].sum() / totals.sum()
    if lacking > _MOST_LACKING_COUNTS:
        raise ValueError(
            f"The query lacks genes that hold {lacking:.0%} of the counts behind the reference's "
            "depths, so its own depths cannot be found. Keep all the query's genes, or pass each "
            "cell's total over the genes that the reference was fitted on as `size_factors`."
        )
    shared = np.flatnonzero(names.isin(totals.index) & is_gene)
    depths, column_totals = counts.depths(shared)
    return depths / (1 - lacking), column_totals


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
    the genes that contribute 0: ``missing_genes``, which the query lacks, and ``silent_genes``,
    which it has but which were all zero in the reference.

    Parameters
    ----------
    query
        The new cells. Keep all their genes: their depth is their total over the genes that the
        reference was fitted on, including any that it has dropped since.
    reference
        With a model that has no batches or covariates, and its PCA, from
        :func:`~scpearson.pp.recipe` or :func:`~scpearson.pp.pca`.
        Its counts are not needed.
    use
        Where the query's raw counts are.
    size_factors
        An obs column or an array, on the reference's scale. Required if the reference was fitted
        with size factors of its own. ``flavor="scanpy"`` needs none: it takes depth from the genes
        of its PCA.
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
    settings = schema.load_settings(reference)
    model, pca = _rate_per_gene(reference, settings), load_pca(reference, "reference")
    if pca.record["regress_out"]:
        raise ValueError(
            "The reference's PCA used `regress_out`, which new cells cannot follow. "
            "Run `scp.pp.pca(reference, regress_out=None)`."
        )
    if (
        settings["size_factors"] == schema.SELECTED_GENES
    ):  # Format 1 kept these depths in the model.
        pca.record["depth_scale"] = 1.0
    if out is not True:
        own = "X_pca", default_key()
        key = writing.destination(query, out or default_key(), "out", ("obsm",), own=own).key
    size_factors, _ = arguments.read_size_factors(query, size_factors)
    if size_factors is None and settings["size_factors"] not in _TOTALS:
        raise ValueError(
            f"The reference was fitted with its own size factors ({settings['size_factors']}). "
            "Pass the query's, on the same scale, as `size_factors`."
        )
    _refuse_numbered_genes(query, reference, settings["n_columns"])
    positions = _match(query, reference, pca.genes)
    found, max_missing = positions >= 0, arguments.number(max_missing, "max_missing", 0, 1)
    missing = reference.var_names[pca.genes[~found]]
    _require_enough_genes(missing, len(found), max_missing)

    fractional = allow_fractional or settings["allow_fractional"]
    counts = open_counts(query, use, fractional, n_jobs).cached()
    gene_totals = schema.read_entry(reference, settings, "var", "total")
    if "depth_scale" in pca.record and (size_factors is None or "depth_genes" in settings):
        depths, column_totals = counts.depths(counts.columns[positions[found]])
        present = gene_totals.iloc[pca.genes[found]].sum() / gene_totals.iloc[pca.genes].sum()
        size_factors = depths * pca.record["depth_scale"] / present
    elif size_factors is None:
        totals = _depth_genes(reference, settings, column_names(query, counts))
        is_gene = depth_features(query, counts) if "depth_genes" in settings else True  # format 1
        size_factors, column_totals = _depths(query, counts, totals, is_gene)
    else:
        summary = counts.run()
        column_totals = summary["gene totals"][0]
        arguments.resolve_size_factors(query, size_factors, summary["cell totals"])
    expressed = query.var_names[column_totals[counts.columns] > 0]
    split = np.zeros(query.n_obs, np.int32)
    model = replace(model.select(pca.genes[found]), size_factors=size_factors, split=split)
    model = model.clipped_at(pca.record["clip"])
    residuals = ResidualMatrix.of(model, Design.intercept(query.n_obs), precise=True)
    counts = counts.select(positions[found])
    scores = residuals.scores(counts, pca.center[None, found], pca.loadings[found])
    if "denoise" in pca.record:
        scores = Denoiser(**pca.record["denoise"]).apply(scores, size_factors)
    if out is True:
        return scores

    record = {
        "key": key,
        "fit_id": settings["fit_id"],
        "missing_genes": list(missing),
        "silent_genes": list(gene_totals.index[gene_totals == 0].intersection(expressed)),
    }
    names = spellings(query, key) if key in DEFAULT_KEYS else [key]
    entries: writing.Changes = {Place("obsm", name): scores for name in names}
    if key not in DEFAULT_KEYS:
        placed = writing.Result("pca", key, {}, entries)
    elif query is reference:
        placed = writing.Result(
            "pca", "pca", pca.record, entries, writing.listed(query, "pca")["pca"]
        )
    else:  # The query's own loadings no longer apply.
        entries |= {Place("varm", name): None for name in DEFAULT_KEYS.values()}
        placed = writing.Result("pca", "pca", None, entries)
    writing.write(query, placed, writing.Result("projection", "projection", record))
    return None
