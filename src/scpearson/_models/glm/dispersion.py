"""Dispersions shared between genes: a trend over abundance, and one value for all."""

from collections.abc import Callable

import numpy as np

from ..._kernels.compilation import Array
from ..._kernels.glm import SMALLEST_PHI
from ..._kernels.smoothing import running_median


def dispersion_trend(abundance: Array, phi: Array, window: float, at: Array) -> Array:
    """The running weighted median of `phi`, over a `window` share of the genes or at least 101."""
    reach = min(max(int(window * len(phi)) // 2, 50), (len(phi) - 1) // 2)
    order = np.lexsort((phi, abundance))
    weights = np.exp(-0.5 * (3 * np.arange(-reach, reach + 1) / max(reach, 1)) ** 2)
    medians = np.pad(running_median(phi[order], weights), reach, mode="edge")
    # Genes of equal abundance get one value, whatever their order.
    levels, level = np.unique(abundance[order], return_inverse=True)
    return np.interp(at, levels, np.bincount(level, medians) / np.bincount(level))


def common_dispersion(total_score: Callable[[Array, Array], Array], upper: Array) -> Array:
    """For each split, the root of `total_score(phi, splits)` below `upper`, or 0."""
    from scipy.optimize.elementwise import find_root

    splits, phi = np.arange(len(upper)), np.zeros(len(upper))
    rising = splits[total_score(np.full(len(upper), SMALLEST_PHI), splits) > 0]

    def balance(log_phi: Array, splits: Array) -> Array:
        # arcsinh brings a score that spans many orders of magnitude close to a straight line.
        return np.arcsinh(total_score(np.exp(log_phi), splits.astype(int)) * np.exp(log_phi))

    if len(rising):
        bracket = np.log(SMALLEST_PHI), np.log(2 * upper[rising] + 1)
        root = find_root(balance, bracket, args=(rising,), tolerances={"xatol": 1e-8})
        phi[rising] = np.where(root.success, np.exp(root.x), upper[rising])
    return phi
