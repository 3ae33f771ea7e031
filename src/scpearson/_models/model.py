"""What a model is to the later steps: a mean and a variance for every entry."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from .._blocks.parts import Block, from_scipy, frozen, slice_rows
from .._blocks.summary import Summary
from .._kernels.compilation import Array
from .._kernels.means import LEAST_MEAN, fill_means
from .._kernels.products import add_product
from .._kernels.residuals import BlockParameters
from .._kernels.sparse import SparseRows
from .count_summary import members
from .design import Design, distinct

_MAX_RATE_BYTES = 2**27


class Status(IntEnum):
    """How a gene's fit went. Over several splits the highest is reported."""

    ok = 0
    absent_in_group = 1
    separated = 2
    not_converged = 3
    # From here on a gene has no information, and is never selected.
    few_cells = 4
    saturated = 5
    all_zero = 6
    not_fitted = 7


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    size_factors: Array  # per cell; 0 marks an empty cell
    split: Array  # per cell
    phi: Array  # splits × genes
    status: Array  # splits × genes
    floor: Array  # per split
    clip: Array  # per split; inf for none
    design: Design | None  # None where there is only an intercept, or only a rank
    rank: int | None  # per split, unless the design decides it

    @property
    def n_splits(self) -> int:
        return len(self.phi)

    @property
    def n_genes(self) -> int:
        return self.phi.shape[1]

    @cached_property
    def cells_by_split(self) -> list[Array]:
        """Without the empty cells."""
        return members(np.where(self.size_factors > 0, self.split, -1), self.n_splits)

    @property
    def cells_per_split(self) -> Array:
        return np.bincount(self.split[self.size_factors > 0], minlength=self.n_splits)

    @property
    def strata(self) -> "Strata | None":
        return None

    @property
    def row_bytes(self) -> int:
        """The work space that `expected` needs for a cell."""
        return 0

    def sizes(self, block: Block) -> Array:
        return self.size_factors[block.rows]

    @abstractmethod
    def expected(self, block: Block, summary: Summary | None = None) -> BlockParameters:
        """The parameters of a block. A model may note in `summary` what it learns on the way."""

    def select(self, genes: Array) -> Self:
        return replace(self, phi=self.phi[:, genes], status=self.status[:, genes])

    def clipped_at(self, clip: float | Array | None) -> Self:
        return self if clip is None else replace(self, clip=np.full(self.n_splits, clip, float))

    def _expected(
        self, split: Array, scale: Array, means: Array, mean_row: Array, phi: Array | None = None
    ) -> BlockParameters:
        return BlockParameters(
            frozen(scale, np.float64),
            frozen(means),
            frozen(mean_row, np.int32),
            frozen(self._phi if phi is None else phi),
            frozen(split if phi is None else np.arange(len(phi)), np.int32),
            self.floor[split],
            self.clip[split],
        )

    @cached_property
    def _phi(self) -> Array:
        return frozen(self.phi, np.float64)


class Strata(NamedTuple):
    """Sets of cells whose means differ by depth alone: μ = rate · size, or rate · size^slope."""

    code: Array  # per cell
    split: Array  # per stratum
    first_cell: Array  # per stratum
    rates: Array  # strata × genes; logarithms if there are slopes
    slope: Array  # splits × genes, or no rows


@dataclass(frozen=True, kw_only=True)
class Regression(Model):
    """μ = size^slope · exp(design · coefficients), and 0 in a level where the gene is absent."""

    coefficients: Array  # splits × columns × genes; an intercept alone may be −inf
    slope: Array | None = None  # splits × genes; None for 1
    levels: sparse.csr_array | None = None  # cells × levels, numbered within each split
    absent: Array | None = None  # splits × levels × genes
    phi_raw: Array | None = None  # splits × genes

    def select(self, genes: Array) -> Self:
        if np.array_equal(genes, np.arange(self.n_genes)):
            return self
        names = "phi", "status", "coefficients", "slope", "absent", "phi_raw"
        arrays = {name: getattr(self, name) for name in names}
        return replace(
            self, **{name: a.take(genes, axis=-1) for name, a in arrays.items() if a is not None}
        )

    @property
    def df_by_split(self) -> Array:
        from .df_resid import regression_freedom

        return regression_freedom(self)[0]

    @property
    def is_consistent(self) -> bool:
        """Whether the shapes agree, as the kernels take for granted."""
        n_columns = 1 if self.design is None else len(self.design.columns)
        return bool(
            len(self.floor) == len(self.status) == self.n_splits
            and 0 <= self.split.min() <= self.split.max() < self.n_splits
            and self.coefficients.shape[1] == n_columns
            and (self.slope is None or self.slope.shape == self.phi.shape)
            and (
                self.levels is None
                or self.absent is None
                or self.levels.shape[1] == self.absent.shape[1]
            )
            and all(
                np.isfinite(each).all() and each.min() >= 0
                for each in (self.size_factors, self.phi)
            )
        )

    @cached_property
    def _terms(self) -> tuple[sparse.csr_array, Array]:
        """The design and its coefficients, with absence as further columns worth −inf."""
        matrix = (self.design or Design.intercept(len(self.size_factors))).matrix
        if self.levels is None or self.absent is None:
            return matrix, frozen(self.coefficients)
        coefficients = np.concatenate(
            [self.coefficients, np.where(self.absent, -np.inf, 0)], axis=1
        )
        return sparse.hstack([matrix, self.levels], format="csr"), frozen(coefficients)

    @cached_property
    def _term_rows(self) -> SparseRows:
        return from_scipy(self._terms[0])

    def _means(self, terms: SparseRows, split: Array, size: Array) -> Array:
        slope = np.ones(self.phi.shape) if self.slope is None else self.slope
        out = np.empty((len(size), self.n_genes))
        split, size = frozen(split, np.int32), frozen(size, np.float64)
        fill_means(terms, split, size, self._terms[1], frozen(slope), out)
        return out

    @cached_property
    def strata(self) -> Strata | None:
        keys = self.split.astype(np.int64)
        if self.design is not None:
            if len(self.design.grouped.covariates):
                return None
            keys = keys * len(keys) + self.design.grouped.group
        code, first = distinct(keys)
        if len(first) > self.n_splits and 8 * len(first) * self.n_genes > _MAX_RATE_BYTES:
            return None
        split = self.split[first]
        terms, coefficients = self._terms[0][first], self._terms[1]
        rates = np.empty((len(first), self.n_genes))
        for index, own in enumerate(members(split, self.n_splits)):
            rates[own] = terms[own] @ coefficients[index]
        if self.slope is not None:
            return Strata(code, split, first, frozen(rates), frozen(self.slope))
        rates = np.maximum(np.exp(rates), LEAST_MEAN * (rates > -np.inf))
        return Strata(code, split, first, frozen(rates), frozen(np.empty((0, 0))))

    @property
    def size_range(self) -> tuple[float, float]:
        """Bounds on the sizes of the cells that are not empty."""
        return self.size_factors[self.size_factors > 0].min(), self.size_factors.max()

    @property
    def typical_size(self) -> float:
        return float(self.size_factors.mean())

    def by_stratum(self, block: Block) -> BlockParameters:
        assert self.strata is not None
        code = self.strata.code[block.rows]
        return self._expected(self.split[block.rows], self.sizes(block), self.strata.rates, code)

    def at_sizes(self, stratum: Array, size: Array) -> BlockParameters:
        """The parameters of imagined cells."""
        assert self.strata is not None
        split = self.strata.split[stratum]
        if self.slope is None:
            return self._expected(split, size, self.strata.rates, stratum)
        terms = from_scipy(self._terms[0][self.strata.first_cell[stratum]])
        return self._in_full(terms, split, size)

    def _in_full(self, terms: SparseRows, split: Array, size: Array) -> BlockParameters:
        means = self._means(terms, split, size)
        return self._expected(split, np.ones(len(size)), means, np.arange(len(size)))

    @property
    def row_bytes(self) -> int:
        return 0 if self.strata is not None and self.slope is None else 8 * self.n_genes

    def expected(self, block: Block, summary: Summary | None = None) -> BlockParameters:
        if not self.row_bytes:
            return self.by_stratum(block)
        terms = slice_rows(self._term_rows, block.rows)
        return self._in_full(terms, self.split[block.rows], self.sizes(block))


@dataclass(frozen=True, kw_only=True)
class OwnDepth(Regression):
    """A model whose sizes are the totals of its own genes, taken from each block as it comes.

    That spares a pass. Until then, `size` holds upper bounds.
    """

    least_size: float
    mean_size: float

    @property
    def size_range(self) -> tuple[float, float]:
        return self.least_size, self.size_factors.max()

    @property
    def typical_size(self) -> float:
        return self.mean_size

    def sizes(self, block: Block) -> Array:
        return block_totals(block)


def block_totals(block: Block) -> Array:
    counts, totals = block.parts[0], np.zeros((block.n_rows, 1))
    add_product(counts, np.ones((counts.n_columns, 1)), totals)
    return totals[:, 0]


def means_of(expected: BlockParameters) -> Array:
    return expected.scale[:, None] * expected.means[expected.mean_row]
