"""Products with the matrix R of residuals, each in one pass and without holding R.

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
from .._blocks.parts import Block, add_cross, from_scipy, frozen, take, transposed, width_of
from .._blocks.passes import Pass
from .._blocks.summary import Summary
from .._kernels import products
from .._kernels.compilation import Array
from .._kernels.nonzeros import fill_nonzero_corrections
from .._kernels.sparse import SparseRows
from .._models.design import Design
from .._models.model import Model, means_of
from .._models.strata import Strata
from .._settings import settings
from .residuals import fill, pearson_block

# In ln(depth). Interpolation is then off by 3e-7 of a residual: about float32's rounding.
_GRID_STEP = 0.004
_MAX_GRID_BYTES = 2**28
_COMMON_DENSITY = 0.2  # From here on, a gene's column is cheaper to write out.


class SecondMoments(NamedTuple):
    product: Array  # RᵀR, or RᵀR · vectors
    cross: Array  # XᵀR


@dataclass(frozen=True)
class DepthGrid:
    """The same depths, evenly spaced in logs, for each stratum."""

    strata: Strata
    lowest: float
    length: int

    @property
    def n_points(self) -> int:
        return self.length * len(self.strata.split)

    def interpolation(self, rows: slice) -> sparse.csr_array:
        """Rows of L. Those of empty cells are zero."""
        size = self.strata.size_factors[rows]
        position = np.maximum(np.log(np.maximum(size, 1e-300)) - self.lowest, 0) / _GRID_STEP
        below = position.astype(np.int32)
        weights = np.column_stack([1 - (position - below), position - below]) * (size > 0)[:, None]
        below += self.strata.code[rows] * self.length
        indptr = np.arange(0, 2 * len(size) + 1, 2, dtype=np.int32)
        buffers = weights.ravel(), np.column_stack([below, below + 1]).ravel(), indptr
        return sparse.csr_array(buffers, shape=(len(size), self.n_points))

    def zero_residuals(self) -> Array:
        """Z."""
        stratum, step = np.divmod(np.arange(self.n_points), self.length)
        parameters = self.strata.parameters(stratum, np.exp(self.lowest + _GRID_STEP * step))
        out = np.empty((self.n_points, parameters.means.shape[1]))
        fill(from_scipy(sparse.csr_array(out.shape, dtype=np.float32)), parameters, out)
        return out

    def nonzero_corrections(self, counts: SparseRows, rows: slice) -> SparseRows:
        """Rows of S."""
        values = np.empty(len(counts.data))
        fill_nonzero_corrections(counts, self.strata.of_rows(rows), values)
        return counts._replace(data=frozen(values))


def choose_grid(model: Model) -> tuple[DepthGrid | None, Array]:
    """A grid and a mask of the genes on it, if the model allows one that is worth its cost."""
    none = None, np.zeros(model.n_genes, bool)
    if (strata := model.strata) is None:
        return none
    sizes = model.size_factors[model.size_factors > 0]
    lowest, length = np.log(sizes.min()), int(np.log(sizes.max() / sizes.min()) / _GRID_STEP) + 3
    n_points = length * len(strata.split)
    if 2 * n_points > len(sizes) or 8 * n_points * model.n_genes > _MAX_GRID_BYTES:
        return none
    each = np.arange(len(strata.split))
    typical = means_of(strata.parameters(each, np.full(len(each), sizes.mean())))
    density = np.average(-np.expm1(-typical), 0, np.bincount(strata.code, minlength=len(each)))
    on_grid = (density <= _COMMON_DENSITY) & ~strata.is_steep
    if on_grid.mean() < 0.3 or (strata := model.select(np.flatnonzero(on_grid)).strata) is None:
        return none
    return DepthGrid(strata, lowest, length), on_grid


class _Terms(NamedTuple):
    """One block of R."""

    dense: Array
    corrections: SparseRows  # S
    interpolation: SparseRows  # L


def _add_cross(name: Any, left: SparseRows, right: Array | SparseRows, summary: Summary) -> None:
    """Add leftᵀ right."""
    cross = summary.sums(name, (left.n_columns, width_of(right)))
    add_cross(left, right, np.ones(len(left.indptr) - 1), cross, np.zeros(width_of(right)))


@dataclass(frozen=True)
class _Blocks:
    """What is done with each block. The written-out genes come first, then those on the grid."""

    model: Model  # of the written-out genes
    grid: DepthGrid | None
    design: Design

    def terms(self, block: Block, dtype: Any) -> _Terms:
        counts, n_dense = block.parts[0], self.model.n_genes
        if self.grid is None:
            nothing = from_scipy(sparse.csr_array((block.n_rows, 0)))
            return _Terms(frozen(pearson_block(self.model, dtype, block)), nothing, nothing)
        written, others = (
            take(counts, c) for c in np.split(np.arange(counts.n_columns), [n_dense])
        )
        return _Terms(
            frozen(pearson_block(self.model, dtype, Block(block.rows, (written,)))),
            self.grid.nonzero_corrections(others, block.rows),
            from_scipy(self.grid.interpolation(block.rows)),
        )

    def add_crosses(self, name: str, left: SparseRows, terms: _Terms, summary: Summary) -> None:
        _add_cross((name, "dense"), left, terms.dense, summary)
        _add_cross((name, "sparse"), left, terms.corrections, summary)

    def add_gram(self, dtype: Any, block: Block, summary: Summary) -> None:
        terms = dense, corrections, interpolation = self.terms(block, dtype)
        summary.sums("dense", (dense.shape[1],) * 2)[:] += dense.T @ dense
        products.add_half_gram(corrections, summary.sums("sparse", (corrections.n_columns,) * 2))
        mixed = np.zeros((corrections.n_columns, dense.shape[1]), dtype)
        rounded = corrections._replace(data=frozen(corrections.data, dtype))
        products.add_product(transposed(rounded), dense, mixed)
        summary.sums("mixed", mixed.shape)[:] += mixed
        self.add_crosses("design", self.design.block(block.rows), terms, summary)
        self.add_crosses("grid", interpolation, terms, summary)

    def image(self, terms: _Terms, factors: tuple[Array, Array, Array]) -> Array:
        """R · vectors, from the `factors` that go with each of its terms."""
        image = (terms.dense @ factors[0]).astype(np.float64)
        products.add_product(terms.corrections, factors[1], image)
        products.add_product(terms.interpolation, factors[2], image)
        return image

    def add_product(self, factors: Any, block: Block, summary: Summary) -> None:
        terms = self.terms(block, np.float64)
        image = self.image(terms, factors)
        summary.sums("dense", factors[0].shape)[:] += terms.dense.T @ image
        for name, left, right in zip(("sparse", "grid"), terms[1:], factors[1:], strict=True):
            products.add_transposed_product(left, image, summary.sums(name, right.shape))
        self.add_crosses("design", self.design.block(block.rows), terms, summary)

    def write_scores(self, factors: Any, shift: Array, block: Block, summary: Summary) -> None:
        scores = self.image(self.terms(block, factors[0].dtype), factors)
        products.add_product(self.design.block(block.rows), shift, scores)
        scores[self.model.size_factors[block.rows] == 0] = 0
        summary.rows("scores", block.rows, scores.shape[1:], np.float32)[:] = scores


@dataclass(frozen=True)
class ResidualMatrix:
    """R, and a design X. All results have their genes in the given `order`."""

    order: Array
    blocks: _Blocks
    dtype: Any

    @classmethod
    def of(cls, model: Model, design: Design, *, precise: bool) -> "ResidualMatrix":
        """`precise` is for when even the smallest eigenvalues are wanted."""
        grid, on_grid = (None, np.zeros(model.n_genes, bool)) if precise else choose_grid(model)
        blocks = _Blocks(model.select(np.flatnonzero(~on_grid)), grid, design)
        return cls(
            np.argsort(on_grid, kind="stable"), blocks, np.float64 if precise else np.float32
        )

    @cached_property
    def _low_rank(self) -> tuple[sparse.csr_array, Array]:
        """L and Z."""
        if (grid := self.blocks.grid) is None:
            return sparse.csr_array((len(self.blocks.model.split), 0)), np.empty((0, 0))
        return grid.interpolation(slice(None)), grid.zero_residuals()

    def _run(self, counts: Counts, summarise: Any, width: int) -> Summary:
        n_dense = self.blocks.model.n_genes
        # Every block sweeps the whole product once, so a large product calls for long blocks.
        block_bytes = settings.block_bytes * (4 if min(width, n_dense) > 1000 else 1)
        job = Pass(
            "Computing the PCA", summarise, 8 * n_dense, 8 * len(self.order) * width, block_bytes
        )
        return counts.select(self.order).run(job)

    def _cross(self, summary: Summary) -> Array:
        interpolation, zeros = self._low_rank
        on_grid = (self.blocks.design.matrix.T @ interpolation) @ zeros
        return np.hstack([summary["design", "dense"], summary["design", "sparse"] + on_grid])

    def _factors(self, vectors: Array, dtype: Any) -> tuple[Array, Array, Array]:
        dense, others = np.split(np.ascontiguousarray(vectors), [self.blocks.model.n_genes])
        return dense.astype(dtype), others, self._low_rank[1] @ others

    def gram(self, counts: Counts) -> SecondMoments:
        """RᵀR."""
        summary = self._run(counts, partial(self.blocks.add_gram, self.dtype), len(self.order))
        interpolation, zeros = self._low_rank
        on_grid = summary["grid", "sparse"] + (interpolation.T @ interpolation) @ zeros / 2
        product, n_dense = np.empty((len(self.order),) * 2), self.blocks.model.n_genes
        first, last = np.s_[:n_dense], np.s_[n_dense:]
        half = summary["sparse"]
        half += np.matmul(zeros.T, on_grid, out=product[last, last])
        np.add(half, half.T, out=product[last, last])
        product[first, first] = summary["dense"]
        product[last, first] = summary["mixed"] + zeros.T @ summary["grid", "dense"]
        product[first, last] = product[last, first].T
        return SecondMoments(product, self._cross(summary))

    def matmat(self, counts: Counts, vectors: Array) -> SecondMoments:
        """RᵀR · vectors."""
        summarise = partial(self.blocks.add_product, self._factors(vectors, np.float64))
        summary = self._run(counts, summarise, vectors.shape[1])
        others = summary["sparse"] + self._low_rank[1].T @ summary["grid"]
        return SecondMoments(np.vstack([summary["dense"], others]), self._cross(summary))

    def scores(self, counts: Counts, coefficients: Array, loadings: Array) -> Array:
        """(R − X · coefficients) · loadings, in float32. Empty cells lie at the origin."""
        shift = np.ascontiguousarray(-coefficients @ loadings)
        summarise = partial(self.blocks.write_scores, self._factors(loadings, self.dtype), shift)
        return self._run(counts, summarise, 0)["scores"]
