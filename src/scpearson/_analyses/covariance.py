"""RᵀR and XᵀR for residuals R and a design X, in one pass and without holding R.

The columns of common genes are written out block by block, for BLAS. The others use that most
counts are zero: R = S + L·Z, where Z holds the residuals of zeros on a fine grid of depths, L
interpolates each cell between its two grid points, and the sparse S corrects the non-zeros.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._blocks.counts import Counts
from .._blocks.parts import (
    Block,
    add_cross,
    from_scipy,
    frozen,
    sparse_rows,
    take,
    transposed,
    width_of,
)
from .._blocks.passes import Pass
from .._blocks.summary import Summary
from .._kernels import products
from .._kernels.compilation import Array
from .._kernels.residuals import fill_departures, fill_residuals
from .._kernels.sparse import SparseRows
from .._models.design import Design
from .._models.model import Model, Regression, means_of
from .._settings import settings
from .residuals import pearson_block

# In ln(depth). Interpolation is then off by 3e-7 of a residual: about float32's rounding.
_GRID_STEP = 0.004
_MAX_GRID_BYTES = 2**28
_COMMON_DENSITY = 0.2  # From here on, a gene's column is cheaper to write out.


class SecondMoments(NamedTuple):
    product: Array  # RᵀR, or RᵀR · probe
    cross: Array  # XᵀR
    size: Array  # the cells' size factors
    positions: Array | slice = slice(None)  # of the genes in those matrices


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
        log_size = np.log(np.where(size > 0, size, 1e-300))
        position = np.maximum(log_size - self.lowest, 0) / _GRID_STEP
        below = position.astype(np.int32)
        weights = np.column_stack([1 - (position - below), position - below]) * (size > 0)[:, None]
        below += self.model.strata.code[rows] * self.length
        indptr = np.arange(0, 2 * len(size) + 1, 2, dtype=np.int32)
        buffers = weights.ravel(), np.column_stack([below, below + 1]).ravel(), indptr
        return sparse.csr_array(buffers, shape=(len(size), self.n_points))

    def zero_residuals(self, points: Array) -> Array:
        stratum, step = np.divmod(points, self.length)
        expected = self.model.at_sizes(stratum, np.exp(self.lowest + _GRID_STEP * step))
        out = np.empty((len(points), self.model.n_genes))
        no_counts = from_scipy(sparse.csr_array(out.shape, dtype=np.float32))
        fill_residuals(no_counts, expected, expected.mean_row, out, np.empty((0, 0, 0)))
        return out

    def departures(self, counts: SparseRows, block: Block) -> SparseRows:
        """The block's rows of S."""
        assert self.model.strata is not None
        values = np.empty(len(counts.data))
        fill_departures(counts, self.model.by_stratum(block), self.model.strata.slope, values)
        return sparse_rows(counts.indptr, counts.indices, values, counts.n_columns)


def _choose_grid(model: Model) -> _Grid | None:
    """A grid, if the model allows one and it is much smaller than the data."""
    if not isinstance(model, Regression) or model.strata is None:
        return None
    lowest, highest = np.log(model.size_range)
    grid = _Grid(model, lowest, int((highest - lowest) / _GRID_STEP) + 3)
    if (
        2 * grid.n_points > len(model.size_factors)
        or 8 * grid.n_points * model.n_genes > _MAX_GRID_BYTES
    ):
        return None
    return grid


def _add_cross(name: Any, left: SparseRows, right: Array | SparseRows, summary: Summary) -> None:
    """Add leftᵀ right."""
    cross = summary.sums(name, (left.n_columns, width_of(right)))
    add_cross(left, right, np.ones(len(left.indptr) - 1), cross, np.zeros(width_of(right)))


def _add_dense(
    model: Model, design: Design, probe: Array | None, dtype: Any, block: Block, summary: Summary
) -> None:
    residuals = frozen(pearson_block(model, dtype, block))
    product = residuals.T @ (residuals if probe is None else residuals @ probe)
    summary.sums("product", product.shape)[:] += product
    _add_cross("cross", design.block(block.rows), residuals, summary)
    summary.rows("size", block.rows)[:] = model.sizes(block)


def _add_mixed(
    common: Model, grid: _Grid, is_common: Array, design: Design, block: Block, summary: Summary
) -> None:
    """`common` is the model of the common genes, and `grid` has that of the others."""
    size = summary.rows("size", block.rows)
    size[:] = common.sizes(block)
    written, others = (take(block.parts[0], np.flatnonzero(is_common == each)) for each in (1, 0))
    dense = np.empty((block.n_rows, common.n_genes), np.float32)
    expected = common.expected(block)
    fill_residuals(written, expected, expected.mean_row, dense, np.empty((0, 0, 0)))
    dense, departures = frozen(dense), grid.departures(others, block)

    summary.sums("common", (common.n_genes,) * 2)[:] += dense.T @ dense
    products.add_half_gram(departures, summary.sums("others", (others.n_columns,) * 2))
    mixed = np.zeros((others.n_columns, common.n_genes), np.float32)
    single = departures._replace(data=frozen(departures.data, np.float32))
    products.add_product(transposed(single), dense, mixed)
    summary.sums("mixed", mixed.shape)[:] += mixed
    interpolation = from_scipy(grid.interpolation(size, block.rows))
    for name, left in (("cross", design.block(block.rows)), ("on grid", interpolation)):
        _add_cross((name, "common"), left, dense, summary)
        _add_cross((name, "others"), left, departures, summary)


def _add_probed(
    grid: _Grid, design: Design, probe: Array, zeros_probe: Array, block: Block, summary: Summary
) -> None:
    departures, size = grid.departures(block.parts[0], block), grid.model.sizes(block)
    summary.rows("size", block.rows)[:] = size
    interpolation = from_scipy(grid.interpolation(size, block.rows))
    image = np.zeros((block.n_rows, probe.shape[1]))
    terms = ("product", departures, probe), ("on grid", interpolation, zeros_probe)
    for _, left, right in terms:
        products.add_product(left, right, image)
    for name, left, right in terms:
        products.add_transposed_product(left, image, summary.sums(name, right.shape))
    _add_cross("cross", design.block(block.rows), departures, summary)


@dataclass(frozen=True)
class Covariance:
    counts: Counts
    model: Model
    design: Design

    def _pass(self, summarise: Any, width: int, row_bytes: int = 0, blocks: int = 1) -> Summary:
        size, block_bytes = 8 * self.model.n_genes * width, blocks * settings.block_bytes
        return self.counts.run(Pass("Computing the PCA", summarise, row_bytes, size, block_bytes))

    def _densely(self, probe: Array | None, dtype: Any) -> SecondMoments:
        n_genes = self.model.n_genes
        summarise = partial(_add_dense, self.model, self.design, probe, dtype)
        width = n_genes if probe is None else probe.shape[1]
        # Every block sweeps the whole product once, so a large product calls for long blocks.
        summary = self._pass(summarise, width, 8 * n_genes, 4 if width > 1000 else 1)
        return SecondMoments(summary["product"], summary["cross"], summary["size"])

    def whole(self, *, precise: bool) -> SecondMoments:
        """RᵀR. `precise` is for when even its smallest eigenvalues are wanted."""
        grid = None if precise else _choose_grid(self.model)
        if grid is None:
            return self._densely(None, np.float64 if precise else np.float32)
        model = grid.model
        typical = model.at_sizes(np.zeros(1, int), np.array([model.typical_size]))
        is_common = -np.expm1(-means_of(typical)[0]) > _COMMON_DENSITY
        if is_common.mean() > 0.7:
            return self._densely(None, np.float32)
        common, others = np.flatnonzero(is_common), np.flatnonzero(~is_common)
        grid = _Grid(model.select(others), grid.lowest, grid.length)
        summarise = partial(_add_mixed, model.select(common), grid, is_common, self.design)
        summary = self._pass(summarise, model.n_genes, 4 * len(common))

        interpolation = grid.interpolation(summary["size"], slice(None))
        used = np.flatnonzero(interpolation.sum(axis=0))
        interpolation, zeros = interpolation[:, used], grid.zero_residuals(used)
        on_grid = summary["on grid", "others"][used] + (interpolation.T @ interpolation) @ zeros / 2
        product, first, last = (
            np.empty((model.n_genes,) * 2),
            np.s_[: len(common)],
            np.s_[len(common) :],
        )
        half = summary["others"]
        half += np.matmul(zeros.T, on_grid, out=product[last, last])
        np.add(half, half.T, out=product[last, last])
        product[first, first] = summary["common"]
        product[last, first] = summary["mixed"] + zeros.T @ summary["on grid", "common"][used]
        product[first, last] = product[last, first].T
        cross = summary["cross", "others"] + (self.design.matrix.T @ interpolation) @ zeros
        cross = np.hstack([summary["cross", "common"], cross])
        return SecondMoments(product, cross, summary["size"], np.argsort(np.r_[common, others]))

    @cached_property
    def _grid_and_zeros(self) -> tuple[_Grid, Array] | None:
        grid = _choose_grid(self.model)
        return None if grid is None else (grid, grid.zero_residuals(np.arange(grid.n_points)))

    def times(self, probe: Array) -> SecondMoments:
        """RᵀR · probe."""
        probe = np.ascontiguousarray(probe)
        if self._grid_and_zeros is None:
            return self._densely(probe, np.float64)
        grid, zeros = self._grid_and_zeros
        summarise = partial(_add_probed, grid, self.design, probe, zeros @ probe)
        summary = self._pass(summarise, probe.shape[1])
        on_grid = self.design.matrix.T @ grid.interpolation(summary["size"], slice(None))
        product = summary["product"] + zeros.T @ summary["on grid"]
        return SecondMoments(product, summary["cross"] + on_grid @ zeros, summary["size"])
