"""Simulated counts with known parameters."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from ._anndata.arguments import gene_dispersions, number, require_room_for_layer, whole_number

__all__ = ["simulate"]

_ENTRIES_PER_DRAW = 2**20


def simulate(
    n_cells: int = 1000,
    n_genes: int = 2000,
    *,
    n_groups: int = 1,
    proportions: Sequence[float] | None = None,
    phi: Any = 0.1,
    depth: float = 2000,
    depth_spread: float = 0.4,
    marker_fraction: float = 0.05,
    log_fold_change: float = 1.0,
    with_means: bool = False,
    rng: Any = None,
) -> AnnData:
    """Negative-binomial counts, as float32 CSR, with their true parameters.

    The mean of a cell is ``obs["size_factor"]`` times the column of ``varm["rate"]`` that belongs
    to its ``obs["group"]``. The dispersion is ``var["phi"]``, and ``var["marker"]`` marks the genes
    that some group changes. Gene abundances are log-normal.

    Parameters
    ----------
    n_cells, n_genes
        The shape.
    n_groups
        The number of groups, of equal size.
    proportions
        The share of the cells in each group, in place of ``n_groups``.
    phi
        The dispersion, as a number or per gene. 0 is Poisson.
    depth, depth_spread
        The median size factor, and the standard deviation of its logarithm.
    marker_fraction, log_fold_change
        The share of genes that each group changes, and the standard deviation of the natural
        logarithm of those changes.
    with_means
        Also store the true means, in the dense ``layers["mean"]``.
    rng
        A seed or a NumPy generator.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=200, n_genes=100, proportions=[0.95, 0.05], rng=0)
    >>> adata.obs["group"].value_counts().tolist()
    [190, 10]
    """
    shape = whole_number(n_cells, "n_cells", 1), whole_number(n_genes, "n_genes", 1)
    shares = np.ones(whole_number(n_groups, "n_groups", 1))
    if proportions is not None:
        shares = np.array([number(share, "proportions", 0, np.inf, "()") for share in proportions])
    if n_groups not in (1, len(shares)):
        raise ValueError(f"There are {len(shares)} `proportions` for {n_groups} groups.")
    if with_means:
        require_room_for_layer(shape, np.float64, "Leave out `with_means`.")
    adata = AnnData(
        obs=pd.DataFrame(index=[f"cell_{index}" for index in range(n_cells)]),
        var=pd.DataFrame(index=[f"gene_{index}" for index in range(n_genes)]),
    )
    phi, rng = gene_dispersions(adata, "phi", phi), np.random.default_rng(rng)
    edges = np.cumsum(shares) / shares.sum() * n_cells
    group = rng.permutation(np.searchsorted(edges, np.arange(n_cells) + 0.5))
    spread = number(depth_spread, "depth_spread", 0, 10)
    size = number(depth, "depth", 0, 1e12, "(]") * rng.lognormal(0, spread, n_cells)
    marker_fraction = number(marker_fraction, "marker_fraction", 0, 1) * (len(shares) > 1)
    changed = rng.random((len(shares), n_genes)) < marker_fraction
    base, change = rng.lognormal(0, 1.5, n_genes), number(log_fold_change, "log_fold_change", 0, 10)
    rates = base / base.sum() * rng.lognormal(0, change * changed)

    blocks, step = [], _ENTRIES_PER_DRAW // n_genes + 1
    theta = 1 / np.maximum(phi, 1e-300)
    for start in range(0, n_cells, step):
        means = size[start : start + step, None] * rates[group[start : start + step]]
        counts = rng.poisson(means * (rng.standard_gamma(theta, means.shape) / theta))
        blocks.append(sparse.csr_matrix(counts.astype(np.float32)))
    adata.X = sparse.vstack(blocks, format="csr")
    adata.obs["group"] = pd.Categorical.from_codes(
        group, [f"group_{index}" for index in range(len(shares))]
    )
    adata.obs["size_factor"] = size
    adata.var["phi"], adata.var["marker"], adata.varm["rate"] = phi, changed.any(axis=0), rates.T
    if with_means:
        adata.layers["mean"] = size[:, None] * rates[group]
    return adata
