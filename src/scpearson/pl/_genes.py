"""Plots with a point for each gene."""

from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes

from .._anndata import arguments
from .._anndata.entries import gene_labels
from .._anndata.guards import public
from .._anndata.schema import load_fields, load_settings
from .._models.model import Status
from ._dispersions import means_and_estimates
from ._style import BLUE, GREY, ORANGE, dots, finish, label_points, legend, new_axes, plain_numbers
from ._variances import current_variances
from ._words import describe_model


@public
def residual_variance(
    adata: AnnData,
    *,
    n_labels: int = 10,
    key: str | None = None,
    gene_symbols: Any = None,
    use: Any = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Residual variance against mean count, with the selected genes marked and the top ones named.

    A gene that varies only as the model expects lies near the dashed line at 1. The plot shows
    the variances of the current model's gene selection, averaged over batches if it had any.
    Without a selection it shows those of :func:`~scpearson.pp.pearson_residuals`, or computes them.
    The title says which.
    The named genes are those that the selection ranked first, which need not be the
    highest in the plot, above all with ``statistic="deviance"``.

    Parameters
    ----------
    adata
        With a model from :func:`~scpearson.pp.fit_nb` or :func:`~scpearson.pp.recipe`. Without a
        model, scanpy's selection by Pearson residuals is shown.
    n_labels
        How many genes to name.
    key
        Which result to show, if there are several: ``"hvg"``, ``"pearson_residuals"``, or the name
        that you gave as ``out``.
    gene_symbols
        A var column with the names to show, such as ``"feature_name"``.
    use
        Where the counts are, if they have moved since the fit and the variances must be computed.
    ax
        The axes to draw into.
    show
        ``True`` shows the figure. The axes are returned either way.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=300, n_genes=500, n_groups=3, rng=0)
    >>> scp.pp.recipe(adata, n_top_genes=50)
    >>> ax = scp.pl.residual_variance(adata, n_labels=5)
    """
    n_labels = arguments.whole_number(n_labels, "n_labels", 0)
    names, found = gene_labels(adata, gene_symbols), current_variances(adata, key, use)
    mean, variance, selected = found.mean, found.variance, found.selected
    shown = (mean > 0) & (variance > 0)
    ax = new_axes(ax, "Mean count", found.axis_label, found.title)
    ax.set(xscale="log", yscale="log")
    ax.axhline(1, color="black", linewidth=0.6, linestyle="--")
    for genes, color, label in (
        (shown & ~selected, GREY, "other genes"),
        (
            shown & selected,
            BLUE,
            f"selected by {found.ranked_by}" if found.ranked_by else "selected",
        ),
    ):
        dots(
            ax,
            mean[genes],
            variance[genes],
            color,
            int(shown.sum()),
            label=f"{label} ({genes.sum():,})",
        )
    plain_numbers(ax)
    if selected.any():
        legend(ax)
    candidates = shown & selected if selected.any() else shown
    top = found.order[candidates[found.order]][:n_labels]
    if len(top):
        bottom, ceiling = ax.get_ylim()
        ax.set_ylim(top=ceiling * (ceiling / bottom) ** 0.22)  # room for the names
    label_points(ax, mean[top], variance[top], names[top])
    return finish(ax, show)


@public
def dispersion(
    adata: AnnData,
    *,
    split: str | None = None,
    use: Any = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Each gene's own estimate of φ = 1/θ, and the φ that the model uses, against its mean count.

    An estimated trend should run through the genes' own estimates. A fixed value, such as the
    default θ = 100, stands for technical noise alone. Biology adds to that, so it should lie at or
    below the lowest estimates of the abundant genes. Those of rare genes say little.

    Where the fit estimated no dispersions, they are estimated here from the residuals, by the
    method of moments. The axis is linear close to zero, so that Poisson genes (φ = 0) show.

    Parameters
    ----------
    adata
        With a model from :func:`~scpearson.pp.fit_nb` or :func:`~scpearson.pp.recipe`.
    split
        For a model with ``split_by``: the sample to show. The first by default.
    use
        Where the counts are, if they have moved since the fit.
    ax
        The axes to draw into.
    show
        ``True`` shows the figure. The axes are returned either way.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=300, n_genes=500, rng=0)
    >>> scp.pp.fit_nb(adata, method="glm")
    >>> ax = scp.pl.dispersion(adata)
    """
    settings = load_settings(adata)
    fields, names = load_fields(adata, settings), [str(name) for name in settings["splits"]]
    if "entry_dispersion" in settings:
        raise ValueError(
            "This model has a dispersion for each cell and gene, and the plot needs one per gene. "
            "`scp.pl.residual_variance` shows how well it fits."
        )
    if split is not None and not names:
        raise ValueError("This model was fitted without `split_by`, so leave out `split`.")
    index = 0 if split is None else names.index(arguments.choice(str(split), "split", names))
    raw = fields.get("phi_raw")
    raw = raw[index] if raw is not None and np.isfinite(raw[index]).any() else None
    mean, own = means_and_estimates(adata, settings, index, raw, use)
    shown = (fields["status"][index] < Status.few_cells) & (mean > 0)
    used, label = fields["phi"][index, shown], "used by the model"
    if len(distinct := np.unique(used)) == 1:
        label += f": θ = {1 / distinct[0]:.4g}" if distinct[0] else ": Poisson"

    title = describe_model(adata, settings) + (f"\n{names[index]}" if names else "")
    ax = new_axes(ax, "Mean count", "Dispersion φ = 1/θ", title)
    ax.set_xscale("log")
    ax.set_yscale("symlog", linthresh=1e-3, linscale=0.5)
    if own is not None:
        dots(ax, mean[shown], own[shown], GREY, label="each gene's own estimate")
    dots(ax, mean[shown], used, ORANGE, label=label)
    ax.set_ylim(bottom=-2e-4)
    plain_numbers(ax)
    legend(ax)
    return finish(ax, show)
