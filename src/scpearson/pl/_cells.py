"""Plots of one gene, with a point for each cell."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from scipy import stats

from .._analyses.residuals import pearson_block
from .._anndata import arguments
from .._anndata.entries import read_genes, read_matrix
from .._anndata.guards import public
from .._anndata.places import read_record
from .._anndata.schema import LoadedModel, load_fit
from .._blocks.parts import Block, as_dense, take
from .._blocks.passes import run, storing
from .._blocks.resources import count_threads
from .._kernels.compilation import Array
from .._models.model import Model, means_of
from . import _style as style
from ._style import BLUE, COLORS, GREY, ORANGE, PALE_BLUE

_MAX_NAMED_SAMPLES, _MAX_GROUPS = 30, 60


def _find_gene(adata: AnnData, gene: str, gene_symbols: Any) -> Array:
    """Its position, as an array of one."""
    if not isinstance(gene, str):
        raise TypeError(f"This plot takes the name of one gene, not a {type(gene).__name__}.")
    genes = read_genes(adata, [gene], gene_symbols)
    if len(genes) > 1:
        advice = "Call `.var_names_make_unique()` first."
        if gene_symbols is not None:
            names = " or ".join(repr(str(name)) for name in adata.var_names[genes[:5]])
            advice = f"Leave out `gene_symbols`, and ask for {names}."
        raise ValueError(f"{len(genes)} genes are called {gene!r}. {advice}")
    return genes


def _describe_cells(model: Model, block: Block) -> Array:
    parameters = model.parameters(block)
    columns = as_dense(block.parts[0]), means_of(parameters), parameters.phi[parameters.phi_row]
    return np.hstack([*columns, pearson_block(model, np.float64, block)])


def _under_count_model(adata: AnnData, gene: Array, use: Any) -> tuple[pd.DataFrame, LoadedModel]:
    """The gene in the cells that are not empty, indexed by their positions."""
    fitted = load_fit(adata, use, None, reuse_model=True)
    counts, model, _ = fitted = fitted.select(fitted.covered(gene, adata.var_names, strict=True))
    values = counts.run(storing("Reading the gene", partial(_describe_cells, model), 4))["matrix"]
    table = pd.DataFrame(values, columns=["count", "fitted", "phi", "residual"])
    table = table.assign(size=model.size_factors, amplification=model.amplification[model.split])
    return table[model.size_factors > 0], fitted


def _read_gene(adata: AnnData, place: Any, gene: Array) -> Array:
    matrix, positions = read_matrix(adata, place)
    column = gene if positions is None else positions[gene]
    job = storing("Reading the gene", lambda block: as_dense(take(block.parts[0], column)), 1)
    return run(job, [matrix], count_threads(None))["matrix"][:, 0]


def _under_linear_model(adata: AnnData, gene: Array, key: str, use: Any) -> pd.DataFrame:
    record = read_record(adata, key)
    if not record.get("residuals"):
        raise ValueError(
            f"`uns[{key!r}]` records no linear model with residuals. "
            "Run `scp.tl.residual_variance` with `residuals_out`."
        )
    values = _read_gene(adata, record["use"] if use is None else use, gene)
    errors = _read_gene(adata, record["residuals"], gene)
    return pd.DataFrame({"fitted": values - errors, "residual": errors}).dropna()


def _name_row(columns: tuple[str, ...], row: Array) -> str:
    """A row of the design, such as "donor[b], dose = 2". A product names each level once."""
    terms: list[str] = []
    for at in np.flatnonzero(row):
        name = columns[at].replace("[T.", "[")
        if row[at] == 1 and name.endswith("]"):
            terms += name.replace("]:", "]\n").splitlines()
        elif name != "Intercept":
            terms.append(f"{name} = {row[at]:g}")
    return ", ".join(dict.fromkeys(terms)) or "baseline"


def _name_groups(model: Model, splits: Any, cells: Array) -> tuple[Array, list[str]]:
    """A code for each of `cells`, by its split and its discrete design columns, and their names."""
    labels = [[str(split)] for split in splits] or [[]]
    rows: list[list[str]] = [[]]
    group = np.zeros(len(cells), int)
    if model.design is not None and (grouped := model.design.grouped).table.shape[1] > 1:
        order = np.lexsort(grouped.table)  # the baseline first
        group = np.argsort(order)[grouped.group[cells]]
        rows = [[_name_row(model.design.columns, row)] for row in grouped.table.T[order]]
    keys, codes = np.unique(model.split[cells] * len(rows) + group, return_inverse=True)
    return codes, [", ".join(labels[key // len(rows)] + rows[key % len(rows)]) for key in keys]


def _with_band(cells: pd.DataFrame, level: float) -> pd.DataFrame:
    """A thousand of the cells, spread along the axis, are enough to draw with."""
    cells = cells.sort_values("x").iloc[np.unique(np.linspace(0, len(cells) - 1, 1000).astype(int))]
    amplification = cells["amplification"]
    mu, theta = cells["fitted"] / amplification, 1 / np.maximum(cells["phi"], 1e-10)  # of molecules
    low, high = stats.nbinom.interval(level, theta, theta / (theta + mu))
    return cells.assign(low=amplification * low, high=amplification * high)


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
    Groups are named by the design's columns, so that of the reference levels is "baseline".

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
    position = _find_gene(adata, gene, gene_symbols)
    table, (_, model, settings) = _under_count_model(adata, position, use)
    if table.empty:
        raise ValueError("All these cells are empty, so there is nothing to plot.")
    codes, names = _name_groups(model, settings["splits"], table.index.to_numpy())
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

    title = f"{gene}\n{style.describe_model(adata, settings)}"
    ax, groups = style.new_axes(ax, x_label, "Count", title, ticks=ticks), table.groupby(codes)
    is_overlaid = groups.ngroups > 1 and not ticks
    if not is_overlaid:
        color = "black" if len(table) <= _MAX_NAMED_SAMPLES else GREY
        style.dots(ax, table["x"], table["count"], color, label="counts")
    for code, (_, cells) in enumerate(groups):
        color, labels = BLUE, ("", "") if code else ("fitted mean", f"{level:.0%} band")
        if is_overlaid:
            color, labels = COLORS[code], (names[code], labels[1])
            style.dots(ax, cells["x"], cells["count"], color, len(table))
        fit = _with_band(cells, level)
        band = fit["x"], fit["low"], fit["high"]
        if has_curves:
            ax.fill_between(*band, color=color, alpha=0.2, linewidth=0, label=labels[1])
            ax.plot(fit["x"], fit["fitted"], color=color, label=labels[0])
        else:
            # The bars are opaque, since many translucent ones would add up and hide the counts.
            width = 8 if len(table) <= _MAX_NAMED_SAMPLES else 1
            ax.vlines(*band, PALE_BLUE, linewidth=width, label=labels[1], zorder=0)
            style.dots(ax, fit["x"], fit["fitted"], color, len(table), label=labels[0], marker="D")
    if ticks:
        style.name_ticks(ax, ticks)
    else:
        ax.set_xscale("log")
    if table["count"].max() > max(20, 10 * table["count"].quantile(0.25)):
        ax.set_yscale("symlog", linthresh=1, linscale=0.4)  # or a few cells flatten all the rest
        ax.set_ylim(0.7 * ax.dataLim.y0 - 0.3, 1.3 * ax.dataLim.y1)
    style.plain_numbers(ax)
    style.legend(ax, outside=True)
    return style.finish(ax, show)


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
    position = _find_gene(adata, gene, gene_symbols)
    if model == "nb":
        table, _ = _under_count_model(adata, position, use)
    else:
        table = _under_linear_model(adata, position, model, use)
    x, label = table["fitted"], "Fitted value"
    if against is not None:
        values = arguments.vector(adata, against, "against", "obs").reset_index(drop=True)
        x = values.loc[table.index].dropna()
        label = str(x.name).removeprefix("obs.").strip("`")
    y = table["residual"].loc[x.index]
    ax = style.new_axes(ax, label, "Pearson residual" if model == "nb" else "Residual", gene)
    ax.axhline(0, color="black", linewidth=0.6, linestyle="--")
    if pd.api.types.is_numeric_dtype(x) and not pd.api.types.is_bool_dtype(x):
        x = x.astype(float)
        style.dots(ax, x, y, GREY)
        bins = (x.rank(method="max") - 1) * np.clip(len(x) // 10, 2, 20) // len(x)
        means = x.groupby(bins).mean(), y.groupby(bins).mean()
        ax.plot(*means, "o-", color=ORANGE, markersize=3, label="local mean")
        if against is None and model == "nb" and x.max() > 10 * x.min() > 0:
            ax.set_xscale("log")
    else:
        codes, names = pd.factorize(x, sort=True)
        x = codes + np.random.default_rng(0).uniform(-0.3, 0.3, len(codes))
        style.dots(ax, x, y, GREY)
        at = np.arange(len(names))
        ax.hlines(y.groupby(codes).mean(), at - 0.4, at + 0.4, color=ORANGE, label="mean")
        style.name_ticks(ax, names)
    style.plain_numbers(ax)
    style.legend(ax, outside=True)
    if len(y) <= _MAX_NAMED_SAMPLES:
        style.label_points(ax, x, y, adata.obs_names[y.index])
    return style.finish(ax, show)
