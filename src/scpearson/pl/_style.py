"""What the plots share."""

import textwrap
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.ticker import LogFormatter, StrMethodFormatter

from .._anndata import arguments
from .._kernels.compilation import Array

Drawn = TypeVar("Drawn")

GREY, BLUE, PALE_BLUE, ORANGE = "#9a9a9a", "#0072b2", "#cce3f0", "#d55e00"
COLORS = BLUE, ORANGE, "#009e73", "#cc79a7"  # distinct to the colour-blind too
_LABEL_ORDERS = None, 0, 1, 2, 3, 4  # as given, and then the seeds of shuffles
_MAX_LABELS_TO_REORDER = 30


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
    style: dict[str, Any] = {
        "rotation": 45,
        "ha": "right",
        "rotation_mode": "anchor",
        "fontsize": "small",
    }
    fits_level = len(names) * max(map(len, names), default=0) <= 36
    ax.set_xticks(range(len(names)), names, parse_math=False, **({} if fits_level else style))
    ax.set_xlim(-0.6, len(names) - 0.4)


class _PlainMinorTicks(LogFormatter):
    """Labels the ticks that matplotlib would, as 0.3 in place of 3e-01."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:,.10g}" if super().__call__(x, pos) else ""


def plain_numbers(ax: Axes) -> None:
    """0.1, 1 and 10 on logarithmic axes, in place of powers."""
    for axis in (ax.xaxis, ax.yaxis):
        if axis.get_scale() != "linear":
            axis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
        if axis.get_scale() == "log":
            decades = 1 if axis is ax.xaxis else 2  # over which labels between powers have room
            axis.set_minor_formatter(_PlainMinorTicks(minor_thresholds=(decades, 0.4)))


def legend(ax: Axes, *, outside: bool = False) -> None:
    """`outside` is for axes that dots may fill, where a key would pass for data."""
    # Asking for "best" by name keeps matplotlib from warning that it is slow.
    place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if outside else {"loc": "best"}
    box = ax.legend(frameon=False, fontsize="small", **place)
    plt.setp(box.get_texts(), parse_math=False)
    for handle in box.legend_handles:
        if hasattr(handle, "set_sizes"):
            handle.set_sizes([25])  # type: ignore[union-attr]


def _occupied(ax: Axes) -> Array:
    """All dots of the axes, thinned to one in every few pixels to save time."""
    drawn = [each.get_offsets() for each in ax.collections if isinstance(each, PathCollection)]
    points = np.vstack([np.asarray(each) for each in drawn])
    pixels = ax.transData.transform(points)
    visible = np.isfinite(pixels).all(axis=1)
    return points[visible][np.unique(pixels[visible] // 4, axis=0, return_index=True)[1]]


def _guide_lines(ax: Axes) -> list[Array]:
    """In data coordinates. Long curves are left out, since each segment costs time."""
    to_data = ax.transData.inverted()
    pixels = (line.get_transform().transform(line.get_xydata()) for line in ax.lines)
    return [to_data.transform(each) for each in pixels if 1 < len(each) <= 30]


def label_points(ax: Axes, x: Any, y: Any, names: Iterable[Any]) -> None:
    """Ring and name points, clear of the dots, the lines and each other.

    Call it last, since the places depend on the limits and the size of the axes.
    """
    import textalloc

    if not (names := [str(name) for name in names]):
        return
    points = np.column_stack([x, y]).astype(float)
    ax.scatter(x, y, s=14, facecolors="none", edgecolors="black", linewidths=0.5)
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())  # The labels' lines must not move the limits.
    guides = _guide_lines(ax)
    # A label far below its point would draw its line through all the other points.
    lowest = (ax.transScale + ax.transLimits).transform(points)[:, 1].min() - 0.12
    bottom = (ax.transScale + ax.transLimits).inverted().transform([0, max(lowest, 0)])[1]
    others = _occupied(ax)
    obstacles = np.vstack([points, others[others[:, 1] >= bottom]])
    untyped: Any = textalloc.allocate  # Its annotations refuse its own defaults.
    allocate = partial(
        untyped,
        ax,
        points[:, 0],
        points[:, 1],
        names,
        x_scatter=obstacles[:, 0],
        y_scatter=obstacles[:, 1],
        scatter_sizes=np.where(np.arange(len(obstacles)) < len(points), 2, 0) * ax.figure.dpi / 72,
        x_lines=[each[:, 0] for each in guides] or None,
        y_lines=[each[:, 1] for each in guides] or None,
        xlims=ax.get_xlim(),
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
    # Placing is greedy, so an early label can shut a later point in. Another order may not.
    for order in _LABEL_ORDERS if 1 < len(names) <= _MAX_LABELS_TO_REORDER else ():
        *_, texts, lines = allocate(priority_strategy=order, draw_all=False)
        if None not in texts:
            return
        for artist in filter(None, [*texts, *lines]):
            artist.remove()
    allocate(draw_all=True)


def finish(result: Drawn, show: bool | None) -> Drawn:
    """scanpy's `show`. Unlike there, the default never blocks, and the axes always come back."""
    if show is not None and arguments.flag(show, "show"):
        plt.show()
    return result
