"""The sets of points that a split's genes are fitted on, from a few nodes up to the cells.

Nodes are exact only while η changes little across them, so a gene with a steep coefficient moves
on to a finer grid.
"""

from dataclasses import dataclass

import numpy as np

from ..._kernels.compilation import Array
from ..._kernels.counts import DEPTH_NODES, add_column_moments
from ..._kernels.glm import Points
from ..._kernels.residuals import STEEP_SLOPE
from ..nodes import PROPORTIONAL_WIDTH, SLOPED_WIDTH, DepthNodes, place_nodes, to_weights
from .solver import Solver

# For so many nodes along a covariate, the range of η over which they are exact to about 1e-9.
_ETA_RANGES = {8: 1.0, 16: 4.0, 32: 9.0}


@dataclass(frozen=True)
class Cells:
    """Each cell as a point of its own, which is always exact."""

    points: Points
    cells: Array  # each point's row of the matrix

    def weigh(self, counts: Array, genes: Array) -> Array:
        """From rows `genes` of dense genes × all cells, to genes × points."""
        return (counts if len(genes) == len(counts) else counts[genes]).take(self.cells, axis=1)


class Nodes:
    """In each interval of depth, its nodes crossed with `n_across` nodes along one covariate."""

    def __init__(self, solver: Solver, cells: Array, depth: DepthNodes, n_across: int) -> None:
        self._shape = len(depth.group), n_across, DEPTH_NODES
        # The largest size of each coefficient of a covariate, and of the slope − 1.
        self.limits = np.full(int(solver.sloped), STEEP_SLOPE - 1)
        order = np.argsort(depth.interval, kind="stable")
        starts = np.searchsorted(depth.interval[order], np.arange(len(depth.group) + 1))
        self._cells, self._starts = cells[order].astype(np.uint32), starts.astype(np.uint64)
        self._positions = np.array([np.zeros(len(order)), depth.position[order]])
        if not len(solver.covariates):
            self.points = solver.at_nodes(depth)
            return
        position, values = place_nodes(solver.covariates[0], depth.interval, n_across)
        self._positions[0] = position[order]
        with np.errstate(divide="ignore"):
            self.limits = np.r_[_ETA_RANGES[n_across] / np.ptp(values, axis=1).max(), self.limits]
        self.points = solver.points(
            depth.group.repeat(n_across),
            values.reshape(1, -1),
            depth.log_size.repeat(n_across, axis=0),
            self.weigh(np.ones((1, cells.max() + 1)), np.arange(1)).reshape(-1, DEPTH_NODES),
        )

    def weigh(self, counts: Array, genes: Array) -> Array:
        """From rows `genes` of dense genes × all cells, to genes × points."""
        moments = np.zeros((len(genes), *self._shape))
        add_column_moments(counts, genes, self._cells, self._starts, self._positions, moments)
        weights = to_weights(to_weights(moments).swapaxes(2, 3)).swapaxes(2, 3)
        return np.ascontiguousarray(weights.reshape(len(genes), -1))

    def are_exact_for(self, coefficients: Array) -> Array:
        """A mask of the rows of genes × columns."""
        own = coefficients[:, coefficients.shape[1] - len(self.limits) :]
        return (np.abs(own) <= self.limits).all(axis=1)


def depth_nodes(solver: Solver) -> DepthNodes | None:
    """None if there are too many covariates for nodes."""
    if len(solver.covariates) > 1:
        return None
    width = SLOPED_WIDTH if solver.sloped else PROPORTIONAL_WIDTH
    return DepthNodes(solver.log_size, solver.group, width)


def node_grids(solver: Solver, cells: Array, depth: DepthNodes | None) -> list[Nodes]:
    """From coarse to fine. Those along a covariate must at least halve the points."""
    if depth is None:
        return []
    if not len(solver.covariates):
        return [Nodes(solver, cells, depth, 1)]
    worthwhile = (n for n in _ETA_RANGES if 2 * n * depth.log_size.size <= len(cells))
    return [Nodes(solver, cells, depth, n_across) for n_across in worthwhile]


def cell_grid(solver: Solver, cells: Array) -> Cells:
    order = np.argsort(solver.group, kind="stable")
    group, covariates = solver.group[order], solver.covariates[:, order]
    points = solver.points(
        group, covariates, solver.log_size[order, None], np.ones((len(order), 1))
    )
    return Cells(points, cells[order])
