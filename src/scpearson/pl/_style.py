"""What the plots share."""

from collections.abc import Iterable
from typing import Any, TypeVar

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection

from .._anndata import arguments
from .._kernels.compilation import Array

Drawn = TypeVar("Drawn")

GREY, BLUE, ORANGE = "#9a9a9a", "#0072b2", "#d55e00"


def new_axes(ax: Axes | None, x_label: str, y_label: str, title: str = "") -> Axes:
    """Labels may be users' text, so a `$` in them is no mathematics."""
    ax = plt.subplots(figsize=(5.5, 4), layout="constrained")[1] if ax is None else ax
    ax.set_xlabel(x_label, parse_math=False)
    ax.set_ylabel(y_label, parse_math=False)
    ax.set_title(title, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def dots(ax: Axes, x: Any, y: Any, color: str, n_total: int = 0, **keywords: Any) -> None:
    size = np.clip(12_000 / max(n_total, len(x), 1), 3, 30)
    ax.scatter(x, y, s=size, color=color, alpha=0.7, linewidths=0, rasterized=True, **keywords)


def legend(ax: Axes) -> None:
    box = ax.legend(frameon=False, fontsize="small", loc="best")
    plt.setp(box.get_texts(), parse_math=False)
    for handle in box.legend_handles:
        if hasattr(handle, "set_sizes"):
            handle.set_sizes([25])  # type: ignore[union-attr]


def _occupied(ax: Axes, points: Array) -> Array:
    """`points` and all dots of the axes, thinned to one in every few pixels to save time."""
    drawn = [each.get_offsets() for each in ax.collections if isinstance(each, PathCollection)]
    points = np.vstack([points, *map(np.asarray, drawn)])
    pixels = ax.transData.transform(points)
    visible = np.isfinite(pixels).all(axis=1)
    return points[visible][np.unique(pixels[visible] // 4, axis=0, return_index=True)[1]]


def label_points(ax: Axes, x: Any, y: Any, names: Iterable[Any]) -> None:
    """Ring and name points, clear of the dots and of each other. Earlier names get the best places.

    Call it last, since the places depend on the limits and the size of the axes.
    """
    import textalloc

    if not (names := [str(name) for name in names]):
        return
    points = np.column_stack([x, y]).astype(float)
    ax.scatter(*points.T, s=14, facecolors="none", edgecolors="black", linewidths=0.5)
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())  # The labels' lines must not move the limits.
    obstacles = _occupied(ax, points)
    textalloc.allocate(
        ax,
        points[:, 0],
        points[:, 1],
        names,
        x_scatter=obstacles[:, 0],
        y_scatter=obstacles[:, 1],
        textsize=7,
        margin=0.008,
        max_distance=0.45,
        nbr_candidates=600,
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
