"""What the plots share."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import matplotlib.pyplot as plt
import numpy as np
from anndata import AnnData
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection

from .._anndata import arguments

Drawn = TypeVar("Drawn")

GREY, BLUE, PALE_BLUE, ORANGE = "#9a9a9a", "#0072b2", "#cce3f0", "#d55e00"
COLORS = BLUE, ORANGE, "#009e73", "#cc79a7"  # distinct to the colour-blind too
_SHORT = ticker.EngFormatter(sep="")
_METHODS = {
    "analytic": "Analytic model",
    "glm": "GLM",
    "sct_v1": "SCTransform v1",
    "sct_v2": "SCTransform v2",
    "supplied": "Supplied model",
    "pydeseq2": "PyDESeq2 model",
}


def without_container(source: Any) -> str:
    return re.sub(r"\bobs\.", "", str(source))


def describe_model(adata: AnnData, settings: dict[str, Any]) -> str:
    parts = [_METHODS.get(settings["method"], settings["method"])]
    if settings["design"] not in ("", "~ 1", "array"):
        parts[0] += f" {without_container(settings['design'])}"
    if settings["split_by"]:
        parts.append(f"split by {without_container(settings['split_by'])}")
    if (amplifications := np.unique(settings["amplification"])).max() > 1:
        parts.append("amplification " + " or ".join(map("{:g}".format, amplifications)))
    if adata.n_obs < settings["n_obs"]:
        parts.append(f"fitted before subsetting ({settings['n_obs']:,} cells)")
    return ", ".join(parts)


def new_axes(
    ax: Axes | None, x_label: str, y_label: str, title: str = "", *, ticks: Sequence[str] = ()
) -> Axes:
    """Labels may be users' text, so a `$` in them is not mathematics. `ticks` get room."""
    longest = min(max(map(len, ticks), default=0), 60)
    size = np.clip(2.5 + 0.45 * len(ticks), 6, 18), 4.2 + 0.04 * longest
    ax = plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax
    ax.set_xlabel(x_label, parse_math=False)
    ax.set_ylabel(y_label, parse_math=False)
    title = "\n".join(textwrap.fill(line, 60) for line in title.splitlines())
    ax.set_title(title, parse_math=False, fontsize="medium")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def dots(ax: Axes, x: Any, y: Any, color: str, n_total: int = 0, **keywords: Any) -> None:
    size = np.clip(12_000 / max(n_total, len(x), 1), 3, 30)
    ax.scatter(x, y, s=size, color=color, alpha=0.7, linewidths=0, rasterized=True, **keywords)


def name_ticks(ax: Axes, names: Iterable[Any]) -> None:
    """At 0, 1, 2 and so on."""
    names = [str(name) for name in names]
    ax.set_xticks(range(len(names)), names, parse_math=False)
    if len(names) * max(map(len, names), default=0) > 36:
        plt.setp(ax.get_xticklabels(), rotation=45, ha="right", rotation_mode="anchor", size=8)
    ax.set_xlim(-0.6, len(names) - 0.4)


def plain_numbers(ax: Axes) -> None:
    """0.1, 1 and 10k on logarithmic axes in place of powers, and enough on a short range."""
    for axis in (ax.xaxis, ax.yaxis):
        low, high = axis.get_view_interval()
        if axis.get_scale() == "log" and high < 100 * low:
            is_short = high < 4 * low
            axis.set_major_locator(
                ticker.MaxNLocator(5) if is_short else ticker.LogLocator(subs=(1, 2, 5))
            )
        if axis.get_scale() != "linear":
            axis.set_major_formatter(lambda x, _: _SHORT(x) if x >= 1e4 else f"{x:,g}")
            axis.set_minor_locator(ticker.NullLocator())


def legend(ax: Axes, *, outside: bool = False) -> None:
    """`outside` is for axes that dots may fill, where a key would pass for data."""
    # Asking for "best" by name keeps matplotlib from warning that it is slow.
    place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if outside else {"loc": "best"}
    box = ax.legend(frameon=False, fontsize="small", **place)
    plt.setp(box.get_texts(), parse_math=False)
    plt.setp([each for each in box.legend_handles if isinstance(each, PathCollection)], sizes=[25])


class _InWholeFigure:
    """Axes that name their outermost figure, since textalloc cannot work with a subfigure."""

    def __init__(self, ax: Axes) -> None:
        self.ax, self.get_figure = ax, lambda: ax.figure.canvas.figure

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ax, name)


def label_points(ax: Axes, x: Any, y: Any, names: Iterable[Any]) -> None:
    """Ring and name points, clear of the dots and of each other where there is room.

    Call it last, since the places depend on the limits and the size of the axes.
    """
    import textalloc

    if not (names := [str(name) for name in names]):
        return
    points = np.column_stack([x, y]).astype(float)
    ax.scatter(x, y, s=14, facecolors="none", edgecolors="black", linewidths=0.5)
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())  # The labels' lines must not move the limits.
    # A label far below its point would draw its line through all the other points.
    to_axes = ax.transScale + ax.transLimits
    lowest = max(to_axes.transform(points)[:, 1].min() - 0.12, 0)
    bottom = to_axes.inverted().transform([0, lowest])[1]
    drawn = [each.get_offsets() for each in ax.collections if isinstance(each, PathCollection)]
    others = np.vstack([np.asarray(each) for each in drawn])
    others = others[others[:, 1] >= bottom]
    # One dot in every few pixels is enough, and saves time.
    thinned = np.unique(ax.transData.transform(others) // 4, axis=0, return_index=True)[1]
    obstacles = np.vstack([points, others[thinned]])
    allocate: Any = textalloc.allocate  # Its annotations refuse its own defaults.
    allocate(
        _InWholeFigure(ax),
        *points.T,
        names,
        x_scatter=obstacles[:, 0],
        y_scatter=obstacles[:, 1],
        scatter_sizes=np.where(np.arange(len(obstacles)) < len(points), 2, 0) * ax.figure.dpi / 72,
        ylims=(bottom, ax.get_ylim()[1]),
        textsize=7,
        margin=0.004,
        min_distance=0.02,
        max_distance=0.45,
        nbr_candidates=400,
        linecolor="black",
        linewidth=0.4,
        avoid_label_lines_overlap=True,
        avoid_crossing_label_lines=True,
        plot_kwargs={"zorder": 2},
        va="center",
        parse_math=False,
    )


def finish(result: Drawn, show: bool | None) -> Drawn:
    """scanpy's `show`. Unlike there, the default never blocks, and the axes always come back."""
    if show is not None and arguments.flag(show, "show"):
        plt.show()
    return result
