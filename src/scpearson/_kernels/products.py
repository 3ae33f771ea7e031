"""Products with a sparse factor, added to float64 sums in place, and with smoothing weights."""

import numpy as np

from .compilation import Array, allocating_kernel, kernel, summing_kernel
from .elementary import exp
from .sparse import SparseRows, row


@summing_kernel
def dot(left: Array, right: Array) -> float:
    """`right` may be the longer."""
    total = 0.0
    for index in range(len(left)):
        total += left[index] * right[index]
    return total


@kernel
def add_sparse_cross(
    left: SparseRows, right: SparseRows, weights: Array, cross: Array, squares: Array
) -> None:
    """cross += leftᵀ W right, and squares += the diagonal of rightᵀ W right."""
    for cell in range(len(weights)):
        genes, values = row(right, cell)
        for entry in range(len(genes) if len(squares) else 0):
            value = np.float64(values[entry])
            squares[genes[entry]] += weights[cell] * value * value
        columns, factors = row(left, cell)
        for term in range(len(columns)):
            target, factor = cross[columns[term]], weights[cell] * factors[term]
            for entry in range(len(genes)):
                target[genes[entry]] += factor * values[entry]


@kernel
def add_dense_cross(
    left: SparseRows, right: Array, weights: Array, cross: Array, squares: Array
) -> None:
    """As `add_sparse_cross`, in strips of genes whose sums stay in the nearest cache."""
    for start in range(0, right.shape[1], 1024):
        stop = start + 1024
        strip_squares = squares[start:stop]
        for cell in range(len(weights)):
            values, weight = right[cell, start:stop], weights[cell]
            for gene in range(len(strip_squares)):
                value = np.float64(values[gene])
                strip_squares[gene] += weight * value * value
            for term in range(left.indptr[cell], left.indptr[cell + 1]):
                target, factor = cross[left.indices[term], start:stop], weight * left.data[term]
                for gene in range(len(values)):
                    target[gene] += factor * values[gene]


@allocating_kernel
def add_half_gram(rows: SparseRows, out: Array) -> None:
    """Add H, where H + Hᵀ = rowsᵀ rows.

    Entries are visited column by column, so that one row of `out` stays in the nearest cache.
    """
    starts = np.zeros(rows.n_columns + 1, np.uint32)
    for column in rows.indices:
        starts[column + 1] += 1
    for column in range(rows.n_columns):
        starts[column + 1] += starts[column]
    stretches = np.empty((len(rows.indices), 2), np.uint32)
    for index in range(len(rows.indptr) - 1):
        for entry in range(rows.indptr[index], rows.indptr[index + 1]):
            column = rows.indices[entry]
            stretches[starts[column], 0] = entry
            stretches[starts[column], 1] = rows.indptr[index + 1]
            starts[column] += 1
    for stretch in range(len(stretches)):
        first, stop = np.uint64(stretches[stretch, 0]), np.uint64(stretches[stretch, 1])
        column, value = rows.indices[first], np.float64(rows.data[first])
        out[column, column] += value * value / 2
        for other in range(first + np.uint64(1), stop):
            out[column, rows.indices[other]] += value * rows.data[other]


@kernel
def add_product(rows: SparseRows, dense: Array, out: Array) -> None:
    """out += rows · dense, four entries at a time to spare loads and stores of `out`."""
    for index in range(len(out)):
        columns, values = row(rows, index)
        rest = len(columns) // 4 * 4
        for entry in range(0, rest, 4):
            i, j, k, m = columns[entry], columns[entry + 1], columns[entry + 2], columns[entry + 3]
            a, b, c, d = values[entry], values[entry + 1], values[entry + 2], values[entry + 3]
            for at in range(dense.shape[1]):
                total = a * dense[i, at] + b * dense[j, at] + c * dense[k, at] + d * dense[m, at]
                out[index, at] += total
        for entry in range(rest, len(columns)):
            column, value = columns[entry], values[entry]
            for component in range(dense.shape[1]):
                out[index, component] += value * dense[column, component]


@allocating_kernel
def gaussian_sums(x: Array, columns: Array, at: Array, starts: Array, stops: Array) -> Array:
    """Σ exp(−(x − at)²/2) · column, over x[start:stop], as columns × points of `at`.

    `x` is sorted, `columns` is columns × len(x), and `starts` and `stops` go with `at`.
    """
    sums = np.empty((len(columns), len(at)))
    work = np.empty(len(x))
    for point in range(len(at)):
        near = x[starts[point] : stops[point]]
        weights = work[: len(near)]
        for index in range(len(near)):
            weights[index] = exp(-0.5 * (near[index] - at[point]) ** 2)
        for column in range(len(columns)):
            sums[column, point] = dot(weights, columns[column, starts[point] :])
    return sums
