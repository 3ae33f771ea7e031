from typing import Any, NamedTuple

from anndata import AnnData

from .._analyses.pca import principal_components
from .._anndata import arguments, places
from .._anndata.designs import PendingDesign, read_regressors
from .._anndata.embedding import pca_changes, spread_loadings
from .._anndata.guards import public
from .._anndata.reuse import load_fit
from .._kernels.compilation import Array
from .._models.design import Design
from .._models.model import Status


class PCAResult(NamedTuple):
    """What ``pca(out=True)`` returns."""

    scores: Array
    """Cells by components."""
    loadings: Array
    """Genes by components, with zeros for the genes that were not used."""
    variance: Array
    """The variance along each component."""
    variance_ratio: Array
    """Its share of the total variance."""


def nuisance_design(regressors: PendingDesign | None, size: Array) -> Design:
    """What is taken off the residuals before the PCA: their mean, and any regressors."""
    intercept = Design.intercept(len(size))
    return intercept if regressors is None else intercept.hstack(regressors.build(size > 0))


@public
def pca(
    adata: AnnData,
    *,
    n_comps: int = 50,
    mask: Any = "auto",
    clip: float | None = None,
    regress_out: Any = None,
    use: Any = None,
    reuse_model: bool = False,
    out: Any = False,
    n_jobs: int | None = None,
) -> PCAResult | None:
    """Exact PCA of the centred residuals, without building them.

    Writes ``obsm["X_pca"]``, ``varm["PCs"]`` and ``uns["pca"]`` as scanpy does, and for
    :func:`~scpearson.tl.project` also ``var["pca_center"]`` and ``var["pca_check"]``. Each
    component's largest loading is positive. Empty cells lie at the origin.

    Parameters
    ----------
    adata
        With a model from :func:`fit_nb`.
    n_comps
        The number of components. There are fewer if the cells or genes allow no more.
    mask
        A boolean var column or array, or ``None`` for all genes. By default
        ``var["highly_variable"]`` if there is one, and otherwise all genes.
    clip
        Limit residuals to ±clip. By default the model's clip.
    regress_out
        A formula over obs, or names of obs columns, to regress out of the residuals first.
    use
        Where the counts are, if they have moved since the fit.
    reuse_model
        Keep the stored model although cells have been dropped since the fit.
    out
        ``"obsm.k"`` writes ``obsm["k"]``, ``varm["k"]`` and ``uns["k"]``. ``True`` returns the
        result and writes nothing.
    n_jobs
        Threads. By default, all the cores that this process may use.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=300, n_genes=200, n_groups=3, rng=0)
    >>> scp.pp.fit_nb(adata)
    >>> scp.pp.pca(adata, n_comps=10)
    >>> adata.obsm["X_pca"].shape
    (300, 10)
    """
    n_comps, clip = arguments.whole_number(n_comps, "n_comps", 1), arguments.read_clip(clip)
    if isinstance(mask, str) and mask == "auto":
        mask = "highly_variable" if "highly_variable" in places.keys(adata, "var") else None
    genes, regressors = arguments.read_mask(adata, mask), read_regressors(adata, regress_out)
    if out is not True:
        key = places.destination(adata, out or "X_pca", "out", ("obsm",)).key
    fitted = load_fit(adata, use, n_jobs, reuse_model=reuse_model)
    genes = genes[(fitted.model.status[:, genes] < Status.all_zero).any(axis=0)]
    counts, model, settings = fitted.select(genes)
    model = model.clipped_at(clip)
    components = principal_components(
        counts, model, nuisance_design(regressors, model.size_factors), n_comps
    )
    if out is True:
        loadings = spread_loadings(components, genes, adata.n_vars)
        return PCAResult(
            components.scores, loadings, components.variance, components.variance_ratio
        )
    changes = pca_changes(
        components,
        genes,
        adata.n_vars,
        mask=places.parse(mask, "mask", ("var",)).key if places.is_place(mask) else "",
        clip=model.clip,
        regress_out="" if regressors is None else regressors.text,
        fit_id=settings["fit_id"],
        key=key,
    )
    places.write(adata, changes)
    return None
