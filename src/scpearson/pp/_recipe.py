from dataclasses import replace
from typing import Any, Literal

import numpy as np
from anndata import AnnData

from .._anndata import arguments, writing
from .._anndata.embedding import default_key, embed, load_pca
from .._anndata.entries import open_counts
from .._anndata.fitting import fit, read_fit_settings
from .._anndata.flavors import FLAVORS, Steps
from .._anndata.guards import public
from .._anndata.integrating import integrated
from .._anndata.schema import ModelRecord, load_fit, mean_counts
from .._anndata.selection import select
from .._models import METHODS


@public
def recipe(
    adata: AnnData,
    *,
    flavor: Literal["recommended", "scanpy", "seurat"] = "recommended",
    use: Any = "X",
    batch: Any = None,
    integrate: bool = False,
    size_factors: Any = None,
    theta: Any = None,
    amplification: Any = None,
    clip: float | None = None,
    mask: Any = None,
    n_top_genes: int | None = None,
    n_comps: int = 50,
    regress_out: Any = None,
    denoise: bool | None = None,
    allow_fractional: bool = False,
    n_jobs: int | None = None,
) -> None:
    """Fit a model, select genes and compute their PCA: the one call before ``sc.pp.neighbors``.

    Writes what :func:`fit_nb`, :func:`highly_variable_genes` and :func:`pca` write. It always
    fits anew, and builds no dense matrix. Afterwards, those two steps use the recipe's
    settings for any keyword that you leave out, until you fit again.

    Parameters
    ----------
    adata
        Cells by genes.
    flavor
        ``"recommended"``: the analytic model, a selection that keeps the markers of rare cell
        types, and denoised PCs.
        ``"scanpy"``: as ``sc.experimental.pp.recipe_pearson_residuals``.
        ``"seurat"``: as ``SCTransform`` v2 and ``RunPCA``.
    use
        Where the raw counts are: ``"X"``, ``"layers.counts"`` or ``"raw"``.
    batch
        An obs column, or a list of them. Genes are selected within batches. Without ``integrate``,
        batch differences stay in the PCs. ``"seurat"`` fits and centres each batch on its own, and
        embeds only the selected genes that are seen in 5 cells of every batch.
    integrate
        With ``batch``: end with :func:`integrate`, which removes the differences between batches.
        Not for ``"seurat"``.
    size_factors
        An obs column or an array. By default each cell's total count.
    theta
        θ of the analytic model, as a number or per gene. 100 by default.
    amplification
        For read counts: about the number of reads per molecule. 1 by default, as for UMIs. For
        Smart-seq2, try 50 with ``theta=10``. Where protocols differ, give a dict by batch, such as
        ``{"plate": 50, "droplet": 1}``, or an obs column.
    clip
        One clip for both the ranking and the PCA, in place of the flavor's.
    mask
        Gene names, or a boolean var column or array: the genes that may be selected.
    n_top_genes
        By default 2,000, for ``"scanpy"`` 1,000, and for ``"seurat"`` 3,000.
    n_comps
        The number of components. There are fewer if the cells or genes allow no more.
    regress_out
        A formula over obs, or names of obs columns, to regress out before the PCA.
    denoise
        Shrink each component by its share of noise, and take depth out of the scores. By default
        on for ``"recommended"``, and otherwise off.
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
    rules = FLAVORS[arguments.choice(flavor, "flavor", FLAVORS)]
    options = {"theta": theta, "amplification": amplification}
    if {name for name, v in options.items() if v is not None} - set(METHODS[rules.method].options):
        raise ValueError(
            f"flavor={flavor!r} estimates θ. Only 'recommended' and 'scanpy' take `theta` and "
            "`amplification`."
        )
    if arguments.flag(integrate, "integrate") and batch is None:
        raise ValueError("integrate=True needs `batch`: the obs column that labels the samples.")
    if integrate and rules.embeds_by_batch:
        raise ValueError(
            "flavor='seurat' fits each batch in its own way. Leave it or `integrate` out."
        )
    given = dict(batch=batch, mask=mask, clip=clip, n_top_genes=n_top_genes, denoise=denoise)
    given = {name: value for name, value in given.items() if value is not None}
    steps = Steps(flavor).updated(adata, n_comps=n_comps, regress_out=regress_out, **given)
    one_group = arguments.read_labels(adata, None, "")
    batches = steps.batch or one_group
    split = batches if rules.embeds_by_batch else one_group
    settings = read_fit_settings(adata, rules.method, split, batches, size_factors, **options)
    writing.require_writable(adata)
    counts = open_counts(adata, use, allow_fractional, n_jobs).cached()

    fitted, record = fit(adata, counts, settings, batches)
    selection = select(adata, fitted, steps)
    record, genes = steps.stored_with(record), selection.genes
    summary: list[writing.Result] = []
    if integrate:  # It needs the genes of a PCA, but not the PCA itself.
        fitted, record, *summary = integrated(adata, fitted, record, genes, batches)
        selection.record["fit_id"] = record.id  # Within batches, the variances are its own too.
    means = selection.table["means"].to_numpy()
    embedding = embed(adata, fitted, genes, steps, "highly_variable", means)
    pca = embedding.results(adata, default_key())
    writing.write(adata, *record.results(adata), *summary, selection.result(), *pca)


@public
def integrate(adata: AnnData, batch: Any, *, use: Any = None, n_jobs: int | None = None) -> None:
    """Give each batch its own gene rates, from matched cells, and compute the PCA again.

    The result is an ordinary model, so residuals, their variances, corrected counts and the fit
    check are net of batch effects, if you compute them afterwards.
    **Whatever differs between the batches in all cell types is
    removed, a treatment too.** Batches that share few cell states with the others are corrected
    little, with a warning. A batch of under 10 cells keeps the common rates.

    Replaces the model, and the PCA under the settings that it had. ``varm["nb_factors"]`` holds
    what was removed, as genes × batches, and ``uns["integration"]["batches"]`` says how well each
    batch was ``matched``, from 0 to 1. :doc:`/samples` has the method.

    Parameters
    ----------
    adata
        After :func:`recipe`, or :func:`fit_nb` and :func:`pca`, with one rate for each gene.
    batch
        An obs column, or a list of them.
    use
        Where the counts are, if they have moved since the fit.
    n_jobs
        Threads. By default, all the cores that this process may use.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=400, n_genes=500, n_groups=3, rng=0)
    >>> adata.obs["sample"] = ["a", "b"] * 200
    >>> scp.pp.recipe(adata, batch="sample")
    >>> scp.pp.integrate(adata, "sample")
    >>> adata.varm["nb_factors"].shape
    (500, 2)
    """
    writing.require_writable(adata)
    if batch is None:
        raise ValueError("`batch` must name the obs column that labels the samples.")
    batches = arguments.read_labels(adata, batch, "batch")
    fitted = load_fit(adata, use, n_jobs, reuse_model=True).cached()
    if adata.n_obs < fitted.settings["n_obs"]:
        raise ValueError(
            "Cells were dropped since the fit. Run `scp.pp.recipe` with integrate=True."
        )
    pca, steps = load_pca(adata), Steps.of_recipe(adata, fitted.settings)
    if not pca.record["regress_out"]:
        steps = replace(steps, regress_out=None)
    elif pca.record["regress_out"] != getattr(steps.regress_out, "text", ""):
        raise ValueError("Integrate first, and then run `scp.pp.pca` with `regress_out`.")
    clip, denoise = float(np.max(pca.record["clip"])), "denoise" in pca.record
    steps = replace(steps, n_comps=pca.loadings.shape[1], clip=clip, denoise=denoise)
    record = ModelRecord.of_stored(adata, fitted)
    fitted, record, summary = integrated(adata, fitted, record, pca.genes, batches)
    mask_name = pca.record["params"].get("mask_var") or ""
    embedding = embed(adata, fitted, pca.genes, steps, mask_name, mean_counts(adata, fitted))
    writing.write(adata, *record.results(adata), summary, *embedding.results(adata, default_key()))
