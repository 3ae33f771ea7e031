"""Design matrices: their structure, their rank, and least squares against them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from .._blocks.parts import from_scipy, slice_rows
from .._blocks.resources import require_memory, serial_blas
from .._kernels import least_squares as kernels
from .._kernels.compilation import Array
from .._kernels.least_squares import Grouped
from .._kernels.sparse import SparseRows

MAX_COLUMNS = 1000
LARGEST_VALUE = 1e100  # Beyond this a sum of squares may overflow, so it counts as infinite.
_MAX_DISCRETE_VALUES = 16


def require_few_columns(n_columns: int, cause: str = "The design") -> None:
    if n_columns > MAX_COLUMNS:
        raise ValueError(
            f"{cause} has {n_columns:,} columns, and the limit is {MAX_COLUMNS:,}. Look for an "
            "identifier used as a factor, and write nested factors as one combined column."
        )


def distinct(keys: Array) -> tuple[Array, Array]:
    """A code for each key, in order of appearance, and where each code first appears."""
    codes = pd.factorize(keys)[0].astype(np.int32)
    return codes, np.searchsorted(np.maximum.accumulate(codes), np.arange(codes.max() + 1))


@dataclass(frozen=True)
class Design:
    matrix: sparse.csr_array  # cells × columns, float64
    columns: tuple[str, ...]

    @classmethod
    def of(cls, matrix: Any, columns: Iterable[object] | None = None) -> "Design":
        require_few_columns(matrix.shape[1])
        matrix = sparse.csr_array(matrix, dtype=np.float64, copy=True)
        matrix.check_format(full_check=True)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        names = (f"x{index}" for index in range(matrix.shape[1])) if columns is None else columns
        return cls(matrix, tuple(map(str, names)))

    @classmethod
    def indicators(cls, codes: Array) -> "Design":
        """One column per code."""
        n_codes, n_rows = int(codes.max()) + 1, len(codes)
        buffers = np.ones(n_rows), codes.astype(np.int32), np.arange(n_rows + 1, dtype=np.int32)
        matrix = sparse.csr_array(buffers, shape=(n_rows, n_codes))
        return cls(matrix, ("Intercept",) * n_codes)

    @classmethod
    def intercept(cls, n_rows: int) -> "Design":
        return cls.indicators(np.zeros(n_rows, np.int32))

    def take(self, rows: Array) -> "Design":
        return Design(self.matrix[rows], self.columns)

    def hstack(self, other: "Design") -> "Design":
        matrix = sparse.hstack([self.matrix, other.matrix], format="csr")
        return Design(matrix, self.columns + other.columns)

    def interact(self, split: Array) -> "Design":
        """A copy of every column for each split, zero outside it."""
        n_splits, width = int(split.max()) + 1, len(self.columns)
        require_few_columns(n_splits * width, "The regression, repeated in each batch,")
        indices = self.matrix.indices + width * np.repeat(split, np.diff(self.matrix.indptr))
        buffers = self.matrix.data, indices, self.matrix.indptr
        matrix = sparse.csr_array(buffers, shape=(len(split), n_splits * width))
        return Design(matrix, self.columns * n_splits)

    @cached_property
    def _sparse_rows(self) -> SparseRows:
        return from_scipy(self.matrix)

    def block(self, rows: slice) -> SparseRows:
        return slice_rows(self._sparse_rows, rows)

    @cached_property
    def grouped(self) -> Grouped:
        """Cells grouped by their discrete columns. Columns that vary within a group stay apart."""
        by_column, (n_rows, width) = self.matrix.tocsc(), self.matrix.shape
        keys, random = np.zeros(n_rows, np.uint64), np.random.default_rng(0)
        continuous = []
        for column in range(width):
            entries = slice(*by_column.indptr[column : column + 2])
            values = by_column.data[entries]
            if (values == values[:1]).all():
                codes, seen = np.zeros(1, int), values[:1]
            elif len(np.unique(values[:1000])) > _MAX_DISCRETE_VALUES:
                codes, seen = None, values
            else:
                codes, seen = pd.factorize(values)
            if len(seen) > _MAX_DISCRETE_VALUES:
                continuous.append(column)
            else:
                hashes = random.integers(2**64, size=max(len(seen), 1), dtype=np.uint64)
                keys[by_column.indices[entries]] += hashes[codes]
        group, first = distinct(keys)
        require_memory(
            24 * (len(first) * width + n_rows * len(continuous)),
            "Factorising the design",
            "Use fewer columns.",
        )
        table = np.ascontiguousarray(self.matrix[first].toarray().T)
        candidates = by_column[:, continuous].toarray(order="F").T
        varies = (candidates != table[continuous].take(group, axis=1)).any(axis=1)
        columns = np.array(continuous, np.int64)[varies]
        table[columns] = 0
        return Grouped(group.astype(np.uint32), table, candidates[varies].copy(), columns)

    def fit_each(self, weights: Array, values: Array | None = None) -> tuple[Array, Array, Array]:
        """Rank, RSS and coefficients for each row of `weights` and `values`, both genes × cells."""
        weights = np.ascontiguousarray(weights, np.float64)
        pattern = np.einsum("gc,c->g", weights, np.random.default_rng(0).random(weights.shape[1]))
        values = np.empty((0, 0)) if values is None else values
        return kernels.fit_each(self.grouped, values, weights, np.argsort(pattern))


class LeastSquares:
    """One factorisation, for all genes that share the cells' `weights`."""

    @serial_blas()
    def __init__(self, design: Design, weights: Array) -> None:
        triangle = kernels.factorise(design.grouped, np.array(weights, np.float64)).triangle
        self.kept = triangle.diagonal() > 0
        self.rank = int(self.kept.sum())
        self.column_norms = np.linalg.norm(triangle, axis=1)
        lower = triangle[np.ix_(self.kept, self.kept)]
        # Multiplying by the inverse is as accurate here, and far faster for many right-hand sides.
        self._inverse = np.zeros((self.rank, len(self.kept)))
        self._inverse[:, self.kept] = linalg.solve_triangular(lower, np.eye(self.rank), lower=True)

    @property
    def condition(self) -> float:
        """About the factor by which the design, scaled to unit columns, magnifies rounding."""
        return float(np.abs(self._inverse * self.column_norms).max(initial=1.0))

    def coordinates(self, cross: Array) -> Array:
        """QᵀY from XᵀWY."""
        return self._inverse @ cross

    def coefficients(self, cross: Array) -> Array:
        """β from XᵀWY, with zeros for aliased columns."""
        return self._inverse.T @ self.coordinates(cross)
