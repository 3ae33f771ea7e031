from typing import Any, Literal

from anndata import AnnData

from .._anndata import arguments, writing
from .._anndata.embedding import default_key, embed
from .._anndata.entries import open_counts
from .._anndata.fitting import fit, read_fit_settings
from .._anndata.flavors import FLAVORS, Steps
from .._anndata.guards import public
from .._anndata.selection import select
from .._models import METHODS


@public
def recipe(
    adata: AnnData,
    *,
    flavor: Literal["recommended", "scanpy", "seurat"] = "recommended",
    use: Any = "X",
    batch: Any = None,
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
        An obs column, or a list of them. Genes are selected within batches, and batch differences
        stay in the PCs. ``"seurat"`` removes them: it fits and centres each batch on its own, and
        embeds only the selected genes that are seen in 5 cells of every batch.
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
    embedding = embed(
        fitted, selection.genes, steps, "highly_variable", selection.table["means"].to_numpy()
    )

    model = steps.stored_with(record).results(adata)
    writing.write(adata, *model, selection.result(), *embedding.results(adata, default_key()))
