"""The eigenvalues of a PCA against those that noise alone would give."""

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .._anndata.embedding import DEFAULT_KEYS
from .._anndata.guards import public
from .._anndata.places import parse, read_record
from ._style import BLUE, GREY, ORANGE, finish, legend, new_axes, plain_numbers


def _verdict(n_signal: int, n_comps: int) -> str:
    if n_signal >= n_comps:
        return (
            f"Components above the noise: all {n_comps}\n"
            "The signal may go on: raise n_comps to see where it ends"
        )
    return f"Components above the noise: {n_signal} of {n_comps}"


@public
def spectrum(
    adata: AnnData, *, key: str = "pca", ax: Axes | None = None, show: bool | None = None
) -> Axes:
    """The variance of each principal component, against the most that noise alone would give.

    This answers "how many PCs?". The components above the noise edge are marked, and their number
    is ``uns["pca"]["n_signal"]``. If all are above it, there may be more beyond ``n_comps``.

    Parameters
    ----------
    adata
        After :func:`~scpearson.pp.pca` or :func:`~scpearson.pp.recipe`.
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
    ax = new_axes(ax, "Principal component", "Variance", _verdict(n_signal, len(variance)))
    # A component beyond the rank of the data has a variance of rounding error.
    shown, is_signal = variance > 1e-10 * variance.max(), number <= n_signal
    for marked, color, label in ((is_signal, BLUE, "signal"), (~is_signal, GREY, "noise")):
        if (marked := marked & shown).any():
            ax.scatter(number[marked], variance[marked], s=18, color=color, label=label, zorder=2)
    edge = float(record["noise_edge"])
    ax.axhline(edge, color=ORANGE, linewidth=1, linestyle="--", label="noise edge", zorder=1)
    ax.set_yscale("log" if shown.any() else "linear")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    plain_numbers(ax)
    legend(ax)
    return finish(ax, show)
