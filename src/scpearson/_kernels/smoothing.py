"""Smoothers over sorted values."""

import numpy as np

from .compilation import Array, kernel
from .elementary import exp
from .products import dot


@kernel
def running_median(values: Array, weights: Array) -> Array:
    """The weighted median of each full window; `weights` go with the places in the window."""
    width = len(weights)
    half = weights.sum() / 2
    members = np.zeros(width, np.uint32)  # the window's members, in order of value
    medians = np.empty(len(values) - width + 1)
    for last in range(len(values)):
        # The new value takes the slot of the one that leaves, and moves to its place from there.
        slot = last
        if last >= width:
            slot = 0
            for index in range(width):
                slot += index * (members[index] == last - width)
        while slot > 0 and values[members[slot - 1]] > values[last]:
            members[slot] = members[slot - 1]
            slot -= 1
        while slot < min(last, width - 1) and values[members[slot + 1]] < values[last]:
            members[slot] = members[slot + 1]
            slot += 1
        members[slot] = last
        first = last - width + 1
        if first >= 0:
            reached = 0.0
            for member in members:
                reached += weights[np.uint64(member - first)]
                if reached >= half:
                    medians[first] = values[member]
                    break
    return medians


@kernel
def gaussian_sums(x: Array, columns: Array, at: Array, starts: Array, stops: Array) -> Array:
    """Σ exp(−(x − at)²/2) · column, over x[start:stop], as columns × points of `at`.

    `x` is sorted, `columns` is columns × len(x), and `starts` and `stops` go with `at`.
    """
    sums = np.empty((len(columns), len(at)))
    work = np.empty(len(x))
    for point in range(len(at)):
        near = x[starts[point] : stops[point]]
        weights = work[: len(near)]
        for index in range(len(near)):
            weights[index] = exp(-0.5 * (near[index] - at[point]) ** 2)
        for column in range(len(columns)):
            sums[column, point] = dot(weights, columns[column, starts[point] :])
    return sums
