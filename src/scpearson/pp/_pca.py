from typing import Any, Literal, NamedTuple

from anndata import AnnData

from .._anndata import places, writing
from .._anndata.embedding import default_key, embed
from .._anndata.entries import read_mask
from .._anndata.flavors import DEFAULT, Steps
from .._anndata.guards import public
from .._anndata.reuse import load_fit, mean_counts
from .._anndata.selection import default_mask
from .._kernels.compilation import Array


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


@public
def pca(
    adata: AnnData,
    *,
    flavor: Literal["recommended", "scanpy", "seurat"] | None = DEFAULT,
    n_comps: int = DEFAULT,
    mask: Any = "auto",
    clip: float | None = DEFAULT,
    regress_out: Any = DEFAULT,
    denoise: bool = DEFAULT,
    use: Any = None,
    reuse_model: bool = False,
    out: Any = False,
    n_jobs: int | None = None,
) -> PCAResult | None:
    """PCA of the centred residuals, without building them.

    Loadings and variances are exact. After the default recipe, the scores are denoised.

    Writes ``obsm["X_pca"]``, ``varm["PCs"]`` and ``uns["pca"]`` as scanpy does, and for
    :func:`~scpearson.tl.project` also ``var["pca_center"]``. Each
    component's largest loading is positive. Empty cells lie at the origin.
    ``uns["pca"]["n_signal"]`` is the number of components that stand above the noise.

    After :func:`recipe`, the keywords that you leave out are as they were in the recipe.

    Parameters
    ----------
    adata
        With a model from :func:`fit_nb` or :func:`recipe`.
    flavor
        Embed as that flavor of :func:`recipe` does. With ``None``, the default, the residuals are
        those of the model, and the scores are exact.
    n_comps
        The number of components: 50 by default, or as many as the cells and genes allow.
    mask
        Gene names, a boolean var column or array, or ``None`` for all genes. By default
        ``var["highly_variable"]`` if there is one, and otherwise all genes.
    clip
        Limit residuals to ±clip. By default the flavor's clip, or else the model's.
    regress_out
        A formula over obs, or names of obs columns, to regress out of the residuals first.
    denoise
        Shrink each component by its share of noise, and take depth out of the scores. Loadings and
        variances do not change. By default on for ``"recommended"``, and otherwise off.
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
    if out is not True:
        own = "X_pca", default_key()
        key = writing.destination(adata, out or default_key(), "out", ("obsm",), own=own).key
    fitted = load_fit(adata, use, n_jobs, reuse_model=reuse_model)
    steps = Steps.of_recipe(adata, fitted.settings).updated(
        adata, flavor=flavor, n_comps=n_comps, clip=clip, regress_out=regress_out, denoise=denoise
    )
    if isinstance(mask, str) and mask == "auto":
        mask = default_mask(adata, fitted)
    mask_name = places.parse(mask, "mask", ("var",)).key if places.is_place(mask) else ""
    mask_name = mask_name if mask_name in places.keys(adata, "var") else ""
    embedding = embed(
        fitted.cached(), read_mask(adata, mask), steps, mask_name, mean_counts(adata, fitted)
    )
    if out is True:
        variances = embedding.record["variance"], embedding.record["variance_ratio"]
        return PCAResult(embedding.scores, embedding.loadings, *variances)
    writing.write(adata, *embedding.results(adata, key))
    return None
