"""The figure of a check of fit."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._anndata import arguments
from .._anndata.guards import public
from .._anndata.places import exists, read, read_record
from .._anndata.schema import load_settings, read_entry
from .._anndata.writing import listed
from .._kernels.compilation import Array
from ..tl._check_fit import MEAN_SQUARE, RECORD, read_by
from . import _style as style
from ._style import BLUE, GREY, ORANGE

_OUTLYING_RATIO, _OUTLYING_SPREADS = 2, 4
_FEW = 30  # Up to here every sample or group has its name on an axis.
_LEAST_GENES = 5  # for a point on a curve over abundance


def _stored_check(adata: AnnData, fit_id: str) -> dict[str, Any]:
    record = read_record(adata, RECORD.key)
    if RECORD.key not in listed(adata, "check") or not exists(adata, MEAN_SQUARE):
        fault = "There is no check of the fit to plot"
    elif record["fit_id"] != fit_id:
        fault = "The stored check is of an earlier model"
    elif record["n_obs"] != adata.n_obs:
        fault = f"The stored check is of {record['n_obs']:,} cells, and {adata.n_obs:,} are left"
    else:
        return record
    raise ValueError(f"{fault}. Run `scp.tl.check_fit` first.")


def _outlying(mean_squares: pd.Series) -> Array:
    """Positions, worst first. A misfit spills into the samples that share parameters with it, so
    the scale comes from the lower half, and among few samples the baseline too."""
    if mean_squares.empty:
        return np.empty(0, int)
    low, middle = np.quantile(mean_squares, [0.25, 0.5])
    limit = _OUTLYING_RATIO * low
    if len(mean_squares) > _FEW and low > 0:
        limit = middle * max(_OUTLYING_RATIO, (middle / low) ** (_OUTLYING_SPREADS / 0.6745))
    order = np.argsort(-mean_squares.to_numpy(), kind="stable")
    return order[: np.count_nonzero(mean_squares > limit)]


def _reference(ax: Axes, level: float, least_range: tuple[float, float]) -> None:
    """The line of a true model. The least range keeps a small departure looking small."""
    ax.axhline(level, color="black", linewidth=0.6, linestyle="--")
    ax.update_datalim([(1, y) for y in least_range], updatex=False)
    ax.autoscale_view()


def _variances(ax: Axes, table: pd.DataFrame) -> None:
    style.new_axes(ax, "Mean count", "Residual variance", "Variance by abundance")
    ax.plot(table["mean_count"], table["residual_variance"], ".-", color=GREY, label="all genes")
    ax.plot(table["mean_count"], table["median_variance"], ".-", color=BLUE, label="median gene")
    _reference(ax, 1, (0.5, 2))
    ax.set(xscale="log", yscale="log")
    style.legend(ax)


def _zeros(ax: Axes, table: pd.DataFrame) -> None:
    style.new_axes(ax, "Mean count", "Share of zeros", "Zeros by abundance")
    ax.plot(table["mean_count"], table["expected_zeros"], "k--", linewidth=0.8, label="expected")
    ax.plot(table["mean_count"], table["observed_zeros"], ".", color=BLUE, label="observed")
    ax.set_ylim(-0.04, 1.04)
    ax.set_xscale("log")
    style.legend(ax)


def _quantiles(ax: Axes, table: pd.DataFrame) -> None:
    style.new_axes(ax, "Normal quantile", "Quantile residual", "Quantile plot")
    ax.axline((0, 0), slope=1, color="black", linewidth=0.6, linestyle="--")
    ax.plot(table["normal"], table["observed"], ".", color=BLUE)


def _means(ax: Axes, table: pd.DataFrame) -> None:
    style.new_axes(ax, "Size factor", "Residual mean", "Mean by depth")
    line = ".-" if table["n_cells"].sum() > _FEW else "."
    ax.plot(table["size_factor"], table["residual_mean"], line, color=BLUE)
    _reference(ax, 0, (-0.25, 0.25))
    ax.set_xscale("log")


def _by_name(ax: Axes, values: pd.Series, outlying: Array) -> None:
    """A dot for each sample or group, in their order."""
    x, colors = np.arange(len(values)), np.full(len(values), BLUE)
    colors[outlying] = ORANGE
    ax.scatter(x, values, s=30 if len(x) <= _FEW else 8, c=colors, linewidths=0)
    _reference(ax, 1, (0.5, 2))
    ax.set_yscale("log")
    style.name_ticks(ax, values.index if len(x) <= _FEW else [])
    ax.set_xlim(-0.5, max(len(x), 1) - 0.5)


def _by_depth(ax: Axes, values: pd.Series, depth: Array, outlying: Array, bins: Any) -> None:
    style.dots(ax, depth, values, BLUE if len(values) <= _FEW else GREY)
    style.dots(ax, depth[outlying], values.iloc[outlying], ORANGE, len(values))
    if len(values) > _FEW:
        ax.plot(bins["size_factor"], bins["median_mean_square"], color=BLUE, label="median")
        style.legend(ax)
    _reference(ax, 1, (0.5, 2))
    ax.set(xscale="log", yscale="log")


def _theta(value: float) -> str:
    return "∞" if np.isinf(value) else f"{float(f'{value:.3g}'):,g}"


@public
def check_fit(
    adata: AnnData, *, by: Any = None, n_labels: int = 5, show: bool | None = None
) -> Figure:
    """The result of :func:`scpearson.tl.check_fit` in one figure, with outlying samples named.

    Dashed lines show a true model. :doc:`/checking-a-fit` says how to read each panel.

    Parameters
    ----------
    adata
        After :func:`scpearson.tl.check_fit`. A check of another model or other cells is refused.
    by
        An obs column, or a list of them, for a panel of each group's median mean square. By
        default, the groups that were checked.
    n_labels
        The most outlying cells, samples or groups to name in a panel.
    show
        ``True`` also shows the figure, with :func:`matplotlib.pyplot.show`.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=300, n_genes=500, n_groups=3, rng=0)
    >>> scp.pp.fit_nb(adata)
    >>> scp.tl.check_fit(adata)
    >>> figure = scp.pl.check_fit(adata, by="group")
    """
    settings, n_labels = load_settings(adata), arguments.whole_number(n_labels, "n_labels", 0)
    record, cells = _stored_check(adata, settings["fit_id"]), read(adata, MEAN_SQUARE)
    groups, source = record["by_group"]["median_mean_square"], record["by"]
    if by is not None:
        labels, source = read_by(adata, by)
        groups = cells.groupby(labels, observed=True).median().dropna()
    depth = read_entry(adata, settings, "obs", "size_factor").to_numpy()[cells.notna()]
    cells, abundance = cells.dropna(), record["by_abundance"]
    abundance = abundance[abundance["n_genes"] >= min(_LEAST_GENES, abundance["n_genes"].median())]

    layout = "vzq;mcg" if source else "vzq;mcc"
    figure, axes = plt.subplot_mosaic(layout, figsize=(12, 7), layout="constrained")
    figure.suptitle(
        f"θ of the least variable genes ≈ {_theta(record['technical_theta'])}. The model has "
        f"{_theta(record['model_theta'])} ({record['n_informative_genes']:,} informative genes)."
    )
    _variances(axes["v"], abundance)
    _zeros(axes["z"], abundance)
    _quantiles(axes["q"], record["quantiles"])
    _means(axes["m"], record["by_depth"])
    outlying = _outlying(cells)
    title = f"{'Samples' if len(cells) <= _FEW else 'Cells'}: {len(outlying):,} outlying"
    style.new_axes(axes["c"], "Size factor", "Mean square", title)
    _by_depth(axes["c"], cells, depth, outlying, record["by_depth"])
    named = [(axes["c"], depth[outlying], cells.iloc[outlying])]
    if source:
        outlying = _outlying(groups)
        title = f"By {style.without_container(source)}: {len(outlying):,} outlying"
        _by_name(style.new_axes(axes["g"], "", "Median mean square", title), groups, outlying)
        if len(groups) > _FEW:
            named.append((axes["g"], outlying, groups.iloc[outlying]))
    for ax in axes.values():
        style.plain_numbers(ax)
    for ax, x, values in named:
        style.label_points(ax, x[:n_labels], values.iloc[:n_labels], values.index[:n_labels])
    return style.finish(figure, show)
