"""A block's share of one matrix: a C-ordered array or sparse rows, of float32 or float64."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from .._kernels import products
from .._kernels import sparse as kernels
from .._kernels.compilation import Array
from .._kernels.sparse import SparseRows

Part: TypeAlias = Array | SparseRows


class Block(NamedTuple):
    """The same rows of one or more matrices."""

    rows: slice
    parts: tuple[Any, ...]

    @property
    def n_rows(self) -> int:
        return self.rows.stop - self.rows.start


def float_type(dtype: np.dtype) -> type:
    """The smaller float type that holds `dtype`."""
    return np.float32 if np.can_cast(dtype, np.float32) else np.float64


def frozen(array: Array, dtype: Any = None) -> Array:
    """A contiguous read-only view, so that a kernel is compiled once for any caller's buffers."""
    view = np.ascontiguousarray(array, dtype).view(np.ndarray)
    view.flags.writeable = False
    return view


def sparse_rows(indptr: Array, indices: Array, data: Array, n_columns: int) -> SparseRows:
    """Wrap CSR buffers that are known to be sound."""
    indices = indices.view(np.uint32) if indices.dtype == np.int32 else indices
    data = frozen(data, float_type(data.dtype))
    return SparseRows(frozen(indptr, np.int64), frozen(indices, np.uint32), data, int(n_columns))


def from_scipy(matrix: sparse.csr_array) -> SparseRows:
    return sparse_rows(matrix.indptr, matrix.indices, matrix.data, matrix.shape[1])


def to_scipy(rows: SparseRows) -> sparse.csr_array:
    """A copy that scipy may change."""
    buffers = rows.data.copy(), rows.indices.astype(np.int32), rows.indptr.astype(np.int32)
    return sparse.csr_array(buffers, shape=(len(rows.indptr) - 1, rows.n_columns))


def allocate(n_rows: int, n_entries: int, dtype: Any) -> tuple[Array, Array, Array]:
    indptr = np.zeros(n_rows + 1, np.int64)
    return indptr, np.empty(n_entries, np.uint32), np.empty(n_entries, dtype)


def trimmed(indptr: Array, indices: Array, data: Array, n_columns: int) -> SparseRows:
    return sparse_rows(indptr, indices[: indptr[-1]], data[: indptr[-1]], n_columns)


def as_sparse(part: Part) -> SparseRows:
    if isinstance(part, SparseRows):
        return part
    buffers = allocate(len(part), part.size, part.dtype)  # Pages that stay unused cost nothing.
    kernels.compress(frozen(part), *buffers)
    return trimmed(*buffers, part.shape[1])


def as_dense(part: Part) -> Array:
    if not isinstance(part, SparseRows):
        return part
    dense = np.zeros((len(part.indptr) - 1, part.n_columns), part.data.dtype)
    kernels.expand(part, 0, dense)
    return frozen(dense)


def add_cross(
    left: SparseRows, right: Part, cross: Array, squares: Any = (), weights: Array | None = None
) -> None:
    """Add leftᵀ·W·right to `cross`, and the weighted squares of its columns to any `squares`."""
    weights = frozen(np.ones(len(left.indptr) - 1) if weights is None else weights)
    add: Any = (
        products.add_sparse_cross if isinstance(right, SparseRows) else products.add_dense_cross
    )
    add(left, right, weights, cross, np.asarray(squares, np.float64))


def width_of(part: Part) -> int:
    return part.n_columns if isinstance(part, SparseRows) else part.shape[1]


def slice_rows(part: Any, rows: slice) -> Any:
    if not isinstance(part, SparseRows):
        return part[rows]
    indptr = part.indptr[rows.start : rows.stop + 1]
    entries = slice(indptr[0], indptr[-1])
    return SparseRows(
        frozen(indptr - indptr[0]), part.indices[entries], part.data[entries], part.n_columns
    )


def take(part: Any, columns: Array | None, rows: Array | None = None) -> Any:
    """The given distinct `columns`, in their order, and of sparse parts only the given `rows`."""
    if columns is None:
        return part
    if not isinstance(part, SparseRows):
        return frozen(part.take(columns, axis=1))
    new_column = np.full(part.n_columns, -1, np.int32)
    new_column[columns] = np.arange(len(columns))
    rows = np.arange(len(part.indptr) - 1) if rows is None else rows
    n_entries = (part.indptr[rows + 1] - part.indptr[rows]).sum()
    buffers = allocate(len(rows), min(n_entries, len(rows) * len(columns) + 1), part.data.dtype)
    kernels.take(part, rows, new_column, *buffers)
    return trimmed(*buffers, len(columns))


def rows_of_lines(
    starts: Array, stops: Array, indices: Array, data: Array, rows: slice
) -> SparseRows:
    """Transpose stretches of compressed lines, whose indices all lie within `rows`."""
    buffers = allocate(rows.stop - rows.start, (stops - starts).sum(), float_type(data.dtype))
    kernels.transpose(starts, stops, indices, data, rows.start, SparseRows(*buffers, len(starts)))
    return sparse_rows(*buffers, len(starts))


def transposed(part: Any) -> Any:
    if not isinstance(part, SparseRows):
        return part.T
    lines = part.indptr[:-1], part.indptr[1:], part.indices, part.data
    return rows_of_lines(*lines, slice(0, part.n_columns))
