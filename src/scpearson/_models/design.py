"""Design matrices: their structure, their rank and df, and least squares against them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from .._blocks.parts import from_scipy, slice_rows
from .._blocks.resources import require_memory
from .._kernels import least_squares as kernels
from .._kernels.compilation import Array
from .._kernels.least_squares import Grouped
from .._kernels.sparse import SparseRows
from .._settings import settings

MAX_COLUMNS = 1000
LARGEST_VALUE = 1e100  # Beyond this a sum of squares may overflow, so it counts as infinite.
_MAX_DISCRETE_VALUES = 16
_FAR = 32  # A covariate is centred if it lies this many times its own range away from 0.
_ROUNDING = 1e-14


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


def members(codes: Array, n_codes: int) -> list[Array]:
    """The positions of each code, in order. Negative codes belong nowhere."""
    keys = codes.astype(np.int16) if n_codes < 2**15 else codes  # Short keys sort by radix.
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.searchsorted(codes[order], np.arange(n_codes)))[1:]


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
        """Columns that span a copy of this design for each split, centred within the split."""
        n_splits, width = int(split.max()) + 1, len(self.columns)
        require_few_columns(n_splits * width, "The regression, repeated in each batch,")
        indices = self.matrix.indices + width * np.repeat(split, np.diff(self.matrix.indptr))
        buffers = self.matrix.data, indices, self.matrix.indptr
        matrix = sparse.csr_array(buffers, shape=(len(split), n_splits * width))
        return Design(matrix, self.columns * n_splits).centred.design

    @property
    def centred(self) -> "Centred":
        """The same model, with covariates such as dates moved to 0 where the columns allow it.

        Compute with this. Days such as 20240101 and 20240103 differ from an intercept only in
        their eighth digit, which is below the tolerance of the rank, and lost in float32.
        """
        return self._centring or Centred(self, sparse.eye_array(len(self.columns), format="csr"))

    @cached_property
    def _centring(self) -> "Centred | None":
        return _centre(self)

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
        rank, rss, coefficients = kernels.fit_each(
            self.centred.design.grouped, values, weights, np.argsort(pattern)
        )
        return rank, rss, self.centred.uncentred(coefficients)


class Centred(NamedTuple):
    """`design` is the original times `transform`, which so turns its coefficients into those of
    the original."""

    design: Design
    transform: sparse.csr_array  # columns × columns

    def uncentred(self, coefficients: Array) -> Array:
        """Genes × columns. NaN marks an aliased column, before and after."""
        found = (self.transform @ np.nan_to_num(coefficients).T).T
        return np.where(np.isnan(coefficients) & (found == 0), np.nan, found)


def _origins(matrix: sparse.csr_array) -> Array:
    """The lowest non-zero value of each column that varies far from 0, and 0 for the others."""
    low, high = np.full(matrix.shape[1], np.inf), np.full(matrix.shape[1], -np.inf)
    np.minimum.at(low, matrix.indices, matrix.data)
    np.maximum.at(high, matrix.indices, matrix.data)
    return np.where((low < high) & (high - low < np.abs(low) / _FAR), low, 0.0)


def _products(matrix: sparse.csc_array, origins: Array) -> dict[int, tuple[int, float]]:
    """Columns such as day:age, each with its other factor (age) and the origin of day."""
    # Random sums of the columns name the few pairs that are worth comparing in full.
    weights, magnitudes = np.random.default_rng(0).random(matrix.shape[0]), abs(matrix)
    sums, lengths = magnitudes.T @ weights, np.diff(matrix.indptr)
    near = np.flatnonzero((origins == 0) & (lengths > 0))
    found = {}
    for far in np.flatnonzero(origins):
        covariate = matrix[:, [far]].toarray()
        product_sums = magnitudes.T @ (weights * np.abs(covariate[:, 0]))
        alike = np.isclose(sums[near, None], product_sums[near], rtol=1e-9, atol=0)
        for column, other in near[np.argwhere(alike)]:
            error = abs(matrix[:, [other]] * covariate - matrix[:, [column]]).max()
            exact = error <= _ROUNDING * magnitudes[:, [column]].max()
            if exact and lengths[column] == lengths[other]:
                found[column] = other, origins[far]
    return found


def _dependencies(matrix: sparse.csc_array, wanted: Array) -> Array:
    """Columns × columns. For each `wanted` column, the combination of the unwanted and earlier
    ones that equals it, or zeros if there is none."""
    order, scales = np.argsort(wanted, kind="stable"), abs(matrix).max(axis=0).toarray().ravel()
    scales[scales == 0] = 1
    scaled = sparse.csc_array(matrix / scales)[:, order]
    triangle = kernels.factorise(Design.of(scaled).grouped, np.ones(matrix.shape[0])).triangle
    kept, combinations = triangle.diagonal() > 0, np.zeros(triangle.shape)
    lower = triangle[np.ix_(kept, kept)]
    for position in np.flatnonzero(wanted[order] & ~kept):
        weights = linalg.solve_triangular(lower, triangle[position, kept], lower=True, trans="T")
        # The origin will multiply these, and their rounding errors with them.
        weights = np.where(np.abs(weights - weights.round()) < 1e-10, weights.round(), weights)
        used, column = order[kept], order[position]
        error = scaled[:, kept] @ weights - scaled[:, [position]].toarray()[:, 0]
        if np.abs(error).max() < 1e-12:
            combinations[used, column] = weights * scales[column] / scales[used]
    return combinations


def _centre(design: Design) -> Centred | None:
    """Write each column as a large constant part plus deviations, and cancel the constant parts
    that the other columns span. Ordinary designs have none, and give None."""
    origins = _origins(design.matrix)
    if not origins.any():
        return None
    matrix, identity = design.matrix.tocsc(), sparse.eye_array(len(origins), format="csr")
    transform = identity.tolil()
    for column, (other, origin) in _products(matrix, origins).items():
        transform[other, column] = -origin
    matrix = sparse.csc_array(matrix @ transform.tocsc())

    constant, entry_origins = matrix.copy(), np.repeat(origins, np.diff(matrix.indptr))
    constant.data = np.where(entry_origins != 0, entry_origins, matrix.data)
    combinations = sparse.csr_array(_dependencies(constant, origins != 0))
    cancelled = abs(combinations).sum(axis=0) > 0
    centred = sparse.csc_array(
        constant * ~cancelled + (matrix - constant) @ (identity - combinations)
    )
    # Where only rounding is left, the column was redundant.
    spread = abs(centred).max(axis=0).toarray().ravel()
    centred = centred * (spread > _ROUNDING * np.abs(origins))
    return Centred(
        Design.of(centred, design.columns), sparse.csr_array(transform @ (identity - combinations))
    )


class LeastSquares:
    """One factorisation, for all genes that share the cells' `weights`."""

    def __init__(self, design: Design, weights: Array) -> None:
        design, transform = design.centred
        if len(design.columns) == 1:  # such as an intercept, for which nothing need be compiled
            triangle = np.sqrt(design.matrix.power(2).T @ np.asarray(weights, np.float64))[None]
        else:
            triangle = kernels.factorise(design.grouped, np.array(weights, np.float64)).triangle
        self.kept = triangle.diagonal() > 0
        self.rank = int(self.kept.sum())
        self.column_norms = np.linalg.norm(triangle, axis=1)  # of the centred design
        lower = triangle[np.ix_(self.kept, self.kept)]
        # Multiplying by the inverse is as accurate here, and far faster for many right-hand sides.
        inverse = np.zeros((self.rank, len(self.kept)))
        inverse[:, self.kept] = linalg.solve_triangular(lower, np.eye(self.rank), lower=True)
        self._inverse = (transform @ inverse.T).T
        # About the factor by which the design, scaled to unit columns, magnifies rounding.
        self.condition = float(np.abs(inverse * self.column_norms).max(initial=1.0))

    def coordinates(self, cross: Array) -> Array:
        """QᵀY from XᵀWY."""
        return self._inverse @ cross

    def coefficients(self, cross: Array) -> Array:
        """β from XᵀWY, with zeros for aliased columns."""
        return self._inverse.T @ self.coordinates(cross)


def df_without_absent_levels(
    design: Design, levels: sparse.csr_array, absent: Array
) -> tuple[Array, int]:
    """Each gene's df, and the full rank. `levels` is cells × levels, `absent` levels × genes."""
    repeats: Array = np.ones(levels.shape[0])
    rank = LeastSquares(design, repeats).rank
    if not len(design.grouped.covariates):  # One row for each group will do.
        _, first, repeats = np.unique(design.grouped.group, return_index=True, return_counts=True)
        design, levels = design.take(first), levels[first]
    packed = np.ascontiguousarray(np.packbits(absent, axis=0).T)
    _, examples, pattern = np.unique(
        packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True
    )
    by_pattern, step = [], settings.block_bytes // (8 * len(repeats)) + 1
    for start in range(0, len(examples), step):
        weights = (levels @ absent[:, examples[start : start + step]] == 0).T * repeats
        by_pattern.append(weights.sum(axis=1) - design.fit_each(weights)[0])
    return np.concatenate(by_pattern)[pattern], rank


def variance_of(rss: Array, df: Array) -> Array:
    """RSS / df, and NaN where nothing is left to estimate it from."""
    return np.divide(rss, df, out=np.full(len(rss), np.nan), where=df > 0)
