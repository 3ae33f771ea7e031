"""RᵀR and XᵀR for residuals R and a design X, in one pass and without holding R.

There are two routes. One writes blocks of R and calls BLAS. The other uses that most counts are
zero: R = S + L·Z, where Z holds the residuals of zeros on a fine grid of depths, L interpolates
each cell between its two grid points, and the sparse S corrects the non-zeros.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._blocks.parts import Block, from_scipy, frozen, sparse_rows
from .._blocks.passes import Pass
from .._blocks.summary import Summary
from .._kernels import products
from .._kernels.compilation import Array
from .._kernels.residuals import fill_departures, fill_residuals
from .._settings import settings
from .counts import Counts
from .design import Design
from .model import Model, Regression
from .residuals import pearson_block

# In ln(depth). Interpolation is then off by 3e-7 of a residual: about float32's rounding.
_GRID_STEP = 0.004
_MAX_GRID_BYTES = 2**28
_MAX_SPARSE_DENSITY = 0.25
_LABEL = "Computing the PCA"


class SecondMoments(NamedTuple):
    product: Array  # RᵀR, or RᵀR · probe
    cross: Array  # XᵀR
    size: Array  # the cells' size factors


@dataclass(frozen=True)
class _Grid:
    """The same depths, evenly spaced in logs, for each stratum."""

    model: Regression
    lowest: float
    length: int

    @property
    def n_points(self) -> int:
        assert self.model.strata is not None
        return self.length * len(self.model.strata.split)

    def interpolation(self, size: Array, rows: slice) -> sparse.csr_array:
        assert self.model.strata is not None
        position = (
            np.maximum(np.log(np.where(size > 0, size, 1e-300)) - self.lowest, 0) / _GRID_STEP
        )
        below = position.astype(np.int32)
        weights = np.column_stack([1 - (position - below), position - below]) * (size > 0)[:, None]
        below += self.model.strata.code[rows] * self.length
        indptr = np.arange(0, 2 * len(size) + 1, 2, dtype=np.int32)
        buffers = weights.ravel(), np.column_stack([below, below + 1]).ravel(), indptr
        return sparse.csr_array(buffers, shape=(len(size), self.n_points))

    def zero_residuals(self, points: Array) -> Array:
        stratum, step = np.divmod(points, self.length)
        expected = self.model.at_sizes(stratum, np.exp(self.lowest + _GRID_STEP * step))
        no_counts = from_scipy(
            sparse.csr_array((len(points), self.model.n_genes), dtype=np.float32)
        )
        out = np.empty((len(points), self.model.n_genes))
        fill_residuals(no_counts, expected, expected.mean_row, out, np.empty((0, 0, 0)))
        return out


def _choose_grid(model: Model, *, whole_matrix: bool) -> _Grid | None:
    """A grid, if the sparse route is open and the cheaper one."""
    if not isinstance(model, Regression) or model.strata is None:
        return None
    lowest, highest = np.log(model.size_range)
    grid = _Grid(model, lowest, int((highest - lowest) / _GRID_STEP) + 3)
    if 2 * grid.n_points > len(model.size) or 8 * grid.n_points * model.n_genes > _MAX_GRID_BYTES:
        return None
    typical = model.at_sizes(model.strata.code[:1], np.array([model.typical_size]))
    density = -np.expm1(-typical.scale[0] * typical.means[typical.mean_row[0]]).mean()
    return None if whole_matrix and density > _MAX_SPARSE_DENSITY else grid


def _add_dense(
    model: Model, design: Design, probe: Array | None, dtype: Any, block: Block, summary: Summary
) -> None:
    residuals = pearson_block(model, dtype, block)
    product = residuals.T @ (residuals if probe is None else residuals @ probe)
    summary.sums("product", product.shape)[:] += product
    cross = summary.sums("cross", (len(design.columns), model.n_genes))
    ones, unused = frozen(np.ones(block.n_rows)), np.zeros(model.n_genes)
    products.add_dense_cross(design.block(block.rows), frozen(residuals), ones, cross, unused)
    summary.rows("size", block.rows)[:] = model.sizes(block)


def _add_sparse(
    grid: _Grid, design: Design, probe: tuple[Array, Array] | None, block: Block, summary: Summary
) -> None:
    model, counts = grid.model, block.parts[0]
    assert model.strata is not None
    expected, values = model.by_stratum(block), np.empty(len(counts.data))
    fill_departures(counts, expected, model.strata.slope, values)
    departures = sparse_rows(counts.indptr, counts.indices, values, counts.n_columns)
    summary.rows("size", block.rows)[:] = expected.scale
    interpolation = from_scipy(grid.interpolation(expected.scale, block.rows))
    lefts = {"cross": design.block(block.rows)}
    if probe is None:
        products.add_half_gram(departures, summary.sums("product", (model.n_genes,) * 2))
        lefts["on grid"] = interpolation
    else:
        image = np.zeros((block.n_rows, probe[0].shape[1]))
        terms = ("product", departures, probe[0]), ("on grid", interpolation, probe[1])
        for _, left, right in terms:
            products.add_product(left, right, image)
        for name, left, right in terms:
            products.add_transposed_product(left, image, summary.sums(name, right.shape))
    ones, unused = frozen(np.ones(block.n_rows)), np.zeros(model.n_genes)
    for name, left in lefts.items():
        cross = summary.sums(name, (left.n_columns, model.n_genes))
        products.add_sparse_cross(left, departures, ones, cross, unused)


@dataclass(frozen=True)
class Covariance:
    counts: Counts
    model: Model
    design: Design

    def _pass(self, summarise: Any, width: int, row_bytes: int = 0) -> Summary:
        # Every block sweeps the whole product once, so a large product calls for long blocks.
        size = 8 * self.model.n_genes * width
        block_bytes = settings.block_bytes * (4 if row_bytes and width > 1000 else 1)
        return self.counts.run(Pass(_LABEL, summarise, row_bytes, size, block_bytes))

    def _densely(self, probe: Array | None, dtype: Any) -> SecondMoments:
        n_genes = self.model.n_genes
        summarise = partial(_add_dense, self.model, self.design, probe, dtype)
        summary = self._pass(summarise, n_genes if probe is None else probe.shape[1], 8 * n_genes)
        return SecondMoments(summary["product"], summary["cross"], summary["size"])

    def whole(self, *, precise: bool) -> SecondMoments:
        """RᵀR. `precise` is for when even its smallest eigenvalues are wanted."""
        grid = None if precise else _choose_grid(self.model, whole_matrix=True)
        if grid is None:
            return self._densely(None, np.float64 if precise else np.float32)
        summary = self._pass(partial(_add_sparse, grid, self.design, None), self.model.n_genes)
        interpolation = grid.interpolation(summary["size"], slice(None))
        used = np.flatnonzero(interpolation.sum(axis=0))
        interpolation, zeros = interpolation[:, used], grid.zero_residuals(used)
        half = summary["product"]
        half += zeros.T @ (summary["on grid"][used] + (interpolation.T @ interpolation) @ zeros / 2)
        cross = summary["cross"] + (self.design.matrix.T @ interpolation) @ zeros
        return SecondMoments(half + half.T, cross, summary["size"])

    @cached_property
    def _grid_and_zeros(self) -> tuple[_Grid, Array] | None:
        grid = _choose_grid(self.model, whole_matrix=False)
        return None if grid is None else (grid, grid.zero_residuals(np.arange(grid.n_points)))

    def times(self, probe: Array) -> SecondMoments:
        """RᵀR · probe."""
        probe = np.ascontiguousarray(probe)
        if self._grid_and_zeros is None:
            return self._densely(probe, np.float64)
        grid, zeros = self._grid_and_zeros
        summarise = partial(_add_sparse, grid, self.design, (probe, zeros @ probe))
        summary = self._pass(summarise, probe.shape[1])
        on_grid = self.design.matrix.T @ grid.interpolation(summary["size"], slice(None))
        product = summary["product"] + zeros.T @ summary["on grid"]
        return SecondMoments(product, summary["cross"] + on_grid @ zeros, summary["size"])
