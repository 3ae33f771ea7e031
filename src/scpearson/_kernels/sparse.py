"""The one sparse format that kernels read, and the ways into and out of it.

An output `indptr` has rows + 1 elements and starts with 0. Output `indices` and `data` are flat.
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from .compilation import Array, allocating_kernel, kernel
from .elementary import trailing_zeros


class SparseRows(NamedTuple):
    """CSR with no duplicate entries. Zeros may be stored, and indices may be unsorted."""

    indptr: Array  # (rows + 1,) int64, from 0
    indices: Array  # (entries,) uint32: unsigned indices need no test for wrapping around
    data: Array  # (entries,) float32 or float64
    n_columns: int


@register_jitable  # Its slices must count references if, and only if, its caller does.
def row(rows: SparseRows, index: int) -> tuple[Array, Array]:
    """The columns and values of one row."""
    start, stop = rows.indptr[index], rows.indptr[index + 1]
    return rows.indices[start:stop], rows.data[start:stop]


@kernel
def inspect_indices(indptr: Array, indices: Array) -> tuple[int, bool]:
    """The largest index, and whether indices rise strictly within each row.

    `indptr` is (rows + 1,), and `indices` (entries,).
    """
    descents, largest = 0, indices[0] if len(indices) else indices.dtype.type(0)
    following = indices[1:]
    for entry in range(len(following)):
        descents += following[entry] <= indices[entry]
        largest = max(largest, following[entry])
    for index in range(1, len(indptr) - 1):
        start = indptr[index]
        if indptr[index - 1] < start < len(indices):
            descents -= indices[start] <= indices[start - 1]
    return largest, descents == 0


@allocating_kernel
def has_duplicates(rows: SparseRows) -> bool:
    last_row = np.full(rows.n_columns, -1, np.int32)
    for index in range(len(rows.indptr) - 1):
        for column in row(rows, index)[0]:
            if last_row[column] == index:
                return True
            last_row[column] = index
    return False


@kernel
def compress(dense: Array, indptr: Array, indices: Array, data: Array) -> None:
    """Write the non-zeros of `dense` (rows × columns), found 64 at a time in a bit mask."""
    filled = np.uint64(0)
    one = np.uint64(1)
    for index in range(dense.shape[0]):
        for start in range(0, dense.shape[1], 64):
            values = dense[index, start : start + 64]
            mask = np.uint64(0)
            for bit in range(len(values)):
                mask |= np.uint64(values[bit] != 0) << np.uint64(bit)
            while mask:
                found = trailing_zeros(mask)
                indices[filled] = np.uint64(start) + found
                data[filled] = values[found]
                filled += one
                mask &= mask - one
        indptr[index + 1] = filled


@kernel
def expand(rows: SparseRows, first: int, out: Array) -> None:
    """Write the rows from `first` on into `out` (some rows × all columns), which holds zeros."""
    for index in range(len(out)):
        columns, values = row(rows, first + index)
        for entry in range(len(columns)):
            out[index, columns[entry]] = values[entry]


@kernel
def take(
    rows: SparseRows, chosen: Array, new_column: Array, indptr: Array, indices: Array, data: Array
) -> None:
    """Copy the `chosen` rows, renumbering columns and dropping those numbered −1.

    `chosen` is (output rows,), and `new_column` (input columns,).

    Every entry is written and only the kept ones are counted, since a branch here would be
    unpredictable. The output therefore needs room for every entry.
    """
    filled = np.uint64(0)
    for index in range(len(chosen)):
        columns, values = row(rows, chosen[index])
        for entry in range(len(columns)):
            column = new_column[columns[entry]]
            indices[filled] = column
            data[filled] = values[entry]
            filled += np.uint64(column >= 0)
        indptr[index + 1] = filled


@allocating_kernel
def find_in_lines(indptr: Array, indices: Array, value: int) -> Array:
    """The position (lines,) of the first index at or above `value` in each sorted line."""
    positions = np.empty(len(indptr) - 1, np.int64)
    for line in range(len(positions)):
        low, high = np.int64(indptr[line]), np.int64(indptr[line + 1])
        while low < high:
            middle = (low + high) >> 1
            below = indices[middle] < value
            low, high = (middle + 1, high) if below else (low, middle)
        positions[line] = low
    return positions


@allocating_kernel
def transpose(
    starts: Array, stops: Array, indices: Array, data: Array, first: int, out: SparseRows
) -> None:
    """Turn stretches of lines into rows: index `first` becomes row 0.

    `starts` and `stops` are (lines,), and bound the stretches in `indices` and `data`. `out` has
    a column for each line and room for all those entries, and its indptr holds zeros.
    """
    for line in range(len(starts)):
        for index in indices[starts[line] : stops[line]]:
            out.indptr[np.uint64(index - first + 1)] += 1
    for index in range(1, len(out.indptr)):
        out.indptr[index] += out.indptr[index - 1]
    filled = out.indptr.astype(np.uint64)
    for line in range(len(starts)):
        for entry in range(np.uint64(starts[line]), np.uint64(stops[line])):
            index = np.uint64(indices[entry] - first)
            position = filled[index]
            out.indices[position] = line
            out.data[position] = data[entry]
            filled[index] = position + np.uint64(1)


@kernel
def copy_in_tiles(source: Array, out: Array) -> None:
    """Copy a column-major matrix into a row-major one of its shape, without thrashing the cache."""
    for start in range(0, out.shape[1], 16):
        for index in range(out.shape[0]):
            for column in range(np.uint64(start), np.uint64(min(start + 16, out.shape[1]))):
                out[index, column] = source[index, column]
