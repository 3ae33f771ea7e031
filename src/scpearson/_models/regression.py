"""A model whose means follow from coefficients."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from scipy import sparse

from .._blocks.counts import Counts
from .._blocks.parts import Block, from_scipy, frozen, slice_rows
from .._kernels.compilation import Array
from .._kernels.residuals import BlockParameters, fill_means
from .._kernels.sparse import SparseRows
from .design import Design, df_without_absent_levels, distinct, members
from .model import Model, Strata

_MAX_RATE_BYTES = 2**26


@dataclass(frozen=True, kw_only=True)
class Regression(Model):
    """μ = size factor^slope · exp(design · coefficients), and 0 in a level that lacks the gene."""

    coefficients: Array  # splits × columns × genes; an intercept alone may be −inf
    slope: Array | None = None  # splits × genes; None for 1
    levels: sparse.csr_array | None = None  # cells × levels, numbered within each split
    absent: Array | None = None  # splits × levels × genes
    phi_raw: Array | None = None  # splits × genes

    PER_GENE = "phi", "status", "coefficients", "slope", "absent", "phi_raw", "factors"

    def stored_arrays(self) -> dict[str, Any]:
        names = "coefficients", "slope", "levels", "absent", "phi_raw", "factors"
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    @property
    def is_consistent(self) -> bool:
        """Whether the shapes agree, as the kernels take for granted."""
        n_columns = 1 if self.design is None else len(self.design.columns)
        return bool(
            len(self.floor) == len(self.status) == self.n_splits
            and 0 <= self.split.min() <= self.split.max() < self.n_splits
            and self.coefficients.shape[1] == n_columns
            and not np.isnan(self.coefficients).any()
            and (self.slope is None or self.slope.shape == self.phi.shape)
            and (
                self.levels is None
                or self.absent is None
                or self.levels.shape[1] == self.absent.shape[1]
            )
            and all(np.isfinite(a).all() and a.min() >= 0 for a in (self.size_factors, self.phi))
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

    @cached_property
    def strata(self) -> Strata | None:
        if self.design is None:
            code, split, log_rates = self.split, np.arange(self.n_splits), self.coefficients[:, 0]
        else:
            grouped = self.design.grouped
            code, first = distinct(self.split.astype(np.int64) * len(self.split) + grouped.group)
            too_many = len(first) > max(self.n_splits, _MAX_RATE_BYTES / (8 * self.n_genes))
            if len(grouped.covariates) or too_many:
                return None
            split, terms, coefficients = self.split[first], self._terms[0][first], self._terms[1]
            log_rates = np.empty((len(first), self.n_genes))
            for index, own in enumerate(members(split, self.n_splits)):
                log_rates[own] = terms[own] @ coefficients[index]
        slope = np.empty((0, 0)) if self.slope is None else self.slope
        return Strata(
            self.size_factors,
            code,
            split.astype(np.int32),
            frozen(log_rates, np.float64),
            frozen(slope, np.float64),
            frozen(self.phi, np.float64),
            self.residual_settings,
        )

    @property
    def has_one_rate_per_gene(self) -> bool:
        return self.design is None or len(self.design.columns) == 1

    @property
    def row_bytes(self) -> int:
        return 0 if self.slope is None and self.strata is not None else 8 * self.n_genes

    def parameters(self, block: Block) -> BlockParameters:
        size_factors = frozen(self.size_factors[block.rows], np.float64)
        if self.slope is None and self.strata is not None:
            return self.strata.parameters(self.strata.code[block.rows], size_factors)
        slope = frozen(np.ones(self.phi.shape) if self.slope is None else self.slope)
        terms, split = slice_rows(self._term_rows, block.rows), self.split[block.rows]
        means = np.empty((block.n_rows, self.n_genes))
        fill_means(terms, frozen(split, np.int32), size_factors, self._terms[1], slope, means)
        return self._with_means(block.rows, means)

    def split_design(self, cells: Array) -> Design:
        design = Design.intercept(len(cells)) if self.design is None else self.design.take(cells)
        if self.slope is None:
            return design
        return design.hstack(Design.of(np.log(self.size_factors[cells])[:, None]))

    @cached_property
    def _df_and_rank(self) -> tuple[Array, int]:
        n_cells = self.cells_per_split
        if self.levels is None or self.absent is None:
            rank, present = 1 + (self.slope is not None), np.isfinite(self.coefficients[:, 0])
            ranks = np.minimum(n_cells, rank)
            if self.factors is not None:  # A split that keeps the shared rates costs nothing.
                ranks *= (self.factors != 1).any(axis=1)
                ranks[n_cells.argmax()] += not ranks.any()
            return (n_cells - ranks)[:, None] * present, int(ranks.sum())
        df, full_rank = np.zeros(self.phi.shape, np.int64), 0
        for split in np.flatnonzero(n_cells):
            cells = self.cells_by_split[split]
            df[split], rank = df_without_absent_levels(
                self.split_design(cells), self.levels[cells], self.absent[split]
            )
            full_rank += rank
        return df, full_rank

    @property
    def df_by_split(self) -> Array:
        return self._df_and_rank[0]

    def df_resid(self, counts: Counts) -> tuple[Array, int]:
        return self.df_by_split.sum(axis=0), self._df_and_rank[1]

    def at_depth(self, depth: float) -> Self:
        size_factors = np.where(self.size_factors > 0, depth, 0.0)
        least = np.full(self.n_splits, self.amplification.min())
        target = replace(self, size_factors=size_factors, amplification=least)
        if self.factors is not None:
            return target.with_factors(np.ones(self.factors.shape), self.split)
        if self.slope is None or self.design is not None:
            return target
        shift = (self.slope[:, None] - 1) * np.log(depth)  # At one depth, a slope is a factor.
        return replace(target, coefficients=self.coefficients + shift, slope=None)

    def with_factors(self, factors: Array, split: Array) -> Self:
        """These splits in place of the model's, with its shared rates times their `factors`.

        Each takes φ, the floor and the amplification of the split that holds its cells.
        """
        old = np.zeros(len(factors), int)
        old[split] = self.split
        shared = self.coefficients[0, 0] - (0 if self.factors is None else np.log(self.factors[0]))
        with np.errstate(divide="ignore"):
            coefficients = (shared + np.log(factors))[:, None]
        per_split = ("phi", "status", "floor", "clip", "amplification", "slope", "phi_raw")
        fields = {n: array[old] for n in per_split if (array := getattr(self, n)) is not None}
        return replace(self, split=split, coefficients=coefficients, factors=factors, **fields)

    def of_cells(self, cells: Array) -> Self:
        """Of a model without a design."""
        return replace(self, size_factors=self.size_factors[cells], split=self.split[cells])

    def with_shared_rates(self) -> Self | None:
        if self.n_splits > 1 and self.factors is None:
            return None
        if self.design is None:
            return self
        rows = self.design.matrix[self.size_factors > 0]
        if not rows.shape[0] or (rows.max(axis=0) != rows.min(axis=0)).nnz:
            return None
        coefficients = (rows[:1] @ self.coefficients[0])[None]
        if self.absent is not None:
            coefficients = np.where(self.absent[:, :1], -np.inf, coefficients)
        return replace(self, coefficients=coefficients, design=None, levels=None, absent=None)


def pooled(model: Regression) -> Regression:
    """One split for all cells, from a model without a design: the mean rate, φ and floor."""
    one = np.zeros(len(model.split), np.int32)
    if model.n_splits == 1:
        return model
    average = partial(np.average, axis=0, weights=model.cells_per_split, keepdims=True)
    fields = {"phi": average(model.phi), "floor": average(model.floor)}
    fields["amplification"] = model.amplification.min(keepdims=True)
    if model.factors is None:
        with np.errstate(divide="ignore"):
            fields["coefficients"] = np.log(average(np.exp(model.coefficients)))
    shared = model.with_factors(np.ones((1, model.n_genes)), one)
    return replace(shared, size_factors=model.depths, factors=None, **fields)
