"""The three steps of a recipe: a model, variable genes, and their PCA."""

from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analyses.residuals import means_layer
from .._anndata import arguments, places, writing
from .._anndata.embedding import default_key, embed
from .._anndata.entries import among_genes, open_counts, read_mask
from .._anndata.fitting import fit, read_fit_settings
from .._anndata.flavors import DEFAULT, Steps
from .._anndata.guards import public
from .._anndata.schema import load_fit, mean_counts
from .._anndata.selection import default_mask, select
from .._blocks.passes import choose_lazy
from .._kernels.compilation import Array


@public
def fit_nb(
    adata: AnnData,
    *,
    method: Literal["analytic", "glm", "sct_v2", "sct_v1"] = "analytic",
    use: Any = "X",
    size_factors: Any = None,
    split_by: Any = None,
    design: Any = None,
    depth_model: Literal["offset", "regression"] | None = None,
    dispersion: Literal["trend", "gene", "common"] | None = None,
    phi: Any = None,
    theta: Any = None,
    amplification: Any = None,
    fit_on: Any = None,
    clip: float | None = None,
    variance_floor: float | None = None,
    allow_fractional: bool = False,
    means_out: Any = None,
    n_jobs: int | None = None,
) -> None:
    """Fit a negative-binomial model, Var(y) = μ + φμ², to every gene, and store it.

    Writes ``uns["nb"]`` and the ``nb_*`` entries of obs, var, obsm and varm, among them
    ``obs["nb_size_factor"]``, ``var["nb_phi"]`` and ``var["nb_status"]``. An earlier model is
    replaced.

    Parameters
    ----------
    adata
        Cells by genes.
    method
        ``"analytic"``: μ in proportion to depth, and θ = 100, as in scanpy. ``"glm"``: a
        regression on ``design``. ``"sct_v2"``, ``"sct_v1"``: SCTransform.
    use
        Where the raw counts are: ``"X"``, ``"layers.counts"`` or ``"raw"``.
    size_factors
        An obs column or an array. By default each cell's total count, without the antibodies and
        guides that ``var["feature_types"]`` marks.
    split_by
        An obs column, or a list of them. Each sample gets a model of its own, which also removes
        real differences between the samples.
    design
        For ``"glm"``: a formula over obs, an obsm path, an array or a DataFrame. ``"~ 1"`` by
        default.
    depth_model
        For ``"glm"``: log depth as an ``"offset"`` (the default), or with a coefficient of its
        own (``"regression"``).
    dispersion
        For ``"glm"``: a ``"trend"`` over abundance (the default), each ``"gene"``'s own Cox-Reid
        estimate, or one value ``"common"`` to all genes.
    phi, theta
        For ``"analytic"`` and ``"glm"``: a known dispersion, φ or θ = 1/φ, as a number or per gene.
    amplification
        For ``"analytic"`` on read counts: α in Var(y) = αμ + φμ², about the number of reads per
        molecule. 1 by default, as for UMIs. For Smart-seq2, try 50 with ``theta=10``. Where
        protocols differ, give an obs column, or a dict by the labels of ``split_by``.
    fit_on
        For ``"analytic"``: a boolean obs column or array. The rates come from these cells alone,
        within each split, such as the controls of a Perturb-seq lane. All cells get residuals. A
        gene that only the other cells have counts as seen half a time.
    clip
        Residuals are limited to ±clip. By default √n, but none for ``"glm"`` or below 100 cells.
        ``np.inf`` turns clipping off.
    variance_floor
        The least variance in a residual's denominator. By default 0, and for ``"sct_v2"``
        (median non-zero count / 5)².
    allow_fractional
        Accept counts that are not whole numbers, such as those of salmon or SoupX.
    means_out
        A layer for the fitted means, dense float32. It is lazy if the counts are not in memory.
    n_jobs
        Threads. By default, all the cores that this process may use.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=400, n_genes=50, n_groups=2, phi=0.2, rng=0)
    >>> scp.pp.fit_nb(adata, method="glm", design="~ group", dispersion="common")
    >>> round(float(adata.var["nb_phi"].iloc[0]), 1)
    0.2
    """
    split = arguments.read_labels(adata, split_by, "split_by")
    settings = read_fit_settings(
        adata,
        method,
        split,
        split,
        size_factors,
        clip=clip,
        floor=variance_floor,
        design=design,
        depth_model=depth_model,
        dispersion=dispersion,
        phi=phi,
        theta=theta,
        amplification=amplification,
        fit_on=fit_on,
    )
    writing.require_writable(adata)
    counts = open_counts(adata, use, allow_fractional, n_jobs)
    if means_out is not None:
        inputs = [counts.matrix.place]
        target = writing.destination(adata, means_out, "means_out", ("layers",), inputs=inputs)
        if not (lazy := choose_lazy(None, counts.in_memory)):
            advice = "Leave out `means_out`: no step needs it. `get.fitted_means` gives some genes."
            arguments.require_room_for_layer(adata.shape, np.float32, advice)

    fitted, record = fit(adata, counts, settings, split)
    results = record.results(adata)
    if means_out is not None:
        means = means_layer(fitted.model, counts.n_threads, lazy=lazy)
        results.append(writing.layer_result("means", target, means))
    writing.write(adata, *results)


@public
def highly_variable_genes(
    adata: AnnData,
    *,
    flavor: Literal["recommended", "scanpy", "seurat"] | None = DEFAULT,
    statistic: Literal["variance", "deviance"] = "variance",
    n_top_genes: int | None = DEFAULT,
    min_residual_variance: float | None = None,
    batch: Any = DEFAULT,
    mask: Any = DEFAULT,
    clip: float | None = DEFAULT,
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

    After :func:`recipe`, the keywords that you leave out are as they were in the recipe.

    Parameters
    ----------
    adata
        With a model from :func:`fit_nb` or :func:`recipe`.
    flavor
        Rank as that flavor of :func:`recipe` does. ``"recommended"`` favours genes that vary in
        many cells, and keeps the strong markers of rare types. With ``None``, the default, genes
        are ranked once, under the model's clip.
    statistic
        ``"deviance"`` ranks by the binomial deviance from one rate per gene and batch, as scry
        does, and adds ``var["deviance"]``. With your own size factors it is the Poisson deviance.
    n_top_genes
        The most genes to select, or ``None`` for no limit. By default 2,000, or the flavor's
        number. Genes without information, such as those that are all zero, are never selected.
    min_residual_variance
        Select only genes with at least this ``residual_variances``.
    batch
        An obs column, or a list of them. Genes are ranked under a temporary fit in each batch,
        then ordered by the number of batches that select them, and by their median rank. A batch
        has no vote if it has under 100 cells, and is also under half the size of the batch that
        holds the median cell.
    mask
        Gene names, or a boolean var column or array: the genes that may be selected. Depth is
        unaffected.
    clip
        Limit residuals to ±clip. By default the flavor's clip, or else the model's.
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
    arguments.choice(statistic, "statistic", ("variance", "deviance"))
    least = arguments.number(min_residual_variance or 0, "min_residual_variance", 0, np.inf)
    if out is not True:
        key = writing.destination(adata, out, "out", ("var",)).key if out else "hvg"
        writing.require_writable(adata)
    fitted = load_fit(adata, use, n_jobs, reuse_model=reuse_model)
    steps = Steps.of_recipe(adata, fitted.settings).updated(
        adata,
        flavor=flavor,
        n_top_genes=adata.n_vars if n_top_genes is None else n_top_genes,
        batch=batch,
        mask=mask,
        clip=clip,
    )
    fitted = fitted if steps.batch is None and statistic == "variance" else fitted.cached()
    selection = select(adata, fitted, steps, statistic=statistic, least_variance=least)
    if out is True:
        return selection.table
    writing.write(adata, selection.result("hvg" if key == "highly_variable" else key))
    return None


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
    genes = read_mask(adata, mask)
    genes = among_genes(adata, genes) if mask is None else genes
    embedding = embed(adata, fitted.cached(), genes, steps, mask_name, mean_counts(adata, fitted))
    if out is True:
        variances = embedding.record["variance"], embedding.record["variance_ratio"]
        return PCAResult(embedding.scores, embedding.loadings, *variances)
    writing.write(adata, *embedding.results(adata, key))
    return None
