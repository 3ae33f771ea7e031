"""Products with the matrix R of residuals, each in one pass and without holding R.

The columns of common genes are written out block by block, for BLAS. The others use that most
counts are zero: R = S + L·Z, where Z holds the residuals of zeros on a grid of depths, L
interpolates each cell between four grid points, and the sparse S corrects the non-zeros.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._blocks import parts
from .._blocks.counts import Counts
from .._blocks.iteration import Pass, Summary
from .._blocks.parts import Block, frozen
from .._blocks.resources import map_threads
from .._kernels import products
from .._kernels.compilation import Array
from .._kernels.nonzeros import fill_nonzero_corrections
from .._kernels.sparse import SparseRows
from .._models.design import Design
from .._models.model import Model, Strata, means_of
from .._settings import settings
from .residuals import fill, pearson_block

# Steps in ln(depth), at which cubic interpolation is about as accurate as float32. A power of depth
# bends faster, and a variance floor makes a kink.
_STEP, _SLOPED_STEP, _KINKED_STEP = 0.08, 0.02, 0.004
_NEAREST = np.arange(4, dtype=np.int32)
_LAGRANGE = np.linalg.inv(np.vander(_NEAREST - 1.0))  # from powers of a position to the weights
_MAX_GRID_BYTES, _ROWS_AT_ONCE, _VECTOR_WIDTH = 2**28, 2**17, 32
_CELLS_PER_POINT = 6  # A grid point costs about as much as so many cells that are written out.
# Above this share of non-zeros, a gene's column of the Gram matrix is cheaper to write out.
COMMON_DENSITY = 0.2


class SecondMoments(NamedTuple):
    product: Array  # RᵀR, or RᵀR · vectors
    cross: Array  # XᵀR


@dataclass(frozen=True)
class DepthGrid:
    """The same depths, evenly spaced in logs, for each stratum."""

    strata: Strata
    log_depths: Array

    @property
    def n_points(self) -> int:
        return len(self.log_depths) * len(self.strata.split)

    def interpolation(self, rows: slice, dtype: Any = np.float64) -> SparseRows:
        """Rows of L. Those of empty cells are zero."""
        size, (start, lowest) = self.strata.size_factors[rows], self.log_depths[:2]
        position = np.maximum(np.log(np.maximum(size, 1e-300)) - lowest, 0) / (lowest - start)
        first = position.astype(np.int32)
        weights = np.vander(position - first, len(_NEAREST)) @ _LAGRANGE * (size > 0)[:, None]
        points = (first + self.strata.code[rows] * len(self.log_depths))[:, None] + _NEAREST
        indptr = np.arange(len(size) + 1) * len(_NEAREST)
        return parts.sparse_rows(
            indptr, points.ravel(), weights.ravel().astype(dtype), self.n_points
        )

    def zero_residuals(self) -> Array:
        """Z."""
        stratum, step = np.divmod(np.arange(self.n_points), len(self.log_depths))
        parameters = self.strata.parameters(stratum, np.exp(self.log_depths[step]))
        out = np.empty((self.n_points, parameters.means.shape[1]), np.float32)
        fill(parts.from_scipy(sparse.csr_array(out.shape, dtype=np.float32)), parameters, out)
        return out.astype(np.float64)

    def nonzero_corrections(self, counts: SparseRows, rows: slice, dtype: Any) -> SparseRows:
        """Rows of S."""
        values = np.empty(len(counts.data), dtype)
        fill_nonzero_corrections(
            counts, self.strata.of_rows(rows), np.empty((2, counts.n_columns)), values
        )
        return counts._replace(data=frozen(values))


def choose_grid(model: Model, most_density: float) -> tuple[DepthGrid | None, Array]:
    """A grid and a mask of the genes on it, if the model allows one that is worth its cost."""
    none = None, np.zeros(model.n_genes, bool)
    if (strata := model.strata) is None:
        return none
    sizes = model.size_factors[model.size_factors > 0]
    step = _KINKED_STEP if model.floor.any() else _SLOPED_STEP if strata.is_sloped else _STEP
    length = int(np.log(sizes.max() / sizes.min()) / step) + len(_NEAREST) + 1
    n_points = length * len(strata.split)
    if _CELLS_PER_POINT * n_points > len(sizes) or 8 * n_points * model.n_genes > _MAX_GRID_BYTES:
        return none
    log_depths = np.log(sizes.min()) + step * np.arange(-1, length - 1)
    each = np.arange(len(strata.split))
    typical = means_of(strata.parameters(each, np.full(len(each), sizes.mean())))
    density = np.average(-np.expm1(-typical), 0, np.bincount(strata.code, minlength=len(each)))
    at_the_ends = DepthGrid(strata, log_depths[[0, -1]]).zero_residuals()
    is_clipped = (at_the_ends <= -np.float32(model.clip.min())).any(axis=0)
    on_grid = (density <= most_density) & ~strata.is_steep & ~is_clipped
    # Loops over the written-out genes are quickest on whole vectors.
    on_grid[np.argsort(-density * on_grid)[: -np.count_nonzero(~on_grid) % _VECTOR_WIDTH]] = False
    if on_grid.mean() < 0.3 or (strata := model.select(np.flatnonzero(on_grid)).strata) is None:
        return none
    return DepthGrid(strata, log_depths), on_grid


class _Terms(NamedTuple):
    """One block of R."""

    dense: Array
    corrections: SparseRows  # S
    interpolation: SparseRows  # L


def _in_precision(rows: SparseRows, dtype: Any) -> SparseRows:
    return rows._replace(data=frozen(rows.data, dtype))


def _add_cross(name: Any, left: SparseRows, right: Array | SparseRows, summary: Summary) -> None:
    """Add leftᵀ right."""
    parts.add_cross(left, right, summary.sums(name, (left.n_columns, parts.width_of(right))))


def _add_transposed_product(left: SparseRows, right: Array, out: Array) -> None:
    """out += leftᵀ right, summed over the block in the precision of `right`."""
    product = np.zeros(out.shape, right.dtype)
    products.add_product(parts.transposed(left), right, product)
    out += product


@dataclass(frozen=True)
class _Blocks:
    """What is done with each block. The genes on the grid come first, then the written-out ones."""

    model: Model  # of the written-out genes
    grid: DepthGrid | None
    design: Design

    def terms(self, block: Block, dtype: Any) -> _Terms:
        counts = block.parts[0]
        if self.grid is None:
            nothing = parts.from_scipy(sparse.csr_array((block.n_rows, 0), dtype=dtype))
            return _Terms(frozen(pearson_block(self.model, dtype, block)), nothing, nothing)
        dense = np.empty((block.n_rows, self.model.n_genes), dtype)
        if self.model.n_genes:
            columns = np.split(np.arange(counts.n_columns), [-self.model.n_genes])
            counts, written = (parts.take(counts, each) for each in columns)
            fill(written, self.model.parameters(block), dense)
        return _Terms(
            frozen(dense),
            self.grid.nonzero_corrections(counts, block.rows, dtype),
            self.grid.interpolation(block.rows, dtype),
        )

    def add_design_cross(self, rows: slice, terms: _Terms, summary: Summary) -> None:
        _add_cross(("design", "dense"), self.design.block(rows), terms.dense, summary)
        _add_cross(("design", "sparse"), self.design.block(rows), terms.corrections, summary)

    def add_gram(self, dtype: Any, block: Block, summary: Summary) -> None:
        """Add to a matrix H, where H + Hᵀ has the written-out genes' products twice."""
        terms = dense, corrections, interpolation = self.terms(block, dtype)
        n_sparse, n_dense = corrections.n_columns, dense.shape[1]
        half = summary.sums("half", (n_sparse + n_dense,) * 2)
        half[n_sparse:, n_sparse:] += dense.T @ dense
        products.add_half_gram(corrections, half)
        _add_transposed_product(corrections, dense, half[:n_sparse, n_sparse:])
        for name, right in (("dense", dense), ("sparse", corrections)):
            _add_cross(("grid", name), _in_precision(interpolation, np.float64), right, summary)
        self.add_design_cross(block.rows, terms, summary)

    def image(self, terms: _Terms, factors: tuple[Array, Array, Array]) -> Array:
        """R · vectors, from the `factors` that go with each of its terms."""
        image = terms.dense @ factors[0]
        products.add_product(terms.corrections, factors[1], image)
        products.add_product(terms.interpolation, factors[2], image)
        return image

    def add_product(self, factors: Any, block: Block, summary: Summary) -> None:
        terms = self.terms(block, np.float64)
        image = self.image(terms, factors)
        summary.sums("dense", factors[0].shape)[:] += terms.dense.T @ image
        for name, left, right in zip(("sparse", "grid"), terms[1:], factors[1:], strict=True):
            _add_transposed_product(left, image, summary.sums(name, right.shape))
        self.add_design_cross(block.rows, terms, summary)

    def write_scores(self, factors: Any, shift: Array, block: Block, summary: Summary) -> None:
        scores = self.image(self.terms(block, factors[0].dtype), factors)
        products.add_product(
            _in_precision(self.design.block(block.rows), shift.dtype), shift, scores
        )
        scores[self.model.size_factors[block.rows] == 0] = 0
        summary.rows("scores", block.rows, scores.shape[1:], np.float32)[:] = scores


@dataclass(frozen=True)
class ResidualMatrix:
    """R, and a design X. Products have their genes in the given `order`."""

    order: Array
    blocks: _Blocks
    dtype: Any

    @classmethod
    def of(
        cls, model: Model, design: Design, *, precise: bool, most_density: float = 1
    ) -> "ResidualMatrix":
        """`precise` is for when even the smallest eigenvalues are wanted."""
        grid, on_grid = (
            (None, np.zeros(model.n_genes, bool)) if precise else choose_grid(model, most_density)
        )
        blocks = _Blocks(model.select(np.flatnonzero(~on_grid)), grid, design)
        return cls(
            np.argsort(~on_grid, kind="stable"), blocks, np.float64 if precise else np.float32
        )

    @cached_property
    def _zeros(self) -> Array:
        """Z."""
        return np.empty((0, 0)) if self.blocks.grid is None else self.blocks.grid.zero_residuals()

    @cached_property
    def _crossed_with_zeros(self) -> tuple[Array, Array]:
        """XᵀLZ and LᵀLZ. L is built a few cells at a time."""
        grid, design = self.blocks.grid, self.blocks.design.matrix
        if grid is None:
            return np.empty((design.shape[1], 0)), np.empty((0, 0))
        crosses = [sparse.csr_array((n, grid.n_points)) for n in (design.shape[1], grid.n_points)]
        for start in range(0, design.shape[0], _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            right = parts.to_scipy(grid.interpolation(rows))
            crosses = [crosses[0] + design[rows].T @ right, crosses[1] + right.T @ right]
        return crosses[0] @ self._zeros, crosses[1] @ self._zeros

    def _run(self, counts: Counts, summarise: Any, width: int) -> Summary:
        n_dense = self.blocks.model.n_genes
        # Every block sweeps the whole product once, so a large product calls for long blocks.
        block_bytes = settings.block_bytes * (4 if min(width, n_dense) > 1000 else 1)
        job = Pass(
            "Computing the PCA", summarise, 8 * n_dense, 8 * len(self.order) * width, block_bytes
        )
        return counts.select(self.order).run(job)

    def _cross(self, summary: Summary) -> Array:
        on_grid = self._crossed_with_zeros[0]
        return np.hstack([summary["design", "sparse"] + on_grid, summary["design", "dense"]])

    def _factors(self, vectors: Array, dtype: Any) -> tuple[Array, Array, Array]:
        others, dense = np.split(np.ascontiguousarray(vectors), [self._zeros.shape[1]])
        return frozen(dense, dtype), frozen(others, dtype), frozen(self._zeros @ others, dtype)

    def gram(self, counts: Counts) -> SecondMoments:
        """RᵀR."""
        summary = self._run(counts, partial(self.blocks.add_gram, self.dtype), len(self.order))
        zeros, on_grid = self._zeros, summary["grid", "sparse"] + self._crossed_with_zeros[1] / 2
        half, n_sparse = summary["half"], zeros.shape[1]
        half[n_sparse:, n_sparse:] /= 2
        on_grid = np.hstack([on_grid, summary["grid", "dense"]])

        def add_strip(start: int) -> None:
            strip = zeros[:, start : start + 256].T
            half[start : start + len(strip)] += strip @ on_grid

        map_threads(add_strip, range(0, n_sparse, 256), counts.n_threads)
        for start in range(0, len(half), 64):  # half += halfᵀ, with no temporary of that size
            right, below = half[start : start + 64, start:], half[start:, start : start + 64]
            right += below.T
            below[:] = right.T
        return SecondMoments(half, self._cross(summary))

    def matmat(self, counts: Counts, vectors: Array) -> SecondMoments:
        """RᵀR · vectors."""
        summarise = partial(self.blocks.add_product, self._factors(vectors, np.float64))
        summary = self._run(counts, summarise, vectors.shape[1])
        others = summary["sparse"] + self._zeros.T @ summary["grid"]
        return SecondMoments(np.vstack([others, summary["dense"]]), self._cross(summary))

    def scores(self, counts: Counts, coefficients: Array, loadings: Array) -> Array:
        """(R − X · coefficients) · loadings, in float32. Empty cells lie at the origin."""
        shift = frozen(-coefficients @ loadings, self.dtype)
        factors = self._factors(loadings[self.order], self.dtype)
        return self._run(counts, partial(self.blocks.write_scores, factors, shift), 0)["scores"]
