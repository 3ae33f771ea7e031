import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from anndata import AnnData

from .._analyses.pca import principal_components
from .._analyses.ranking import rank_genes
from .._anndata import arguments, places
from .._anndata.designs import read_regressors
from .._anndata.embedding import pca_changes
from .._anndata.fitting import describe_fit, fit_model, open_counts, prepare_fit
from .._anndata.guards import public
from .._anndata.schema import SELECTED_GENES
from .._kernels.compilation import Array
from .._models.analytic import depth_from_genes
from .._models.model import Status
from ._highly_variable_genes import selection_changes
from ._pca import nuisance_design


@dataclass(frozen=True)
class _Flavor:
    method: str
    n_top_genes: int
    ranking_clip: Callable[[Array], Any]  # from the number of cells in each batch
    pca_clip: Callable[[int], float]  # from the number of cells
    embeds_by_batch: bool = False
    depth_from_selected: bool = False


def _tight_clip(n_cells: int) -> float:
    return max(float(np.sqrt(n_cells / 30)), 10.0)


_FLAVORS = {
    "recommended": _Flavor("analytic", 2000, lambda n: _tight_clip(n.sum()), _tight_clip),
    "scanpy": _Flavor("analytic", 1000, np.sqrt, np.sqrt, depth_from_selected=True),
    "seurat": _Flavor("sct_v2", 3000, np.sqrt, lambda n: np.sqrt(n / 30), embeds_by_batch=True),
}


def _modelled_everywhere(selected: Array, status: Array) -> Array:
    used = selected & (status < Status.few_cells).all(axis=0)
    if 0 < used.sum() < 0.8 * selected.sum():
        warnings.warn(
            f"As in Seurat, the PCA uses only genes seen in 5 cells of every batch: {used.sum():,} "
            f"of the {selected.sum():,} selected. Merge or drop small batches, or use the default "
            "flavor.",
            stacklevel=4,
        )
    return used


@public
def recipe(
    adata: AnnData,
    *,
    flavor: Literal["recommended", "scanpy", "seurat"] = "recommended",
    use: Any = "X",
    batch: Any = None,
    size_factors: Any = None,
    theta: Any = None,
    clip: float | None = None,
    mask: Any = None,
    n_top_genes: int | None = None,
    n_comps: int = 50,
    regress_out: Any = None,
    allow_fractional: bool = False,
    n_jobs: int | None = None,
) -> None:
    """Fit a model, select genes and compute their PCA: the one call before ``sc.pp.neighbors``.

    Writes what :func:`fit_nb`, :func:`highly_variable_genes` and :func:`pca` write. It always
    fits anew, and stores the model behind the PCA. No dense matrix is built.

    Parameters
    ----------
    adata
        Cells by genes.
    flavor
        ``"recommended"``: the analytic model, with one clip of √(n/30), but at least 10.
        ``"scanpy"``: as ``sc.experimental.pp.recipe_pearson_residuals``.
        ``"seurat"``: as ``SCTransform`` v2 and ``RunPCA``.
    use
        Where the raw counts are: ``"X"``, ``"layers.counts"`` or ``"raw"``.
    batch
        An obs column. Genes are selected within batches. ``"seurat"`` also fits and centres each
        batch on its own, and embeds only the selected genes that are seen in 5 cells of every
        batch. The others embed under one joint model, which keeps batch differences.
    size_factors
        An obs column or an array. By default each cell's total count.
    theta
        θ of the analytic model, as a number or per gene. 100 by default.
    clip
        One clip for both the ranking and the PCA, in place of the flavor's.
    mask
        A boolean var column or array: the genes that may be selected.
    n_top_genes
        By default 2,000, for ``"scanpy"`` 1,000, and for ``"seurat"`` 3,000.
    n_comps
        The number of components. There are fewer if the cells or genes allow no more.
    regress_out
        A formula over obs, or names of obs columns, to regress out before the PCA.
    allow_fractional
        Accept counts that are not whole numbers.
    n_jobs
        Threads. By default, all the cores that this process may use.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=500, n_genes=3000, n_groups=4, rng=0)
    >>> scp.pp.recipe(adata)
    >>> adata.obsm["X_pca"].shape, int(adata.var["highly_variable"].sum())
    ((500, 50), 2000)
    """
    rules = _FLAVORS[arguments.choice(flavor, "flavor", _FLAVORS)]
    if theta is not None and rules.method != "analytic":
        raise ValueError(
            f"flavor={flavor!r} estimates θ. Only 'recommended' and 'scanpy' take `theta`."
        )
    phi = None if theta is None else arguments.gene_dispersions(adata, "theta", theta)
    n_top = arguments.whole_number(
        rules.n_top_genes if n_top_genes is None else n_top_genes, "n_top_genes", 1
    )
    n_comps, clip = arguments.whole_number(n_comps, "n_comps", 1), arguments.read_clip(clip)
    allowed, regressors = arguments.read_mask(adata, mask), read_regressors(adata, regress_out)
    labels = arguments.read_labels(adata, batch, "batch")
    size, size_source = arguments.read_size_factors(adata, size_factors)
    places.require_writable(adata)
    counts = open_counts(adata, use, allow_fractional, n_jobs)

    data = prepare_fit(adata, counts, rules.method, labels, size)
    design = nuisance_design(regressors, data.size_factors)
    n_cells = np.array([len(cells) for cells in data.cells])
    ranker = model = fit_model(data, rules.method, clip or rules.ranking_clip(n_cells), phi=phi)
    table = rank_genes(
        counts, ranker, adata.var_names, by_split=batch is not None, allowed=allowed, n_top=n_top
    )
    used = table["highly_variable"].to_numpy()

    if rules.embeds_by_batch:
        design = design.interact(labels.codes)
        used = _modelled_everywhere(used, model.status[n_cells > 0])
    elif batch is not None:
        data = data.pooled()
        model = fit_model(data, rules.method, None, phi=phi)
    genes, model = np.flatnonzero(used), model.clipped_at(clip or rules.pca_clip(n_cells.sum()))
    embedder = model.select(genes)
    if rules.depth_from_selected and size is None and len(genes):
        model, embedder = depth_from_genes(data, model, genes)
        size_source = SELECTED_GENES
    components = principal_components(counts.select(genes), embedder, design, n_comps)

    split_by = labels.source if rules.embeds_by_batch else ""
    model = replace(model, size_factors=components.size)
    fit = describe_fit(
        data,
        model,
        rules.method,
        size_factors=size_source,
        split_by=split_by,
        design="~ 1",
        flavor=flavor,
    )
    embedding = pca_changes(
        components,
        genes,
        adata.n_vars,
        mask="highly_variable",
        clip=model.clip,
        regress_out="" if regressors is None else regressors.text,
        fit_id=fit.id,
    )
    places.write(
        adata,
        fit.changes() | selection_changes(table, ranker, fit.record, labels.source) | embedding,
    )
