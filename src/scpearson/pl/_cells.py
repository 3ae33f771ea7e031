"""Plots of one gene, with a point for each cell."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from scipy import stats

from .._anndata import arguments
from .._anndata.guards import public
from .._kernels.compilation import Array
from ._one_gene import find_gene, under_count_model, under_linear_model
from ._style import (
    BLUE,
    COLORS,
    GREY,
    ORANGE,
    PALE_BLUE,
    dots,
    finish,
    label_points,
    legend,
    name_ticks,
    new_axes,
    plain_numbers,
)
from ._words import describe_model, name_groups

_MAX_NAMED_SAMPLES, _MAX_GROUPS = 30, 60


def _quantile(probability: float, cells: pd.DataFrame, amplification: float) -> Array:
    """Of the molecules, in counts."""
    mu = cells["fitted"].to_numpy() / amplification
    theta = 1 / np.maximum(cells["phi"].to_numpy(), 1e-10)
    return amplification * stats.nbinom.ppf(probability, theta, theta / (theta + mu))


def _draw_fit(
    ax: Axes,
    cells: pd.DataFrame,
    color: str,
    labels: tuple[str, str],
    *,
    level: float,
    amplification: float,
    as_curve: bool,
    n_cells: int,
) -> None:
    """The fitted means and their band, with one of the `labels` each."""
    # A thousand cells, spread along the axis, are enough to draw with.
    spread = np.unique(np.linspace(0, len(cells) - 1, 1000).astype(int))
    cells = cells.sort_values("x").iloc[spread]
    low, high = (_quantile((1 + side * level) / 2, cells, amplification) for side in (-1, 1))
    if as_curve:
        ax.fill_between(cells["x"], low, high, color=color, alpha=0.2, linewidth=0, label=labels[1])
        ax.plot(cells["x"], cells["fitted"], color=color, label=labels[0])
    else:
        # The bars are opaque, since many translucent ones would add up and hide the counts.
        width = 8 if n_cells <= _MAX_NAMED_SAMPLES else 1
        ax.vlines(cells["x"], low, high, PALE_BLUE, linewidth=width, label=labels[1], zorder=0)
        dots(ax, cells["x"], cells["fitted"], color, n_cells, label=labels[0], marker="D")


def _side_by_side(codes: Array, size: pd.Series) -> Array:
    """Each group's log depths are spread over a slot about its code."""
    depth = pd.Series(np.log(size.to_numpy()))
    low, high = (depth.groupby(codes).transform(end) for end in ("min", "max"))
    return codes + 0.8 * ((depth - low) / (high - low) - 0.5).fillna(0).to_numpy()


@public
def gene_fit(
    adata: AnnData,
    gene: str,
    *,
    level: float = 0.95,
    gene_symbols: Any = None,
    use: Any = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """One gene's counts against depth, with its fitted mean and the band that should hold them.

    Each group of the design, and each split, gets a curve. From five groups on they stand side by
    side, each with its cells in order of depth. Up to 30 samples, as in bulk data, are shown one
    by one under their names. Where the mean depends on more than group and depth, as with a
    continuous covariate or supplied means, each cell gets a mark and a bar in place of a curve.

    Parameters
    ----------
    adata
        With a model from :func:`~scpearson.pp.fit_nb` or :func:`~scpearson.pp.recipe`.
    gene
        Its name.
    level
        The share of the counts that the band should hold. It runs between two quantiles of the
        negative binomial with the model's mean and variance.
    gene_symbols
        A var column in which to look up ``gene``, such as ``"feature_name"``.
    use
        Where the counts are, if they have moved since the fit.
    ax
        The axes to draw into.
    show
        ``True`` shows the figure. The axes are returned either way.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=300, n_genes=50, rng=0)
    >>> scp.pp.fit_nb(adata)
    >>> ax = scp.pl.gene_fit(adata, "gene_7")
    """
    level = arguments.number(level, "level", 0, 1, "()")
    table, (_, model, settings) = under_count_model(
        adata, find_gene(adata, gene, gene_symbols), use
    )
    if table.empty:
        raise ValueError("All these cells are empty, so there is nothing to plot.")
    codes, names = name_groups(adata, settings, model, table.index.to_numpy())
    has_curves = model.strata is not None and len(table) > 3 * len(names)
    if len(table) <= _MAX_NAMED_SAMPLES:
        order = np.argsort(codes, kind="stable")
        table, x_label = table.iloc[order].assign(x=np.arange(len(table))), "Sample"
        ticks = [
            f"{sample} ({names[code]})" if len(names) > 1 else sample
            for sample, code in zip(adata.obs_names[table.index], codes[order], strict=True)
        ]
        codes, has_curves = np.zeros_like(codes), False
    elif (len(COLORS) if has_curves else 1) < len(names) <= _MAX_GROUPS:
        table = table.assign(x=_side_by_side(codes, table["size"]))
        ticks, x_label = names, "Within each group, depth rises to the right"
    else:
        table, ticks, x_label = table.assign(x=table["size"]), [], "Size factor (depth)"
        if len(names) > _MAX_GROUPS:
            codes, has_curves = np.zeros_like(codes), False

    title = f"{gene}\n{describe_model(adata, settings)}"
    ax, groups = new_axes(ax, x_label, "Count", title, ticks=ticks), table.groupby(codes)
    is_overlaid = groups.ngroups > 1 and not ticks
    if not is_overlaid:
        color = "black" if len(table) <= _MAX_NAMED_SAMPLES else GREY
        dots(ax, table["x"], table["count"], color, label="counts")
    for code, (_, cells) in enumerate(groups):
        color, labels = BLUE, ("", "") if code else ("fitted mean", f"{level:.0%} band")
        if is_overlaid:
            color, labels = COLORS[code], (names[code], labels[1])
            dots(ax, cells["x"], cells["count"], color, len(table))
        _draw_fit(
            ax,
            cells,
            color,
            labels,
            level=level,
            amplification=model.amplification,
            as_curve=has_curves,
            n_cells=len(table),
        )
    if ticks:
        name_ticks(ax, ticks)
    else:
        ax.set_xscale("log")
    if table["count"].max() > max(20, 10 * table["count"].quantile(0.25)):
        ax.set_yscale("symlog", linthresh=1, linscale=0.4)  # or a few cells flatten all the rest
        ax.set_ylim(0.7 * ax.dataLim.y0 - 0.3, 1.3 * ax.dataLim.y1)
    plain_numbers(ax)
    legend(ax, outside=True)
    return finish(ax, show)


@public
def residuals(
    adata: AnnData,
    gene: str,
    *,
    against: Any = None,
    model: str = "nb",
    gene_symbols: Any = None,
    use: Any = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """One gene's residuals against its fitted values or a covariate, with their local means.

    Where the model fits, the means stay close to zero. Up to 30 samples are named.

    Parameters
    ----------
    adata
        With a count model or a linear model.
    gene
        Its name.
    against
        An obs column or an array, numeric or categorical. The fitted values by default.
    model
        ``"nb"`` for the Pearson residuals of the stored count model. ``"lm"``, or the ``out`` key
        of another linear model, for those that :func:`~scpearson.tl.residual_variance` wrote to
        ``residuals_out``.
    gene_symbols
        A var column in which to look up ``gene``, such as ``"feature_name"``.
    use
        Where the counts or values are, if they have moved since the fit.
    ax
        The axes to draw into.
    show
        ``True`` shows the figure. The axes are returned either way.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=300, n_genes=50, n_groups=3, rng=0)
    >>> scp.pp.fit_nb(adata)
    >>> ax = scp.pl.residuals(adata, "gene_7", against="group")
    """
    position = find_gene(adata, gene, gene_symbols)
    table = (
        under_count_model(adata, position, use)[0]
        if model == "nb"
        else under_linear_model(adata, position, model, use)
    )
    x, label = table["fitted"], "Fitted value"
    if against is not None:
        x = (
            arguments.vector(adata, against, "against", "obs")
            .reset_index(drop=True)
            .loc[table.index]
            .dropna()
        )
        label = str(x.name).removeprefix("obs.").strip("`")
    y = table["residual"].loc[x.index]
    ax = new_axes(ax, label, "Pearson residual" if model == "nb" else "Residual", gene)
    ax.axhline(0, color="black", linewidth=0.6, linestyle="--")
    if pd.api.types.is_numeric_dtype(x) and not pd.api.types.is_bool_dtype(x):
        x = x.astype(float)
        dots(ax, x, y, GREY)
        bins = (x.rank(method="max") - 1) * np.clip(len(x) // 10, 2, 20) // len(x)
        means = x.groupby(bins).mean(), y.groupby(bins).mean()
        ax.plot(*means, "o-", color=ORANGE, markersize=3, label="local mean")
        if against is None and model == "nb" and x.max() > 10 * x.min() > 0:
            ax.set_xscale("log")
    else:
        codes, names = pd.factorize(x, sort=True)
        x = codes + np.random.default_rng(0).uniform(-0.3, 0.3, len(codes))
        dots(ax, x, y, GREY)
        positions = np.arange(len(names))
        ax.hlines(
            y.groupby(codes).mean(), positions - 0.4, positions + 0.4, color=ORANGE, label="mean"
        )
        name_ticks(ax, names)
    plain_numbers(ax)
    legend(ax, outside=True)
    if len(y) <= _MAX_NAMED_SAMPLES:
        label_points(ax, x, y, adata.obs_names[y.index])
    return finish(ax, show)
