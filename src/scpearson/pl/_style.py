"""What the plots share."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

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
