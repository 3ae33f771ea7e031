"""One split's design, arranged for the GLM kernel, and the factor levels in it.

A level is a set of cells whose mean the design can move alone: its indicator lies in the span of
the columns. Finding levels in the matrix makes them the same for a formula and for an array.
"""

from itertools import combinations

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from ..._blocks.parts import from_scipy
from ..._kernels.compilation import Array
from ..._kernels.glm import Points, Solution
from ..._kernels.least_squares import DesignRows
from ..design import Design, LeastSquares
from ..nodes import DepthNodes

_MAX_CROSSED_FACTORS = 12


def _factors(table: Array) -> list[Array]:
    """Codes over groups: one for each family of dummies that do not overlap, and other column."""
    families: list[Array] = []
    others = []
    for number, column in enumerate(table, start=1):
        codes, values = pd.factorize(column)
        if len(values) == 2 and 0 in values:
            family = next((each for each in families if not each[column != 0].any()), None)
            if family is None:
                families.append(family := np.zeros(len(column), int))
            family[column != 0] = number
        elif len(values) > 1:
            others.append(codes)
    return families + others


def find_levels(table: Array) -> sparse.csr_array:
    """Groups × levels, from independent columns × groups. The first level is all cells."""
    n_groups = table.shape[1]
    factors = _factors(table)
    if len(factors) <= _MAX_CROSSED_FACTORS:
        factors += [a * (b.max() + 1) + b for a, b in combinations(factors, 2)]
    span = linalg.qr(table.T, mode="economic")[0]
    everything = np.arange(n_groups, dtype=np.int32)
    levels = {everything.tobytes(): everything}
    for codes in [*factors, everything]:
        sets = Design.indicators(pd.factorize(codes)[0]).matrix.T.tocsr()
        in_span = ((sets @ span) ** 2).sum(axis=1) > np.diff(sets.indptr) - 1e-7
        for index in np.flatnonzero(in_span):
            groups = sets.indices[sets.indptr[index] : sets.indptr[index + 1]].astype(np.int32)
            levels[groups.tobytes()] = groups
    indices = np.concatenate(list(levels.values()))
    indptr = np.cumsum([0, *map(len, levels.values())])
    buffers = np.ones(len(indices), np.float32), indices, indptr
    return sparse.csc_array(buffers, shape=(n_groups, len(levels))).tocsr()


class Solver:
    """ln μ = ln(size factor) + design · β, and if `sloped` a further multiple of that logarithm.

    Coefficients are in a basis of our own: discrete columns, covariates, and then the slope − 1.
    """

    def __init__(self, design: Design, log_size: Array, *, sloped: bool) -> None:
        design, transform = design.centred
        grouped = design.grouped
        self.group, self.log_size, self.sloped = grouped.group, log_size, sloped
        kept = LeastSquares(design, np.ones(len(log_size))).kept
        discrete = np.setdiff1d(np.flatnonzero(kept), grouped.covariate_columns)
        self.levels = find_levels(grouped.table[discrete])
        # With the sparsest columns first, eliminating a factor of many levels fills nothing in.
        discrete = discrete[np.argsort((grouped.table[discrete] != 0).sum(axis=1), kind="stable")]
        table = grouped.table[discrete]
        covariates = grouped.covariates[kept[grouped.covariate_columns]]
        columns = [*discrete, *grouped.covariate_columns[kept[grouped.covariate_columns]]]
        self.covariates = covariates  # covariates × cells
        if sloped:
            covariates = np.vstack([covariates, log_size])
            columns.append(len(kept))

        # Centring keeps the normal equations sound. It needs other columns that add up to 1.
        anchors = (table == 0).any(axis=1) | (table == table[:, :1]).all(axis=1)
        constant, centres = np.zeros(len(columns)), np.zeros(len(columns))
        share = np.linalg.lstsq(table[anchors].T, np.ones(table.shape[1]), rcond=None)[0]
        constant[: len(table)][anchors] = share
        if np.allclose(share @ table[anchors], 1, rtol=0, atol=1e-12):
            centres[: len(table)][~anchors] = np.median(table[~anchors], axis=1)
            centres[len(table) :] = np.median(covariates, axis=1)
        self._table = from_scipy(sparse.csr_array((table - centres[: len(table), None]).T))
        self._level_rows, self._centres = from_scipy(self.levels), centres[len(table) :]
        self._to_design = np.zeros((len(kept) + 1, len(columns)))
        self._to_design[columns] = np.eye(len(columns)) - np.outer(constant, centres)
        self._to_design[:-1] = transform @ self._to_design[:-1]

    def points(self, group: Array, covariates: Array, log_size: Array, n_cells: Array) -> Points:
        """Rows are sorted by `group`, `covariates` is covariates × rows, and the other two are
        rows × their points.
        """
        if self.sloped:  # Points of different size then differ in X too.
            group, covariates = (each.repeat(log_size.shape[1], -1) for each in (group, covariates))
            log_size, n_cells = log_size.reshape(-1, 1), n_cells.reshape(-1, 1)
            covariates = np.vstack([covariates, log_size.T])
        starts = np.searchsorted(group, np.arange(self.levels.shape[0] + 1)).astype(np.uint64)
        covariates = np.ascontiguousarray(covariates - self._centres[:, None])
        offset = log_size.max(axis=1)
        return Points(
            DesignRows(starts, self._table, covariates),
            self._level_rows,
            offset,
            exposure=(n_cells * np.exp(log_size)).sum(axis=1),
            row_cells=n_cells.sum(axis=1),
            relative_size=np.exp(log_size - offset[:, None]).ravel(),
            n_cells=n_cells.ravel(),
        )

    def at_nodes(self, nodes: DepthNodes) -> Points:
        """For a design with no covariates."""
        covariates = np.empty((0, len(nodes.group)))
        return self.points(nodes.group, covariates, nodes.log_size, nodes.weights)

    def start(self, phi: Array) -> Solution:
        """For genes that have not been fitted."""
        n_genes = len(phi)
        return Solution(
            phi=np.array(phi, np.float64),
            coefficients=np.full((n_genes, self._to_design.shape[1]), np.nan),
            outcome=np.zeros(n_genes, np.int8),
            absent=np.ones((n_genes, self.levels.shape[1]), bool),
            df_resid=np.zeros(n_genes),
            phi_score=np.zeros(n_genes),
            weight_sums=np.zeros((n_genes, 3)),
        )

    def in_design_terms(self, coefficients: Array) -> tuple[Array, Array]:
        """Columns × genes, with 0 for aliased columns, and each gene's power of the size factor."""
        converted = self._to_design @ coefficients.T
        return converted[:-1], converted[-1] + 1
