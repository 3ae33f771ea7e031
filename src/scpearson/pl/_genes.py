"""Plots with a point for each gene or component."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from .._analyses.residuals import Layout, pearson_residuals
from .._anndata import arguments
from .._anndata.embedding import DEFAULT_KEYS
from .._anndata.entries import expression_features, gene_labels
from .._anndata.guards import public
from .._anndata.places import Place, annotations, in_memory, parse, read, read_record, suggest
from .._anndata.schema import load_fields, load_fit, load_regression, load_settings
from .._anndata.writing import listed
from .._blocks.parts import Block
from .._kernels.compilation import Array
from .._models.design import Design, LeastSquares, variance_of
from .._models.model import Model, Status
from . import _style as style
from ._style import BLUE, GREY, ORANGE, PALE_BLUE

_ROWS_AT_ONCE = 256


def _remarks(record: dict[str, Any]) -> list[str]:
    remarks, clip = [], np.max(record.get("clip", np.inf))
    if np.isfinite(clip):
        remarks.append(f"residuals clipped at ±{clip:.0f}" if clip >= 10 else f"clip ±{clip:.2g}")
    if record.get("batch"):
        remarks.append(f"fitted within each {style.without_container(record['batch'])}")
    if record.get("regress_out"):
        remarks.append(f"{style.without_container(record['regress_out'])} regressed out")
    return remarks


def _stored_variances(adata: AnnData, fit_id: str | None) -> dict[str, str]:
    """The var column of each result of that fit, by key. scanpy's selection has no `fit_id`."""
    columns = {key: f"{key}_residual_variances" for key in listed(adata, "selection")}
    columns |= {key: f"{key}_variance" for key in listed(adata, "residuals")}
    columns["hvg"] = "residual_variances"
    return {
        key: columns[key]
        for key in sorted(columns, key=lambda key: (key != "hvg", key != "pearson_residuals"))
        if read_record(adata, key).get("fit_id") == fit_id and columns[key] in adata.var.columns
    }


def _computed_variances(adata: AnnData, use: Any) -> Array:
    fitted = load_fit(adata, use, None, reuse_model=True)
    genes = fitted.covered(np.arange(adata.n_vars), adata.var_names, strict=False)
    counts, model, _ = fitted.select(genes)
    rss = pearson_residuals(counts, model, None, lazy=False).rss
    return Layout(genes, adata.n_vars, float).spread(variance_of(rss, model.df_resid(counts)[0]))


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
    The title says which. The named genes are those that the selection ranked first, which need not
    be the highest in the plot, above all with ``statistic="deviance"``.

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
    has_model = "nb" in adata.uns or not _stored_variances(adata, None)
    settings = load_settings(adata) if has_model else {}
    columns = _stored_variances(adata, settings.get("fit_id"))
    key = "hvg" if key == "highly_variable" else key or next(iter(columns), "")
    if key and key not in columns:
        raise ValueError(
            f"{key!r} names no gene selection or residuals of the stored model. "
            f"{suggest(key, columns)} Run that step again, or leave out `key`."
        )
    var, record, column = annotations(adata, "var"), read_record(adata, key), columns.get(key, "")
    variance = var[column].to_numpy(float) if key else _computed_variances(adata, use)
    names, flag = gene_labels(adata, gene_symbols), "highly_variable" if key == "hvg" else key
    if key == "hvg" or key in listed(adata, "selection"):
        mean = var[column.removesuffix("residual_variances") + "means"].to_numpy(float)
        selected, of = var[flag].eq(True).to_numpy(bool, na_value=False), "of gene selection"
    else:
        mean = var["nb_total"].to_numpy() / settings["n_obs"]
        selected, of = np.zeros(len(var), bool), "Σr² / df"
    ranking = var.reindex(columns=[f"{flag}_rank", f"{flag}_nbatches"]).to_numpy(float).T
    order = np.lexsort([-variance, ranking[0], -ranking[1]])
    shown = (mean > 0) & (variance > 0) & (selected | expression_features(adata))

    model = style.describe_model(adata, settings) if settings else "No scpearson model is stored"
    source = ", ".join([f"var[{column!r}]" if key else "computed for this plot", *_remarks(record)])
    ax = style.new_axes(ax, "Mean count", f"Residual variance ({of})", f"{model}\n{source}")
    ax.set(xscale="log", yscale="log")
    ax.axhline(1, color="black", linewidth=0.6, linestyle="--")
    chosen = "selected by deviance" if record.get("statistic") == "deviance" else "selected"
    for genes, color, name in (
        (shown & ~selected, GREY, "other genes"),
        (shown & selected, BLUE, chosen),
    ):
        label = f"{name} ({genes.sum():,})"
        style.dots(ax, mean[genes], variance[genes], color, int(shown.sum()), label=label)
    if selected.any():
        style.legend(ax)
    candidates = shown & selected if selected.any() else shown
    top = order[candidates[order]][:n_labels]
    if len(top):
        bottom, ceiling = ax.get_ylim()
        ax.set_ylim(top=ceiling * (ceiling / bottom) ** 0.22)  # room for the names
    style.plain_numbers(ax)
    style.label_points(ax, mean[top], variance[top], names[top])
    return style.finish(ax, show)


def _fitted_mean(model: Model, split: int) -> Array:
    """Over the cells of one split, whose own totals are not stored."""
    in_split, total = model.split == split, np.zeros(model.n_genes)
    for start in np.unique(np.flatnonzero(in_split) // _ROWS_AT_ONCE) * _ROWS_AT_ONCE:
        rows = slice(start, min(start + _ROWS_AT_ONCE, len(in_split)))
        block = model.parameters(Block(rows, ()))
        weights = np.bincount(block.mean_row, block.scale * in_split[rows], len(block.means))
        total += weights[weights > 0] @ block.means[weights > 0]
    return total / max(in_split.sum(), 1)


@public
def dispersion(
    adata: AnnData,
    *,
    split: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """Each gene's own estimate of φ = 1/θ, and the φ that the model uses, against its mean count.

    An estimated trend should run through the genes' own estimates. A fixed value, such as the
    default θ = 100, stands for technical noise alone. Biology adds to that, so it should lie at or
    below the lowest estimates of the abundant genes. Those of rare genes say little.

    The estimates are the stored ``nb_phi_raw``. A fit that made none, such as the default one,
    shows only its own φ, and ``fit_nb(method="glm")`` makes them. For a split, the mean count is
    the fitted one. The axis is linear close to zero, so that Poisson genes (φ = 0) show.

    Parameters
    ----------
    adata
        With a model from :func:`~scpearson.pp.fit_nb` or :func:`~scpearson.pp.recipe`.
    split
        For a model with ``split_by``: the sample to show. The first by default.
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
    mean = annotations(adata, "var")["nb_total"].to_numpy() / settings["n_obs"]
    if len(names) > 1:
        mean = _fitted_mean(load_regression(adata, settings), index)
    shown = (fields["status"][index] < Status.few_cells) & (mean > 0) & expression_features(adata)
    used, label = fields["phi"][index, shown], "used by the model"
    if len(distinct := np.unique(used)) == 1:
        label += f": θ = {1 / distinct[0]:.4g}" if distinct[0] else ": Poisson"

    title = style.describe_model(adata, settings) + (f"\n{names[index]}" if names else "")
    ax = style.new_axes(ax, "Mean count", "Dispersion φ = 1/θ", title)
    ax.set_xscale("log")
    ax.set_yscale("symlog", linthresh=1e-3, linscale=0.5)
    if "phi_raw" in fields and np.isfinite(own := fields["phi_raw"][index, shown]).any():
        style.dots(ax, mean[shown], own, GREY, label="each gene's own estimate")
    style.dots(ax, mean[shown], used, ORANGE, label=label)
    ax.set_ylim(-2e-4, max(1, ax.get_ylim()[1]))
    style.plain_numbers(ax)
    style.legend(ax)
    return style.finish(ax, show)


def _explained(scores: Array, column: pd.Series) -> Array:
    """R² of each component: on the groups of a label or a few whole numbers, or else on a line."""
    known = column.notna().to_numpy() & scores.any(axis=1)
    column, centred = column[known], scores[known] - scores[known].mean(axis=0, dtype=float)
    if column.dtype.kind == "f" or (column.dtype.kind in "iu" and column.nunique() > 200):
        design = Design.intercept(len(column)).hstack(Design.of(column.to_numpy(float)[:, None]))
    else:
        design = Design.indicators(pd.factorize(column)[0])
    fitted = LeastSquares(design, np.ones(len(column))).coordinates(design.matrix.T @ centred)
    return (fitted**2).sum(axis=0) / np.maximum((centred**2).sum(axis=0), 1e-300)


@public
def spectrum(
    adata: AnnData,
    *,
    by: Any = None,
    key: str = "pca",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes:
    """The variance of each principal component, against the most that noise alone would give.

    This answers "how many PCs?". The components above the noise edge are marked, and their number
    is ``uns["pca"]["n_signal"]``. If all are above it, there may be more beyond ``n_comps``.

    Parameters
    ----------
    adata
        After :func:`~scpearson.pp.pca` or :func:`~scpearson.pp.recipe`.
    by
        An obs column, such as the sample. Bars show the share of each component's scores that it
        explains: by the means of its groups, or for a continuous column by a straight line.
    key
        The name that you gave to :func:`~scpearson.pp.pca` as ``out``, if any.
    ax
        The axes to draw into.
    show
        ``True`` shows the figure. The axes are returned either way.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=500, n_genes=1000, n_groups=4, phi=0.01, rng=0)
    >>> scp.pp.recipe(adata)
    >>> scp.pl.spectrum(adata).get_title()
    'Components above the noise: 3 of 50'
    """
    key = parse(key, "key", ("obsm",)).key
    key = "pca" if key in DEFAULT_KEYS else key
    record = read_record(adata, key)
    if not {"variance", "noise_edge", "n_signal"} <= set(record):
        cause = (
            f"The PCA in `uns[{key!r}]` has no noise edge: scanpy or an older scpearson made it."
            if "variance" in record
            else f"There is no PCA in `uns[{key!r}]`."
        )
        out = "" if key == "pca" else f", out={key!r}"
        raise ValueError(f"{cause} Run `scp.pp.pca(adata{out})`.")
    variance, n_signal = np.asarray(record["variance"], float), int(record["n_signal"])
    number = np.arange(1, len(variance) + 1)
    title = f"Components above the noise: {n_signal} of {len(variance)}"
    if n_signal >= len(variance):
        title += "\nThe signal may go on: raise n_comps to see where it ends"
    ax = style.new_axes(ax, "Principal component", "Variance", title)
    # A component beyond the rank of the data has a variance of rounding error.
    shown, is_signal = variance > 1e-10 * variance.max(), number <= n_signal
    for marked, color, label in ((is_signal, BLUE, "signal"), (~is_signal, GREY, "noise")):
        if (marked := marked & shown).any():
            ax.scatter(number[marked], variance[marked], s=18, color=color, label=label, zorder=2)
    edge = float(record["noise_edge"])
    ax.axhline(edge, color=ORANGE, linewidth=1, linestyle="--", label="noise edge", zorder=1)
    ax.set(xscale="linear", yscale="log" if shown.any() else "linear")
    ax.locator_params("x", integer=True, steps=[1, 2, 5, 10])
    if by is not None:
        column = arguments.vector(adata, by, "by", "obs")
        name = key if key != "pca" else "X_pca" if "X_pca" in adata.obsm else "pca"
        shares = _explained(np.asarray(in_memory(read(adata, Place("obsm", name)))), column)
        bars: Any = ax.twinx()
        bars.bar(number, shares, color=PALE_BLUE)
        bars.set_ylabel(
            f"Share explained by {style.without_container(column.name)}", parse_math=False
        )
        bars.set(ylim=(0, 1), zorder=ax.get_zorder() - 1)
        ax.patch.set_visible(False)
    style.plain_numbers(ax)
    style.legend(ax)
    return style.finish(ax, show)
