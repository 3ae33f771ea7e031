"""A negative-binomial regression for every gene, with Cox-Reid dispersions."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse

from ..._blocks.columns import map_columns
from ..._blocks.resources import map_threads, progress_bar
from ..._kernels.compilation import Array
from ..._kernels.counts import DEPTH_NODES
from ..._kernels.glm import CONVERGED, ESTIMATE_JOINTLY, KEEP, SCORE, Points
from ..._kernels.residuals import STEEP_SLOPE
from ..design import Design
from ..method import FitData, Method
from ..model import Status
from ..nodes import PROPORTIONAL_WIDTH, SLOPED_WIDTH, DepthNodes
from ..regression import Regression
from .dispersion import common_dispersion, dispersion_trend
from .solver import Solution, Solver, moment_phi
from .sufficient import Request, Statistics, collect

_NODE_BYTES, _NODE_BYTES_PER_SPLIT = 80e6, 3e6  # Beyond this, genes are read by column.
_GENES_PER_TASK = 1024
_TREND_WINDOW = 0.1
_STATUS_OF_OUTCOME = np.array([Status.ok, Status.separated, Status.not_converged])


@dataclass
class _Split:
    """The fit in one split. Its arrays have a row for each gene, of which `genes` are fitted."""

    solver: Solver
    cells: Array
    genes: Array
    statistics: Statistics
    nodes: DepthNodes | None  # if they can stand for the cells
    points: Points | None  # those nodes, if the counts at them have been collected
    state: Solution

    def for_columns(self) -> tuple[Points, Array, DepthNodes | None]:
        """The points to fit whole columns on, their cells, and the nodes to reduce those to."""
        if self.nodes is not None and self.points is None:
            return self.solver.at_nodes(self.nodes), self.cells, self.nodes
        points, order = self.solver.at_cells()
        return points, self.cells[order], None

    def solve(self, points: Points, counts: Array, genes: Array, task: int, phi: Array) -> Solution:
        distribution = self.statistics.distribution_of(genes)
        start = self.state.coefficients[genes]
        return self.solver.solve(points, counts, distribution, task, phi[genes], start)

    def record(self, genes: Array, solution: Solution) -> None:
        for target, values in zip(self.state, solution, strict=True):
            target[genes] = values


def _solve_on_cells(
    work: list[tuple[_Split, Points, Array, DepthNodes | None, Array, Array]],
    columns: Array,
    task: int,
    positions: Array,
    counts: Array,
) -> list[tuple[Array, Solution]]:
    results = []
    for split, points, cells, nodes, wanted, phi in work:
        own = wanted[columns[positions]]
        genes, values = columns[positions][own], counts.take(cells, axis=1)
        values = values if own.all() else values[own]
        values = values if nodes is None else nodes.weigh(values)
        results.append((genes, split.solve(points, values, genes, task, phi)))
    return results


class GLMFitter:
    """All splits' regressions, refitted as often as the search for dispersions needs."""

    def __init__(self, data: FitData, design: Design, *, sloped: bool) -> None:
        self.data, self.design = data, design
        self.sloped = sloped
        n_splits, n_genes = data.shape
        solvers: dict[int, Solver] = {}
        nodes: dict[int, DepthNodes] = {}
        for index, cells in enumerate(data.cells):
            if len(cells):
                log_size = np.log(data.size_factors[cells])
                solver = solvers[index] = Solver(design.take(cells), log_size, slope=self.sloped)
                width = SLOPED_WIDTH if self.sloped else PROPORTIONAL_WIDTH
                if solver.depth_only:
                    nodes[index] = DepthNodes(log_size, solver.group, width)
        n_nodes = DEPTH_NODES * sum(len(each.group) for each in nodes.values())
        collected = 8 * n_nodes * n_genes <= _NODE_BYTES + _NODE_BYTES_PER_SPLIT * n_splits
        if n_nodes > len(data.size_factors) or (self.sloped and not collected):
            nodes = {}
        every_gene = np.arange(n_genes)
        requests = [
            Request(cells, every_gene, nodes.get(index) if collected else None)
            for index, cells in enumerate(data.cells)
        ]
        statistics = collect(data.counts, data.summary, requests)
        self.splits = {
            index: _Split(
                solver,
                data.cells[index],
                np.flatnonzero(data.summary.gene_totals[index]),
                statistics[index],
                nodes.get(index),
                solver.at_nodes(nodes[index]) if collected and index in nodes else None,
                Solution(
                    np.zeros(n_genes),
                    np.full((n_genes, solver.n_columns), np.nan),
                    np.zeros(n_genes),
                    np.zeros(n_genes, np.int8),
                    np.ones((n_genes, solver.levels.shape[1]), bool),
                ),
            )
            for index, solver in solvers.items()
        }
        # The genes whose columns are needed: all where nothing was collected, and any steep ones.
        self.on_cells = np.zeros(data.shape, bool)
        for index, split in self.splits.items():
            self.on_cells[index, split.genes] = split.points is None

    def solve(self, task: int, phi: Array) -> None:
        """Fit at `phi`, splits × genes, and then do `task`."""
        self._solve_on_nodes(task, phi)
        columns = np.flatnonzero(self.on_cells.any(axis=0))
        if not len(columns):
            return
        work = [
            (split, *split.for_columns(), self.on_cells[index], phi[index])
            for index, split in self.splits.items()
        ]
        counts, tallies = self.data.counts, self.data.summary
        for results in map_columns(
            "Fitting",
            partial(_solve_on_cells, work, columns, task),
            [(counts.matrix, counts.columns[columns])],
            counts.n_threads,
            tallies.detected[:, columns].sum(axis=0) if counts.matrix.is_sparse else None,
            len(work),
        ):
            for split, result in zip(self.splits.values(), results, strict=True):
                split.record(*result)

    def _solve_on_nodes(self, task: int, phi: Array) -> None:
        def solve(item: tuple[int, Array]) -> None:
            index, genes = item
            split = self.splits[index]
            assert split.points is not None
            assert split.statistics.counts is not None
            solution = split.solve(
                split.points, split.statistics.counts[genes], genes, task, phi[index]
            )
            if self.sloped:
                slope = split.solver.in_design_terms(solution.coefficients)[1]
                steep = ~(np.abs(slope) <= STEEP_SLOPE) | (solution.outcome != CONVERGED)
                solution.coefficients[steep] = np.nan
                self.on_cells[index, genes[steep]] = True
            split.record(genes, solution)
            bar.update()

        items = []
        for index, split in self.splits.items():
            genes = split.genes[~self.on_cells[index, split.genes]]
            starts = range(0, len(genes), _GENES_PER_TASK)
            items += [(index, genes[start : start + _GENES_PER_TASK]) for start in starts]
        with progress_bar("Fitting", len(items), "blocks") as bar:
            map_threads(solve, items, self.data.counts.n_threads)

    def gathered(self, name: str) -> Array:
        """One field of the solutions, as splits × genes."""
        values = np.zeros(self.data.shape)
        for index, split in self.splits.items():
            values[index] = getattr(split.state, name)
        return values

    def model(self) -> Regression:
        n_splits, n_genes = self.data.shape
        n_levels = max(split.solver.levels.shape[1] for split in self.splits.values())
        coefficients = np.zeros((n_splits, len(self.design.columns), n_genes))
        slope, absent = np.ones((n_splits, n_genes)), np.zeros((n_splits, n_levels, n_genes), bool)
        rows, columns = [], []
        for index, split in self.splits.items():
            solved = np.nan_to_num(split.state.coefficients)
            coefficients[index], slope[index] = split.solver.in_design_terms(solved)
            absent[index, : split.solver.levels.shape[1]] = split.state.absent.T
            cells, levels = split.solver.levels[split.solver.group].nonzero()
            rows.append(split.cells[cells])
            columns.append(levels)
        entries = np.concatenate(rows), np.concatenate(columns)
        shape = len(self.data.size_factors), n_levels
        status = _STATUS_OF_OUTCOME[self.gathered("outcome").astype(int)]
        return self.data.model(
            np.maximum(status, Status.absent_in_group * absent.any(axis=1)),
            design=self.design,
            coefficients=coefficients,
            slope=slope if self.sloped else None,
            levels=sparse.csr_array((np.ones(len(entries[0]), np.float32), entries), shape=shape),
            absent=absent,
            phi=self.gathered("phi"),
        )


def _starting_phi(data: FitData, fit: GLMFitter) -> Array:
    phi = np.zeros(data.shape)
    for index, split in fit.splits.items():
        if len(split.genes):
            mean, variance = (each[split.genes] for each in data.mean_and_variance(index))
            phi[index, split.genes] = moment_phi(mean, variance, data.mean_depth(index))
    return phi


def _shared_phi(data: FitData, fit: GLMFitter, raw: Array, dispersion: str) -> Array:
    """The trend, or the common value, from the genes that have an estimate of their own."""
    estimated = np.isfinite(raw)
    if dispersion == "common":

        def total_score(phi: Array, splits: Array) -> Array:
            current = fit.gathered("phi")
            current[splits] = phi[:, None]
            fit.solve(SCORE, current)
            return np.where(estimated, fit.gathered("scores"), 0).sum(axis=1)[splits]

        upper = np.where(estimated, raw, 0).max(axis=1)
        return np.full(data.shape, common_dispersion(total_score, upper)[:, None])

    def trend(index: int) -> Array:
        totals, own = data.summary.gene_totals[index], estimated[index]
        if not own.any():
            return np.zeros(len(own))
        return dispersion_trend(totals[own], raw[index, own], _TREND_WINDOW, totals)

    return np.array(map_threads(trend, range(len(raw)), data.counts.n_threads))


def _fit(
    data: FitData,
    design: Design | None = None,
    depth_model: str = "offset",
    dispersion: str = "trend",
    phi: Array | None = None,
) -> Regression:
    fit = GLMFitter(
        data, design or Design.intercept(len(data.size_factors)), sloped=depth_model == "regression"
    )
    if phi is None:
        fit.solve(ESTIMATE_JOINTLY, _starting_phi(data, fit))
    else:
        fit.solve(KEEP, np.full(data.shape, phi))
    model = fit.model()
    has_df = model.df_by_split > 0
    raw = np.where(has_df & (phi is None), model.phi, np.nan)
    if phi is not None:
        phi = np.full(data.shape, phi)
    elif not has_df.any():
        raise ValueError(
            "The design leaves no gene any degrees of freedom, so no dispersion can be estimated. "
            "Use fewer columns, or give `phi=` or `theta=`."
        )
    elif dispersion == "gene":
        phi = np.nan_to_num(raw)
    else:
        phi = _shared_phi(data, fit, raw, dispersion)
        fit.solve(KEEP, phi)
        model = fit.model()
    status = np.maximum(model.status, Status.saturated * ~has_df).astype(np.int8)
    return replace(model, phi=phi, phi_raw=raw, status=status)


GLM = Method(
    _fit,
    {
        "design": (),
        "depth_model": ("offset", "regression"),
        "dispersion": ("trend", "gene", "common"),
        "phi": (),
        "theta": (),
    },
    clips=False,
    dispersion="trend",
)
