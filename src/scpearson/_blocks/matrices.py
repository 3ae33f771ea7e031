"""Every supported container, behind one method that reads a range of rows."""

import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from scipy import sparse

from .._kernels import sparse as kernels
from .._kernels.compilation import Array
from .files import portable
from .parts import Part, float_type, from_scipy, frozen, rows_of_lines, sparse_rows, to_scipy

CSC_ADVICE = (
    "Convert it once, where it fits in memory: "
    "`a = anndata.read_h5ad(path); a.X = a.X.tocsr(); a.write_h5ad(new_path)`."
)


class Matrix(ABC):
    in_memory = is_sparse = True

    def __init__(self, source: Any, place: str) -> None:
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
        """The same matrix, for a caller that will make several passes over it."""
        return self

    def bytes_before(self, rows: slice) -> Array:
        """The size of all that precedes each of `rows`, and their end."""
        return np.arange(rows.start, rows.stop + 1) * self.row_bytes

    def _damaged(self, fault: str) -> ValueError:
        return ValueError(
            f"The sparse matrix in {self.place} is damaged: {fault}. Build or read it again."
        )

    def _checked_indptr(self, indptr: Array, n_lines: int, n_entries: int) -> Array:
        indptr = frozen(indptr, np.int64)
        sound = len(indptr) == n_lines + 1 and indptr[0] >= 0 and indptr[-1] <= n_entries
        if not sound or (indptr[1:] < indptr[:-1]).any():
            raise self._damaged("its indptr does not match its entries")
        return indptr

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
        self.in_memory = isinstance(source, np.ndarray)
        self.array = portable(source)

    def read(self, rows: slice) -> Part:
        values = np.asarray(self.array[rows])
        dtype = float_type(values.dtype)
        if values.strides[1] > values.strides[0] > 0 and values.dtype == dtype:
            copy: Array = np.empty(values.shape, dtype)
            kernels.copy_in_tiles(values, copy)
            values = copy
        return frozen(values, dtype)


class RowMajorMatrix(Matrix):
    """CSR, in memory or in a file."""

    def __init__(self, source: Any, place: str) -> None:
        super().__init__(source, place)
        self.in_memory = sparse.issparse(source)
        indptr, indices, data = (
            getattr(source, name) if self.in_memory else source.group[name]
            for name in ("indptr", "indices", "data")
        )
        n_entries = min(indices.shape[0], data.shape[0])
        self.indptr = self._checked_indptr(indptr[:], self.shape[0], n_entries)
        self.indices, self.data = portable(indices), portable(data)

    def bytes_before(self, rows: slice) -> Array:
        return self.indptr[rows.start : rows.stop + 1] * (4 + self.itemsize)

    def read(self, rows: slice) -> Part:
        indptr = self.indptr[rows.start : rows.stop + 1]
        entries = slice(int(indptr[0]), int(indptr[-1]))
        indptr, indices = frozen(indptr - indptr[0]), self.indices[entries]
        ascending = self._check_indices(indptr, indices, self.shape[1])
        part = sparse_rows(indptr, indices, self.data[entries], self.shape[1])
        if ascending or not kernels.has_duplicates(part):
            return part
        merged = to_scipy(part)
        merged.sum_duplicates()
        return from_scipy(merged)


class ColumnMajorMatrix(Matrix):
    """CSC in memory. Rows are found by bisection in each column, so nothing is converted whole."""

    def __init__(self, source: Any, place: str) -> None:
        super().__init__(source, place)
        n_entries = min(len(source.indices), len(source.data))
        indptr = self._checked_indptr(source.indptr, self.shape[1], n_entries)
        indices, data = frozen(source.indices[: indptr[-1]]), source.data[: indptr[-1]]
        if not self._check_indices(indptr, indices, self.shape[0]):
            tidy = sparse.csc_array((data, indices, indptr), shape=self.shape, copy=True)
            tidy.sum_duplicates()
            indptr, indices, data = frozen(tidy.indptr, np.int64), frozen(tidy.indices), tidy.data
        self.indptr, self.indices, self.data = indptr, indices, frozen(data)
        self.row_bytes = len(data) * (4 + self.itemsize) // max(self.shape[0], 1) + 1

    def read(self, rows: slice) -> Part:
        starts, stops = (
            kernels.find_in_lines(self.indptr, self.indices, edge)
            for edge in (rows.start, rows.stop)
        )
        return rows_of_lines(starts, stops, self.indices, self.data, rows)


def open_matrix(source: Any, place: str) -> Matrix:
    """Wrap an array, a sparse matrix, an HDF5 or zarr element, or a Dask array."""
    if "dask.array" in sys.modules and isinstance(source, sys.modules["dask.array"].Array):
        from .chunks import DaskMatrix

        return DaskMatrix(source, place)
    if sparse.issparse(source):
        if source.format == "csc":
            return ColumnMajorMatrix(source, place)
        return RowMajorMatrix(source.tocsr(), place)
    if hasattr(source, "group"):  # anndata's sparse datasets
        if source.format == "csc":
            raise ValueError(
                f"{place} is stored by column (CSC), so each block of cells would need a scan of "
                f"the whole file. {CSC_ADVICE}"
            )
        return RowMajorMatrix(source, place)
    if isinstance(source, np.ma.MaskedArray):
        source = np.ma.filled(source.astype(float_type(source.dtype)), np.nan)
    return DenseMatrix(source if hasattr(source, "dtype") else np.asarray(source), place)
