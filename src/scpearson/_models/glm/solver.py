"""One split's design, arranged for the GLM kernel."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._blocks.parts import from_scipy
from ..._kernels.compilation import Array
from ..._kernels.glm import Points, fit_genes
from ..design import Design, LeastSquares
from ..nodes import DepthNodes
from .levels import find_levels


class Solution(NamedTuple):
    """Rows for genes. The coefficients are in the solver's own basis."""

    phi: Array
    coefficients: Array
    scores: Array
    outcome: Array
    absent: Array  # × levels


class Solver:
    """ln μ = ln size + design · β, and with `slope` a further multiple of ln size."""

    def __init__(self, design: Design, log_size: Array, *, slope: bool) -> None:
        grouped = design.grouped
        self.group, self._log_size, self._slope = grouped.group, log_size, slope
        kept = LeastSquares(design, np.ones(len(log_size))).kept
        discrete = np.setdiff1d(np.flatnonzero(kept), grouped.covariate_columns)
        self.levels = find_levels(grouped.table[discrete])
        # With the sparsest columns first, eliminating a factor of many levels fills nothing in.
        discrete = discrete[np.argsort((grouped.table[discrete] != 0).sum(axis=1), kind="stable")]
        table = grouped.table[discrete]
        covariates = grouped.covariates[kept[grouped.covariate_columns]]
        columns = [*discrete, *grouped.covariate_columns[kept[grouped.covariate_columns]]]
        if slope:
            covariates = np.vstack([covariates, log_size])
            columns.append(len(kept))

        # Centring keeps the normal equations sound. It needs other columns that add up to 1.
        anchors = (table == 0).any(axis=1) | (table == table[:, :1]).all(axis=1)
        self._constant, centres = np.zeros(len(columns)), np.zeros(len(columns))
        share = np.linalg.lstsq(table[anchors].T, np.ones(table.shape[1]), rcond=None)[0]
        self._constant[: len(table)][anchors] = share
        if np.allclose(share @ table[anchors], 1, rtol=0, atol=1e-12):
            centres[: len(table)][~anchors] = np.median(table[~anchors], axis=1)
            centres[len(table) :] = np.median(covariates, axis=1)
        self._table = from_scipy(sparse.csr_array((table - centres[: len(table), None]).T))
        self._covariates = covariates - centres[len(table) :, None]
        self._depth_centre = centres[-1] if slope else 0.0
        self._to_design = np.zeros((len(kept) + 1, len(columns)))
        self._to_design[columns] = np.eye(len(columns)) - np.outer(self._constant, centres)

    @property
    def n_columns(self) -> int:
        return len(self._constant)

    @property
    def depth_only(self) -> bool:
        """Whether cells of a group differ by depth alone, so that nodes can stand for them."""
        return len(self._covariates) == self._slope

    def _points(self, group: Array, covariates: Array, log_size: Array, cells: Array) -> Points:
        starts = np.searchsorted(group, np.arange(self.levels.shape[0] + 1)).astype(np.uint64)
        covariates = np.array(covariates, order="C")
        return Points(starts, self._table, covariates, log_size, cells, self._constant)

    def at_nodes(self, nodes: DepthNodes) -> Points:
        log_size = nodes.log_size.ravel()
        covariates = (log_size - self._depth_centre)[None][: int(self._slope)]
        group = np.repeat(nodes.group, nodes.log_size.shape[1])
        return self._points(group, covariates, log_size, nodes.weights.ravel())

    def at_cells(self) -> tuple[Points, Array]:
        """The points, and the cell that each one is."""
        order = np.argsort(self.group, kind="stable")
        covariates, log_size = self._covariates[:, order], self._log_size[order]
        return self._points(self.group[order], covariates, log_size, np.ones(len(order))), order

    def solve(
        self,
        points: Points,
        counts: Array,
        distribution: tuple[Array, Array, Array],
        task: int,
        phi: Array,
        start: Array | None = None,
    ) -> Solution:
        """Fit the rows of `counts`, genes × points, none of them all zero.

        `distribution` holds each gene's range of entries, and the entries' values and weights.
        """
        seen = np.add.reduceat(counts, points.starts[:-1].astype(np.int64), axis=1) > 0
        absent = seen @ self.levels == 0
        present = np.ascontiguousarray(absent @ self.levels.T == 0)
        shape = len(counts), self.n_columns
        coefficients = np.full(shape, np.nan) if start is None else np.array(start, order="C")
        phi, scores = np.array(phi, np.float64), np.zeros(len(counts))
        outcome = np.zeros(len(counts), np.int8)
        counts = np.require(counts, np.float64, ["C", "W"])
        fit_genes(points, counts, present, distribution, task, phi, coefficients, scores, outcome)
        return Solution(phi, coefficients, scores, outcome, absent)

    def in_design_terms(self, coefficients: Array) -> tuple[Array, Array]:
        """Columns × genes, with 0 for aliased columns, and each gene's power of size."""
        converted = self._to_design @ coefficients.T
        return converted[:-1], converted[-1] + 1


def moment_phi(mean: Array, variance: Array, mean_depth: float) -> Array:
    """glmGamPoi's starting value for φ."""
    return np.maximum((variance - mean / mean_depth) / mean**2, 0)
