"""Every supported container, behind one method that reads a range of rows."""

from abc import ABC, abstractmethod
from copy import copy
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from .._kernels import sparse as kernels
from .._kernels.compilation import Array
from .._settings import settings
from . import parts
from .files import FileArray, portable, stamps_of
from .parts import Part, float_type, frozen
from .resources import require_dask

_TYPICAL_NON_ZEROS = 1500  # per cell: a Dask array does not tell how full its chunks are
_BLOCKS_PER_SCAN = 32


def cut(sizes: Array, n_ranges: int, first: int = 0, multiple: int = 1) -> list[slice]:
    """Ranges of about equal size, given the cumulative `sizes` of the lines from `first` on."""
    inner = first + np.searchsorted(sizes, np.linspace(sizes[0], sizes[-1], n_ranges + 1)[1:-1])
    inner = np.maximum(inner - inner % multiple, first)
    edges = sorted({first, *inner.tolist(), first + len(sizes) - 1})
    return [slice(start, stop) for start, stop in pairwise(edges)]


class Matrix(ABC):
    in_memory = is_sparse = True
    is_slow = False  # Reading it again costs more than reading a compact copy.
    by_column = False  # Any of its rows cost a reading of all.
    is_portable = True  # A cluster's workers can read their own rows of it.
    is_reused = False  # It is slow, and the call makes several passes over it.
    rows_per_read = 1  # Reads should start at multiples of this.

    def __init__(self, source: Any, place: str) -> None:
        self.stamps = stamps_of(source)
        if len(source.shape) != 2 or source.dtype.kind not in "biuf":
            raise TypeError(
                f"{place} must be a matrix of real numbers, but it has shape {source.shape} "
                f"and dtype {source.dtype}. Convert it with `.astype('float32')`."
            )
        self.place = place
        self.shape: tuple[int, int] = int(source.shape[0]), int(source.shape[1])
        self.itemsize = np.dtype(float_type(source.dtype)).itemsize
        self.row_bytes = self.shape[1] * self.itemsize  # Sparse containers estimate their own.

    @abstractmethod
    def read(self, rows: slice) -> Part: ...

    def cached(self) -> "Matrix":
        """The same matrix, for a caller that will make several passes over it.

        If it is slow, the next pass makes a compact copy, which lasts for the public call.
        """
        if self.is_reused or not self.is_slow:
            return self
        reused = copy(self)
        reused.is_reused = True
        return reused

    def bytes_before(self, rows: slice) -> Array:
        """The size of all that precedes each of `rows`, and their end."""
        return np.arange(rows.start, rows.stop + 1) * self.row_bytes

    def _describe(self, array: Any) -> None:
        """From the array that holds the values: NumPy's, HDF5's or zarr's."""
        self.in_memory = isinstance(array, np.ndarray)
        self.is_slow = not self.in_memory
        if isinstance(array, FileArray):
            self.is_slow = bool(array.filters) or not self.is_sparse
            self.is_portable = array.path is not None and not self.by_column

    def _damaged(self, fault: str) -> ValueError:
        return ValueError(
            f"The sparse matrix in {self.place} is damaged: {fault}. Build or read it again."
        )

    def _check_indices(self, indptr: Array, indices: Array, limit: int) -> bool:
        """Returns whether they rise strictly within each line."""
        indices = frozen(indices, indices.dtype.newbyteorder("="))
        # Seen as unsigned, a negative index is a huge one.
        largest, ascending = kernels.inspect_indices(indptr, indices.view(f"u{indices.itemsize}"))
        if largest >= limit:
            raise self._damaged(f"it has indices outside 0 to {limit - 1}")
        return ascending


class DenseMatrix(Matrix):
    is_sparse = False

    def __init__(self, source: Any, place: str) -> None:
        super().__init__(source, place)
        self.array = portable(source)
        self._describe(self.array)
        if getattr(self.array, "chunks", None) and getattr(self.array, "filters", None) != []:
            self.rows_per_read = self.array.chunks[0]  # Compressed chunks are inflated whole.

    def read(self, rows: slice) -> Part:
        values = np.asarray(self.array[rows])
        dtype = float_type(values.dtype)
        if values.strides[1] > values.strides[0] > 0 and values.dtype == dtype:
            by_rows: Array = np.empty(values.shape, dtype)
            kernels.copy_in_tiles(values, by_rows)
            values = by_rows
        return frozen(values, dtype)


class _CompressedMatrix(Matrix):
    """CSR or CSC, whose lines are its rows or its columns, in memory or in a file."""

    def __init__(self, source: Any, place: str) -> None:
        super().__init__(source, place)
        self.n_lines = self.shape[source.format == "csc"]
        self._indptr, self.indices, self.data = (
            portable(getattr(source, name) if sparse.issparse(source) else source.group[name])
            for name in ("indptr", "indices", "data")
        )
        self._describe(self.data)
        self.row_bytes = int(self.indptr[-1]) * (4 + self.itemsize) // max(self.shape[0], 1) + 1

    @cached_property
    def indptr(self) -> Array:
        indptr = frozen(self._indptr[0 : self._indptr.shape[0]], np.int64)
        n_entries = min(self.indices.shape[0], self.data.shape[0])
        sound = len(indptr) == self.n_lines + 1 and indptr[0] >= 0 and indptr[-1] <= n_entries
        if not sound or (indptr[1:] < indptr[:-1]).any():
            raise self._damaged("its indptr does not match its entries")
        return indptr

    def __getstate__(self) -> dict[str, Any]:
        """A worker reads the indptr from the file, rather than have it sent."""
        return {name: value for name, value in vars(self).items() if name != "indptr"}

    def read_lines(self, lines: slice) -> tuple[Array, Array, Array]:
        """Their indptr, indices and data, unchecked."""
        indptr = self.indptr[lines.start : lines.stop + 1]
        entries = slice(int(indptr[0]), int(indptr[-1]))
        return frozen(indptr - indptr[0]), self.indices[entries], self.data[entries]


class RowMajorMatrix(_CompressedMatrix):
    def bytes_before(self, rows: slice) -> Array:
        return self.indptr[rows.start : rows.stop + 1] * (4 + self.itemsize)

    def read(self, rows: slice) -> Part:
        indptr, indices, data = self.read_lines(rows)
        ascending = self._check_indices(indptr, indices, self.shape[1])
        part = parts.sparse_rows(indptr, indices, data, self.shape[1])
        if ascending or not kernels.has_duplicates(part):
            return part
        merged = parts.to_scipy(part)
        merged.sum_duplicates()
        return parts.from_scipy(merged)


class ColumnMajorMatrix(_CompressedMatrix):
    """CSC in memory. Rows are found by bisection in each column, so nothing is converted whole."""

    def __init__(self, source: Any, place: str) -> None:
        super().__init__(source, place)
        indptr, indices, data = self.read_lines(slice(0, self.n_lines))
        if data.dtype.char == "g":  # numba has no long double.
            data = data.astype(np.float64)
        if not self._check_indices(indptr, indices, self.shape[0]):
            tidy = sparse.csc_array((data, indices, indptr), shape=self.shape, copy=True)
            tidy.sum_duplicates()
            indptr, indices, data = frozen(tidy.indptr, np.int64), tidy.indices, tidy.data
        self._indptr = self.indptr = indptr
        self.indices, self.data = frozen(indices), frozen(data)

    def read(self, rows: slice) -> Part:
        starts, stops = (
            kernels.find_in_lines(self.indptr, self.indices, edge)
            for edge in (rows.start, rows.stop)
        )
        return parts.rows_of_lines(starts, stops, self.indices, self.data, rows)


class ColumnMajorFile(_CompressedMatrix):
    """CSC in a file. Passes read a copy by rows. Without one, each read scans the whole file."""

    by_column, is_portable = True, False

    def __init__(self, source: Any, place: str) -> None:
        super().__init__(source, place)
        self.rows_per_read = _BLOCKS_PER_SCAN * settings.block_bytes // self.row_bytes + 1

    def strips(self, size: int) -> list[slice]:
        """Ranges of columns that hold about `size` bytes each."""
        return cut(self.indptr, self.row_bytes * self.shape[0] // size + 1)

    def read_strip(self, columns: slice) -> Matrix:
        indptr, indices, data = self.read_lines(columns)
        index_type = sparse.get_index_dtype((indices,), maxval=len(data))
        buffers = frozen(data, float_type(data.dtype)), indices, indptr.astype(index_type)
        shape = self.shape[0], len(indptr) - 1
        return ColumnMajorMatrix(sparse.csc_array(buffers, shape=shape), self.place)

    def read(self, rows: slice) -> Part:
        strips = map(self.read_strip, self.strips(8 * settings.block_bytes))
        return parts.from_scipy(
            sparse.hstack([parts.to_scipy(parts.as_sparse(each.read(rows))) for each in strips])
        )


class DaskMatrix(Matrix):
    """A Dask array. Its bands are the chunks that share a range of rows, between two `edges`."""

    in_memory, is_slow = False, True

    def __init__(self, source: Any, place: str) -> None:
        super().__init__(source, place)
        require_dask()
        from dask.array.utils import meta_from_array

        self.array, self.edges = source, np.cumsum((0, *source.chunks[0]))
        self.is_sparse = not isinstance(meta_from_array(source), np.ndarray)
        if self.is_sparse:
            self.row_bytes = min(self.shape[1], _TYPICAL_NON_ZEROS) * (4 + self.itemsize)
        self.by_column = len(source.chunks[0]) == 1 < len(source.chunks[1])

    @cached_property
    def chunks(self) -> Array:
        """Delayed objects, bands × chunks in a band."""
        return self.array.to_delayed()

    def read(self, rows: slice) -> Part:
        raise TypeError("The rows of a Dask array are read by its scheduler's tasks.")


def is_dask(value: Any) -> bool:
    return hasattr(value, "__dask_graph__")


def open_matrix(source: Any, place: str) -> Matrix:
    """Wrap an array, a sparse matrix, an HDF5 or zarr element, or a Dask array."""
    if is_dask(source):
        return DaskMatrix(source, place)
    if hasattr(source, "to_scipy_sparse"):  # pydata's sparse arrays
        source = source.to_scipy_sparse()
    if sparse.issparse(source):
        if source.format == "csc":
            return ColumnMajorMatrix(source, place)
        return RowMajorMatrix(source.tocsr(), place)
    if hasattr(source, "group"):  # anndata's sparse datasets
        return (ColumnMajorFile if source.format == "csc" else RowMajorMatrix)(source, place)
    if isinstance(source, np.ma.MaskedArray):
        source = np.ma.filled(source.astype(float_type(source.dtype)), np.nan)
    return DenseMatrix(source if hasattr(source, "dtype") else np.asarray(source), place)
