"""A few weighted nodes that stand for many values in any sum of a smooth function.

If f is close to its Chebyshev interpolant, Σ f(xᵢ) ≈ Σⱼ wⱼ f(nodeⱼ), and the weights follow from
the moments Σ Tₖ(xᵢ). Moments add across blocks, so a sum over cells needs only one pass, however
often f changes.
"""

from functools import cache

import numpy as np
import pandas as pd
from numpy.polynomial import chebyshev

from .._kernels.compilation import Array
from .._kernels.counts import DEPTH_NODES, add_cell_moments

# The widths in ln(depth) over which the nodes are exact to about 1e-10.
PROPORTIONAL_WIDTH = 3.0  # for μ proportional to depth
SLOPED_WIDTH = 1.0  # for μ a power of depth


@cache
def chebyshev_rule(n_nodes: int) -> tuple[Array, Array]:
    """The nodes in [−1, 1], and the matrix that turns moments into their weights."""
    nodes = chebyshev.chebpts1(n_nodes)
    return nodes, np.linalg.inv(chebyshev.chebvander(nodes, n_nodes - 1))


def to_weights(moments: Array) -> Array:
    """From moments along the last axis to the weights of as many nodes."""
    n_nodes = moments.shape[-1]
    return (moments.reshape(-1, n_nodes) @ chebyshev_rule(n_nodes)[1]).reshape(moments.shape)


def _extremes(values: Array, codes: Array) -> tuple[Array, Array]:
    low, high = np.full(codes.max() + 1, np.inf), np.full(codes.max() + 1, -np.inf)
    np.minimum.at(low, codes, values)
    np.maximum.at(high, codes, values)
    return low, high


def place_nodes(values: Array, interval: Array, n_nodes: int) -> tuple[Array, Array]:
    """Each value's position in the range of its interval, and intervals × nodes over that range."""
    low, high = _extremes(values, interval)
    middle, radius = (low + high) / 2, (high - low) / 2
    position = np.clip((values - middle[interval]) / np.maximum(radius, 1e-14)[interval], -1, 1)
    return position, middle[:, None] + radius[:, None] * chebyshev_rule(n_nodes)[0]


class DepthNodes:
    """Each group's range of log depth, cut into intervals that have nodes of their own."""

    def __init__(self, log_size: Array, group: Array, width: float) -> None:
        group = group.astype(np.int64)
        low, high = _extremes(log_size, group)
        span = np.maximum(high - low, 1e-9) * (1 + 1e-9)
        cut = ((log_size - low[group]) * (np.ceil(span / width) / span)[group]).astype(np.int64)
        stride = cut.max() + 1
        interval, keys = pd.factorize(group * stride + cut, sort=True)
        self.interval = interval.astype(np.int32)  # per cell
        self.group = keys // stride  # per interval, ascending
        # Per cell, in [−1, 1]; and intervals × nodes, as are the weights.
        self.position, self.log_size = place_nodes(log_size, interval, DEPTH_NODES)
        moments = np.zeros(self.log_size.shape)
        add_cell_moments(self.interval, self.position, moments)
        self.weights = to_weights(moments)
