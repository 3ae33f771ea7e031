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
from .._anndata.entries import read_matrix
from .._anndata.genes import read_genes
from .._anndata.guards import public
from .._anndata.reuse import load_fit
from .._anndata.schema import load_settings
from .._blocks.parts import Block, as_dense, take
from .._blocks.passes import run, storing
from .._blocks.resources import count_threads
from .._kernels.compilation import Array
from .._models.model import Model, means_of
from ._style import BLUE, GREY, ORANGE, dots, legend, new_axes

_MAX_CURVES = 10


def _one_gene(adata: AnnData, gene: str) -> Array:
    if not isinstance(gene, str):
        raise TypeError(f"This plot takes the name of one gene, not a {type(gene).__name__}.")
    genes = read_genes(adata, [gene])
    if len(genes) > 1:
        raise ValueError(
            f"{len(genes)} genes are called {gene!r}. Call `.var_names_make_unique()` first."
        )
    return genes


def _describe_cells(model: Model, block: Block) -> Array:
    parameters = model.parameters(block)
    columns = as_dense(block.parts[0]), means_of(parameters), parameters.phi[parameters.phi_row]
    return np.hstack([*columns, pearson_block(model, np.float64, block)])


def _count_model(adata: AnnData, gene: str, use: Any) -> tuple[pd.DataFrame, Model]:
    """The gene in the cells that are not empty, indexed by their positions."""
    counts, model, _ = load_fit(adata, use, None, reuse_model=True).select(_one_gene(adata, gene))
    values = counts.run(storing("Reading the gene", partial(_describe_cells, model), 4))["matrix"]
    table = pd.DataFrame(values, columns=["count", "fitted", "phi", "residual"])
    return table.assign(size=model.size_factors)[model.size_factors > 0], model


def _column(columns: Array, block: Block) -> Array:
    return as_dense(take(block.parts[0], columns))[:, 0]


def _linear_model(adata: AnnData, gene: str, key: str, use: Any) -> pd.DataFrame:
    record, genes = adata.uns.get(key, {}), _one_gene(adata, gene)
    if not record.get("residuals"):
        raise ValueError(
            f"`uns[{key!r}]` records no linear model with residuals. "
            "Run `scp.tl.residual_variance` with `residuals_out`."
        )
    columns = []
    for place in (record["use"] if use is None else use, record["residuals"]):
        matrix, positions = read_matrix(adata, place)
        job = storing(
            "Reading the gene",
            partial(_column, genes if positions is None else positions[genes]),
            1,
        )
        columns.append(run(job, [matrix], count_threads(None))["matrix"])
    return pd.DataFrame({"fitted": columns[0] - columns[1], "residual": columns[1]}).dropna()


def _quantile(probability: float, cells: pd.DataFrame) -> Array:
    theta = 1 / np.maximum(cells["phi"].to_numpy(), 1e-10)
    return stats.nbinom.ppf(probability, theta, theta / (theta + cells["fitted"].to_numpy()))


def _stratum_name(adata: AnnData, model: Model, cell: int) -> str:
    """The cell's split, and the columns of the design that it has."""
    splits = load_settings(adata)["splits"]
    names = [str(splits[model.split[cell]])] if len(splits) else []
    if model.design is not None:
        row = model.design.matrix[[cell]]
        for column, value in zip(row.indices, row.data, strict=True):
            if (name := model.design.columns[column]) != "Intercept":
                names.append(name if value == 1 else f"{name} = {value:g}")
    return ", ".join(names) or "baseline"


@public
def gene_fit(
    adata: AnnData, gene: str, *, level: float = 0.95, use: Any = None, ax: Axes | None = None
) -> Axes:
    """One gene's counts against depth, with its fitted mean and the band that should hold them.

    Each group or split gets a curve. Where the mean depends on more than that, as with a
    continuous covariate or supplied means, cells get a mark and a bar each.

    Parameters
    ----------
    adata
        With a model from :func:`~scpearson.pp.fit_nb`.
    gene
        Its name.
    level
        The band runs between the negative-binomial quantiles that hold this share of the counts.
    use
        Where the counts are, if they have moved since the fit.
    ax
        The axes to draw into.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=300, n_genes=50, rng=0)
    >>> scp.pp.fit_nb(adata)
    >>> ax = scp.pl.gene_fit(adata, "gene_7")
    """
    tail = (1 - arguments.number(level, "level", 0, 1, "()")) / 2
    table, model = _count_model(adata, gene, use)
    ax = new_axes(ax, "Size factor (depth)", "Count", gene)
    ax.set_xscale("log")
    has_curves = (
        model.strata is not None
        and len(model.strata.split) <= _MAX_CURVES
        and len(table) > 3 * len(model.strata.split)
    )
    strata = model.strata.code[table.index] if model.strata and has_curves else np.zeros(len(table))
    groups = table.groupby(strata)
    for number, (_, cells) in enumerate(groups):
        color, name = BLUE, "fitted mean"
        if groups.ngroups > 1:
            color, name = f"C{number}", _stratum_name(adata, model, cells.index[0])
            dots(ax, cells["size"], cells["count"], color, len(table))
        else:
            dots(ax, cells["size"], cells["count"], GREY, label="counts")
        # A thousand cells, spread over the depths, are enough to draw with.
        cells = cells.sort_values("size").iloc[
            np.unique(np.linspace(0, len(cells) - 1, 1000).astype(int))
        ]
        band = cells["size"], _quantile(tail, cells), _quantile(1 - tail, cells)
        band_label = f"{level:.0%} band" if number == 0 else ""
        if has_curves:
            ax.fill_between(*band, color=color, alpha=0.2, linewidth=0, label=band_label)
            ax.plot(cells["size"], cells["fitted"], color=color, label=name)
        else:
            ax.vlines(*band, color=BLUE, alpha=0.25, label=band_label, zorder=0)
            dots(ax, cells["size"], cells["fitted"], BLUE, label=name, marker="D")
    legend(ax)
    return ax


@public
def residuals(
    adata: AnnData,
    gene: str,
    *,
    against: Any = None,
    model: str = "nb",
    use: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """One gene's residuals against its fitted values or a covariate, with their local means.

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
    use
        Where the counts or values are, if they have moved since the fit.
    ax
        The axes to draw into.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=300, n_genes=50, n_groups=3, rng=0)
    >>> scp.pp.fit_nb(adata)
    >>> ax = scp.pl.residuals(adata, "gene_7", against="group")
    """
    table = (
        _count_model(adata, gene, use)[0]
        if model == "nb"
        else _linear_model(adata, gene, model, use)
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
    else:
        codes, names = pd.factorize(x, sort=True)
        dots(ax, codes + np.random.default_rng(0).uniform(-0.3, 0.3, len(codes)), y, GREY)
        positions = np.arange(len(names))
        ax.hlines(
            y.groupby(codes).mean(), positions - 0.4, positions + 0.4, color=ORANGE, label="mean"
        )
        ax.set_xticks(
            positions, [str(name) for name in names], rotation=45, ha="right", parse_math=False
        )
    legend(ax)
    return ax
