"""Running the GLM kernel over the genes of several splits, on a few nodes or on the cells.

Nodes are exact only while η changes little across them, so a gene with a steep coefficient moves
on to a finer grid.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..._blocks.passes import map_columns
from ..._blocks.resources import map_with_bar
from ..._kernels.compilation import Array
from ..._kernels.counts import DEPTH_NODES, add_column_moments
from ..._kernels.glm import CONVERGED, ESTIMATE_JOINTLY, Distribution, Points, Solution, fit_genes
from ..._kernels.residuals import STEEP_SLOPE
from ..design import Design
from ..method import FitData
from ..nodes import PROPORTIONAL_WIDTH, SLOPED_WIDTH, DepthNodes, place_nodes, to_weights
from .solver import Solver
from .sufficient import Request, collect

# For so many nodes along a covariate, the range of η over which they are exact to about 1e-9.
_ETA_RANGES = {8: 1.0, 16: 4.0, 32: 9.0}
# The counts at the nodes are collected for as many splits as fit in this memory, in at most so
# many passes. Beyond that, genes are read by column.
_NODE_BYTES, _NODE_BYTES_PER_SPLIT, _MAX_PASSES = 80e6, 3e6, 8
_GENES_PER_TASK = 1024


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


def _rows(solution: Solution, rows: Array) -> Solution:
    return Solution(*(field.take(rows, axis=0) for field in solution))


def _set_rows(solution: Solution, rows: Array, values: Solution) -> None:
    for field, own in zip(solution, values, strict=True):
        field[rows] = own


class _ColumnFit(NamedTuple):
    genes: Array
    solution: Solution
    grid: Array
    at_nodes: Array | None  # genes × the coarsest nodes, if a later fit will want them


class _Batch(NamedTuple):
    """Genes of one split. Their counts at the coarsest nodes are here, or else were collected."""

    split: int
    genes: Array
    at_nodes: Array | None


class SplitFit:
    """The fit in one split. Its arrays have a row for every gene, of which `genes` have counts."""

    def __init__(
        self,
        solver: Solver,
        cells: Array,
        genes: Array,
        depth: DepthNodes | None,
        distribution: Distribution,
    ) -> None:
        self.solver, self.cells, self.genes = solver, cells, genes
        self._distribution = distribution
        self.nodes = node_grids(solver, cells, depth)
        self.solution = solver.start(np.zeros(len(distribution.ranges)))
        # Each gene's place in `nodes`; one past the end means the cells themselves.
        self.grid = np.zeros(len(distribution.ranges), np.int8)

    @cached_property
    def _cell_grid(self) -> Cells:
        return cell_grid(self.solver, self.cells)

    def _grid(self, index: int) -> Nodes | Cells:
        return self.nodes[index] if index < len(self.nodes) else self._cell_grid

    def solve(self, index: int, counts: Array, genes: Array, task: int, fit: Solution) -> Array:
        """Update `fit` from the `counts` on one grid. Returns the grid that each gene needs."""
        distribution = self._distribution._replace(ranges=self._distribution.ranges[genes])
        fit_genes(self._grid(index).points, counts, distribution, task, fit)
        needed = np.full(len(genes), index, np.int8)
        if index < len(self.nodes) and len(self.nodes[index].limits):
            failed = fit.outcome != CONVERGED
            fit.coefficients[failed] = np.nan  # These start afresh, on the cells.
            if task == ESTIMATE_JOINTLY:
                fit.phi[failed] = 0
            for nodes in self.nodes[index:]:
                needed += ~nodes.are_exact_for(fit.coefficients)
        return needed

    def solve_columns(
        self, counts: Array, rows: Array, genes: Array, task: int, *, keep: bool
    ) -> _ColumnFit:
        """Fit `genes`, whose counts are those `rows` of dense genes × all cells.

        This may run in another process, so it returns its results for `record`.
        """
        solution, grid, at_nodes = _rows(self.solution, genes), self.grid[genes], None
        for index in range(len(self.nodes) + 1):
            if len(own := np.flatnonzero(grid == index)):
                fit, weighed = _rows(solution, own), self._grid(index).weigh(counts, rows[own])
                grid[own] = self.solve(index, weighed, genes[own], task, fit)
                _set_rows(solution, own, fit)
                at_nodes = weighed if keep and index == 0 else at_nodes
        return _ColumnFit(genes, solution, grid, at_nodes)

    def record(self, genes: Array, solution: Solution, grid: Array) -> None:
        _set_rows(self.solution, genes, solution)
        self.grid[genes] = grid


def _solve_columns(
    splits: list[SplitFit],
    wanted: Array,
    columns: Array,
    task: int,
    keep: bool,
    run: Array,
    counts: Array,
) -> list[_ColumnFit]:
    genes = columns[run]
    return [
        split.solve_columns(counts, np.flatnonzero(own), genes[own], task, keep=keep)
        for split, own in zip(splits, wanted[:, genes], strict=True)
    ]


class GLMFitter:
    """The regressions of some splits, refitted as often as the search for dispersions needs."""

    def __init__(
        self,
        data: FitData,
        solvers: dict[int, Solver],
        nodes: dict[int, DepthNodes | None],
        *,
        collected: bool,
    ) -> None:
        self._data = data
        every_gene = np.arange(data.shape[1])
        requests = {
            index: Request(data.cells[index], every_gene, nodes[index] if collected else None)
            for index in solvers
        }
        self._statistics = collect(data.counts, data.summary, requests)
        self.splits = {
            index: SplitFit(
                solver,
                data.cells[index],
                np.flatnonzero(data.summary.gene_totals[index]),
                nodes[index],
                self._statistics[index].distribution,
            )
            for index, solver in solvers.items()
        }
        # Once the counts at the coarsest nodes are at hand, only steep genes are read by column.
        self._batches = [
            _Batch(index, split.genes[start : start + _GENES_PER_TASK], None)
            for index, split in (self.splits.items() if collected else ())
            for start in range(0, len(split.genes), _GENES_PER_TASK)
        ]

    def solve(self, task: int, phi: Array, *, again: bool = False) -> None:
        """Fit at `phi`, our splits × genes, and then do `task`. `again`: more fits will follow."""
        for split, own in zip(self.splits.values(), phi, strict=True):
            split.solution.phi[:] = own
        counts = self._data.counts
        map_with_bar("Fitting", partial(self._solve_batch, task), self._batches, counts.n_threads)
        splits, wanted = list(self.splits.values()), np.zeros(phi.shape, bool)
        for split, own in zip(splits, wanted, strict=True):
            own[split.genes] = split.grid[split.genes] > 0 if self._batches else True
        columns = np.flatnonzero(wanted.any(axis=0))
        if not len(columns):
            return
        keep = again and not self._batches and self._has_room_for_nodes()
        n_stored = self._data.summary.detected[:, columns].sum(axis=0)
        for results in map_columns(
            "Fitting",
            partial(_solve_columns, splits, wanted, columns, task, keep),
            [(counts.matrix, counts.columns[columns])],
            counts.n_threads,
            n_stored if counts.matrix.is_sparse else None,
            sum(3 * len(split.nodes) + 1 for split in splits),  # A turn on nodes is short.
        ):
            for index, (genes, solution, grid, at_nodes) in zip(self.splits, results, strict=True):
                self.splits[index].record(genes, solution, grid)
                if at_nodes is not None:
                    self._batches.append(_Batch(index, genes, at_nodes))

    def _has_room_for_nodes(self) -> bool:
        size = sum(
            8 * len(split.genes) * len(split.nodes[0].points.n_cells) if split.nodes else np.inf
            for split in self.splits.values()
        )
        return bool(size <= 2 * _NODE_BYTES)  # Collecting needs that on two threads too.

    def _solve_batch(self, task: int, batch: _Batch) -> None:
        split = self.splits[batch.split]
        own = split.grid[batch.genes] == 0
        if len(genes := batch.genes[own]):
            collected, fit = self._statistics[batch.split], _rows(split.solution, genes)
            counts = collected.at_nodes(genes) if batch.at_nodes is None else batch.at_nodes[own]
            split.record(genes, fit, split.solve(0, counts, genes, task, fit))


def fitters(data: FitData, design: Design, *, sloped: bool) -> Iterator[partial[GLMFitter]]:
    """Makers of fitters that between them cover the splits with cells. Hold one at a time."""
    solvers = {
        index: Solver(design.take(cells), np.log(data.size_factors[cells]), sloped=sloped)
        for index, cells in enumerate(data.cells)
        if len(cells)
    }
    nodes = {index: depth_nodes(solver) for index, solver in solvers.items()}
    n_nodes = np.array([0 if each is None else each.log_size.size for each in nodes.values()])
    if n_nodes.sum() > len(data.size_factors):
        nodes = dict.fromkeys(solvers)
    shares = 8 * n_nodes * data.shape[1] / (_NODE_BYTES + _NODE_BYTES_PER_SPLIT * data.shape[0])
    collected = (
        all(nodes[index] is not None and not len(solvers[index].covariates) for index in solvers)
        and shares.max() <= 1
        # Steep genes are read by column once for each fitter, so slopes get only one.
        and shares.sum() <= (1 if sloped else _MAX_PASSES)
    )
    passes = np.ceil(np.cumsum(shares)) if collected else np.ones(len(shares))
    for indices in np.split(np.array(list(solvers)), np.flatnonzero(np.diff(passes)) + 1):
        own = {int(index): solvers[index] for index in indices}
        yield partial(GLMFitter, data, own, nodes, collected=bool(collected))
