"""A stored reference, and how a query's genes and depths answer to it. Nothing here writes."""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analyses.denoising import Denoiser
from .._analyses.matching import by_depth, evenly
from .._analyses.pca import Components
from .._analyses.projection import Reference
from .._blocks.counts import Counts
from .._blocks.iteration import Summary
from .._blocks.resources import warn
from .._kernels.compilation import Array
from .._models.regression import Regression, pooled
from . import arguments, schema, writing
from .embedding import DEFAULT_KEYS, StoredPCA
from .entries import column_names
from .fitting import depth_features
from .places import Place, annotations, exists, in_memory, read

_MOST_CELLS = 50_000  # of a reference: enough to hold a type of one in ten thousand
_LEAST_SHARED = 0.05  # of the query's or the PCA's genes. Below it, the names are of another kind.
_MOST_LACKING_COUNTS = 0.25
_TOTALS = "", schema.GENE_EXPRESSION_TOTAL, schema.SELECTED_GENES  # as sources of size factors


def load_rates(reference: AnnData, settings: dict[str, Any]) -> Regression:
    """The model of a sample that lies amid those of the reference."""
    if "mean" not in settings:
        model = schema.load_regression(reference, settings)
        if model.design is None and model.slope is None:
            return pooled(model)
        if shared := model.with_shared_rates():
            return shared
    raise ValueError(
        "New cells can only be placed under a model with no covariates: not one with a design, "
        "supplied means, or a power of depth for each batch. Run `scp.pp.recipe` on the reference, "
        "with `batch` and integrate=True if it has several samples."
    )


def load_reference(adata: AnnData, model: Regression, pca: StoredPCA, found: Array) -> Reference:
    """On those of the PCA's genes that were `found`. Without stored scores it has no cells."""
    record, model = pca.record, model.select(pca.genes).clipped_at(np.max(pca.record["clip"]))
    if "denoise" in record:
        denoiser = Denoiser(**record["denoise"])
    else:
        variance, center = np.asarray(record["variance"]), pca.center[None]
        total = variance[:1] / max(record["variance_ratio"][0], 1e-300)
        exact = Components(
            np.empty(0), pca.loadings, variance, total, center, model.n_cells - 1, None
        )
        totals = read(adata, Place("var", "nb_total")).to_numpy(float)[pca.genes]
        denoiser = Denoiser.estimate(exact, model, totals / model.n_cells)
    own = writing.listed(adata, "pca").get("pca", [])
    places = sorted((Place("obsm", key) for key in DEFAULT_KEYS), key=lambda p: p not in own)
    cells, points = np.empty(0, int), np.empty((0, pca.loadings.shape[1]), np.float32)
    for place in (each for each in places[::-1] if exists(adata, each)):
        if (scores := read(adata, place)).shape[1:] == points.shape[1:]:
            cells = by_depth(model.size_factors, adata.obs_names, model.cells_by_split[0])
            cells = evenly(cells, _MOST_CELLS)
            points = np.asarray(in_memory(scores))[cells].astype(np.float32)
    model = model.of_cells(cells).select(np.flatnonzero(found))
    axes = pca.loadings[found], pca.center[found]
    return Reference(model, points, *axes, denoiser, is_denoised="denoise" in record)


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


def find_genes(
    query: AnnData, reference: AnnData, genes: Array, n_fitted: int, max_missing: float | None
) -> Array:
    """As `_match`. `max_missing` is None for a query that gets its own rates."""
    _refuse_numbered_genes(query, reference, n_fitted)
    positions = _match(query, reference, genes)
    if len(missing := reference.var_names[genes[positions < 0]]):
        shortfall = (
            f"The query lacks {len(missing):,} of the PCA's {len(genes):,} genes, such as "
            f"{missing[0]!r}."
        )
        if len(genes) - len(missing) < _LEAST_SHARED * min(len(genes), query.n_vars):
            raise ValueError(f"{shortfall} Check that both use the same kind of gene name.")
        if max_missing is not None and len(missing) > max_missing * len(genes):
            raise ValueError(
                f"{shortfall} For a panel of genes, pass integrate=True. To count the missing "
                "ones as 0, raise `max_missing`."
            )
        if max_missing is not None:
            warn(f"{shortfall} They contribute 0 to the scores.")
    return positions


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


def _depths(
    query: AnnData, counts: Counts, totals: pd.Series, is_gene: Any, integrate: bool
) -> tuple[Array, Summary]:
    """Over the genes that have the given `totals` in the reference, scaled up for those lacking."""
    names = column_names(query, counts)
    lacking = totals[~totals.index.isin(names)].sum() / totals.sum()
    if lacking > _MOST_LACKING_COUNTS and not integrate:
        raise ValueError(
            f"The query lacks genes that hold {lacking:.0%} of the counts behind the reference's "
            "depths. Keep all the query's genes, or pass their totals as `size_factors`. For a "
            "panel of genes, pass integrate=True."
        )
    depths, summary = counts.depths(np.flatnonzero(names.isin(totals.index) & is_gene))
    return depths / (1 - lacking), summary


def query_depths(
    query: AnnData,
    counts: Counts,
    reference: AnnData,
    pca: StoredPCA,
    positions: Array,
    given: Array | None,
    integrate: bool,
) -> tuple[Array, Summary]:
    """Size factors on the reference's scale, and the summary of the pass over the counts."""
    settings, found = schema.load_settings(reference), positions >= 0
    if given is None and settings["size_factors"] not in _TOTALS:
        raise ValueError(
            f"The reference was fitted with its own size factors ({settings['size_factors']}). "
            "Pass the query's, on the same scale, as `size_factors`."
        )
    is_selected = settings["size_factors"] == schema.SELECTED_GENES  # Format 1 kept those depths.
    scale = 1.0 if is_selected else pca.record.get("depth_scale")
    if scale is not None and (given is None or "depth_genes" in settings):
        totals = schema.read_entry(reference, settings, "var", "total").to_numpy()[pca.genes]
        depths, summary = counts.depths(counts.columns[positions[found]])
        return depths * np.mean(scale) * totals.sum() / totals[found].sum(), summary
    if given is None:
        totals = _depth_genes(reference, settings, column_names(query, counts))
        is_gene = depth_features(query, counts) if "depth_genes" in settings else True  # format 1
        return _depths(query, counts, totals, is_gene, integrate)
    summary = counts.run()
    depths = arguments.resolve_size_factors(query, given, summary["cell totals"])
    return depths, summary
