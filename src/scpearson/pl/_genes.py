"""Plots with a point for each gene."""

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes

from .._anndata import arguments
from .._anndata.guards import public
from .._anndata.places import annotations
from .._anndata.schema import load_fields, load_settings
from .._kernels.compilation import Array
from .._models.model import Status
from ._style import BLUE, GREY, ORANGE, dots, legend, new_axes


def _name_points(ax: Axes, x: Array, y: Array, names: list[str]) -> None:
    """Stack the names beside the plot's highest points, so that none hides another."""
    ax.autoscale_view()
    places = (ax.transScale + ax.transLimits).transform(np.column_stack([x, y]))
    ax.scatter(x, y, s=14, facecolors="none", edgecolors="black", linewidths=0.5)
    taken: list[tuple[float, float, float]] = []
    for name, point, (left, height) in zip(names, zip(x, y, strict=True), places, strict=True):
        width = 0.016 * len(name)
        left = left + 0.015 if left + width < 0.98 else left - width - 0.015
        while any(left < b and a < left + width and abs(height - h) < 0.035 for a, b, h in taken):
            height -= 0.01
        taken.append((left, left + width, height))
        line = {"arrowstyle": "-", "linewidth": 0.4, "color": "black", "shrinkA": 0, "shrinkB": 1}
        ax.annotate(
            name,
            point,
            (left, height),
            textcoords="axes fraction",
            arrowprops=line,
            va="center",
            fontsize=7,
            parse_math=False,
        )


@public
def residual_variance(adata: AnnData, *, n_labels: int = 10, ax: Axes | None = None) -> Axes:
    """Residual variance against mean count, with the selected genes marked and the top ones named.

    Parameters
    ----------
    adata
        After :func:`~scpearson.pp.highly_variable_genes` or :func:`~scpearson.pp.recipe`. After
        :func:`~scpearson.pp.pearson_residuals` alone, its variances are shown, with no selection.
    n_labels
        How many genes to name.
    ax
        The axes to draw into.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=300, n_genes=500, n_groups=3, rng=0)
    >>> scp.pp.recipe(adata, n_top_genes=50)
    >>> ax = scp.pl.residual_variance(adata, n_labels=5)
    """
    var, n_labels = annotations(adata, "var"), arguments.whole_number(n_labels, "n_labels", 0)
    if {"means", "residual_variances", "highly_variable"} <= set(var):
        mean, variance = var["means"].to_numpy(), var["residual_variances"].to_numpy()
        selected = var["highly_variable"].to_numpy(bool)
    elif "pearson_residuals_variance" in var:
        mean = (
            var["nb_total"].to_numpy() / load_settings(adata)["n_obs"]
            if "nb_total" in var
            else None
        )
        variance, selected = var["pearson_residuals_variance"].to_numpy(), np.zeros(len(var), bool)
    else:
        mean = None
    if mean is None:
        raise ValueError(
            "There are no variances of Pearson residuals to plot. "
            "Run `scp.pp.highly_variable_genes` first."
        )
    shown = (mean > 0) & (variance > 0)
    ax = new_axes(ax, "Mean count", "Residual variance")
    ax.set(xscale="log", yscale="log")
    ax.axhline(1, color="black", linewidth=0.6, linestyle="--")
    for genes, color, label in (
        (shown & ~selected, GREY, "other genes"),
        (shown & selected, BLUE, "selected"),
    ):
        dots(ax, mean[genes], variance[genes], color, len(var), label=f"{label} ({genes.sum():,})")
    candidates = np.flatnonzero(shown & selected if selected.any() else shown)
    top = candidates[np.argsort(-variance[candidates], kind="stable")[:n_labels]]
    _name_points(ax, mean[top], variance[top], [str(name) for name in var.index[top]])
    if selected.any():
        legend(ax)
    return ax


@public
def dispersion(adata: AnnData, *, split: str | None = None, ax: Axes | None = None) -> Axes:
    """Each gene's raw estimate of φ, and the φ that the model uses, against its mean count.

    The axis is linear close to zero, so that Poisson genes (φ = 0) show.

    Parameters
    ----------
    adata
        With a model from :func:`~scpearson.pp.fit_nb`. Only estimated dispersions have raw values.
    split
        For a model with ``split_by``: the sample to show. The first by default.
    ax
        The axes to draw into.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=300, n_genes=500, rng=0)
    >>> scp.pp.fit_nb(adata, method="glm")
    >>> ax = scp.pl.dispersion(adata)
    """
    settings = load_settings(adata)
    model, names = load_fields(adata, settings), [str(name) for name in settings["splits"]]
    if "entry_dispersion" in settings:
        raise ValueError("This model has a dispersion for each entry, not for each gene.")
    if split is not None and not names:
        raise ValueError("This model was fitted without `split_by`, so leave out `split`.")
    index = 0 if split is None else names.index(arguments.choice(str(split), "split", names))
    mean = annotations(adata, "var")["nb_total"].to_numpy() / settings["n_obs"]
    shown = (model["status"][index] < Status.few_cells) & (mean > 0)
    ax = new_axes(ax, "Mean count", "Dispersion φ", names[index] if names else "")
    ax.set_xscale("log")
    ax.set_yscale("symlog", linthresh=1e-3, linscale=0.5)
    raw = model.get("phi_raw")
    if raw is not None and np.isfinite(raw[index]).any():
        dots(ax, mean[shown], raw[index, shown], GREY, label="raw estimate")
    dots(ax, mean[shown], model["phi"][index, shown], ORANGE, label="used")
    ax.set_ylim(bottom=-2e-4)
    legend(ax)
    return ax
