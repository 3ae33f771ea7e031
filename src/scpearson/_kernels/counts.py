"""Checks, totals and histograms of counts, and the moments that stand for them in a likelihood."""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from .compilation import (
    Array,
    allocating_kernel,
    allocating_sum,
    kernel,
    scalar_kernel,
    summing_kernel,
)
from .elementary import trailing_zeros
from .sparse import SparseRows, row

LARGEST = 1e15  # Above this a variance could overflow float32.
SMALL_COUNTS = 16  # Whole numbers below this are tallied one by one.
DEPTH_NODES = 16
VALUE_NODES = 12
LOWEST_OCTAVE = -20
FINE_BINS_PER_OCTAVE = 1024  # Exact for whole numbers up to 2,048.
FINE_BINS = 70 * FINE_BINS_PER_OCTAVE
_BATCH = 136  # non-zeros at a time, so that their polynomials stay in the first cache


@register_jitable
def in_range(values: Any) -> Any:
    """Whether numbers can be counts, means or dispersions. NaN cannot."""
    return (values >= 0) & (values <= np.float32(LARGEST))


@summing_kernel
def add_totals(counts: SparseRows, split: Array, by_cell: Array, by_gene: Array) -> tuple[int, int]:
    """Returns how many values are out of range, and how many are not whole.

    `by_cell`, cells × 3, is set to each cell's total, and its numbers of non-zeros and of ones.
    `by_gene`, splits × genes, gains the genes' totals.
    """
    n_invalid = n_fractional = 0
    for cell in range(len(by_cell)):
        genes, values = row(counts, cell)
        total, totals = 0.0, by_gene[split[cell]]
        valid = fractional = zeros = ones = np.int32(0)  # Narrow sums take fewer vector lanes.
        for entry in range(len(genes)):
            value = values[entry]
            total += value
            valid = np.int32(valid + np.int32(in_range(value)))
            fractional = np.int32(fractional + np.int32(value != np.floor(value)))
            zeros = np.int32(zeros + np.int32(value == 0))
            ones = np.int32(ones + np.int32(value == 1))
        by_cell[cell, 0], by_cell[cell, 1], by_cell[cell, 2] = total, len(genes) - zeros, ones
        n_invalid, n_fractional = (
            n_invalid + len(genes) - int(valid),
            n_fractional + int(fractional),
        )
        for entry in range(len(genes)):
            totals[genes[entry]] += values[entry]
    return n_invalid, n_fractional


@summing_kernel
def inspect_means(
    counts: SparseRows, means: Array, cell_totals: Array, gene_totals: Array, zeros: Array
) -> int:
    """Total `means`, cells × genes, and count each gene's zeros. Returns the impossible means."""
    faults = 0
    for cell in range(len(means)):
        line = means[cell]
        total = 0.0
        valid = np.int32(0)
        for gene in range(len(line)):
            mean = line[gene]
            total += mean
            gene_totals[gene] += mean
            zeros[gene] += np.uint32(mean == 0)
            valid = np.int32(valid + np.int32(in_range(mean)))
        cell_totals[cell] = total
        faults += len(line) - int(valid)
        genes, values = row(counts, cell)
        for entry in range(len(genes)):
            if line[genes[entry]] == 0:
                faults += values[entry] > 0
    return faults


@scalar_kernel
def _is_small_count(value: float) -> bool:
    return (value < SMALL_COUNTS) & (value == np.floor(value))


@kernel
def add_histogram(
    counts: SparseRows, split: Array, histogram: Array, sums: Array, peaks: Array
) -> None:
    """Add to three arrays that are splits × genes × a last axis.

    `histogram` counts each small whole number. Of the other values, `sums` holds n, Σy² and
    Σln(1 + y), and `peaks` the maxima of y and of −y.
    """
    for cell in range(len(split)):
        genes, values = row(counts, cell)
        group = np.uint32(split[cell])
        for entry in range(len(genes)):
            gene, value = genes[entry], np.float64(values[entry])
            if _is_small_count(value):
                histogram[group, gene, np.uint32(value)] += np.uint32(1)
            else:
                sums[group, gene, 0] += 1
                sums[group, gene, 1] += value * value
                sums[group, gene, 2] += math.log(1 + value)
                peaks[group, gene, 0] = max(peaks[group, gene, 0], value)
                peaks[group, gene, 1] = max(peaks[group, gene, 1], -value)


@allocating_kernel
def add_fine_histogram(counts: SparseRows, cells: Array, included: Array, out: Array) -> None:
    """Bin non-zeros into `out`, of length FINE_BINS, by the leading bits of their float32 form.

    `cells` are the rows to take, and `included` is a mask of the genes.
    """
    first = (127 + LOWEST_OCTAVE) * FINE_BINS_PER_OCTAVE
    ones = 0  # The commonest value is counted apart: updates of one bin wait for each other.
    for cell in cells:
        genes, values = row(counts, cell)
        others = np.empty(len(genes), np.uint32)
        filled = np.uint64(0)
        for entry in range(len(genes)):
            value, wanted = np.float32(values[entry]), included[genes[entry]]
            others[filled] = np.maximum((value.view(np.int32) >> 13) - first, 0)
            ones += wanted & (value == 1)
            filled += np.uint64(wanted & (value != 1) & (value > 0))
        for index in others[:filled]:
            out[index] += 1
    out[-LOWEST_OCTAVE * FINE_BINS_PER_OCTAVE] += ones


@scalar_kernel
def _add_chebyshev(position: float, weight: float, out: Array) -> None:
    """out[k] += weight · Tₖ(position)."""
    current, following = weight, weight * position
    for degree in range(len(out)):
        out[degree] += current
        current, following = following, 2 * position * following - current


@kernel
def add_cell_moments(interval: Array, position: Array, out: Array) -> None:
    """out[interval, k] += Tₖ(position), for each cell."""
    for cell in range(len(interval)):
        _add_chebyshev(position[cell], 1.0, out[interval[cell]])


@kernel
def _fill_chebyshev(positions: Array, cells: Array, out: Array) -> None:
    """out[k, i] = out[0, i] · Tₖ(positions[cells[i]]). The last row of `out` is work space."""
    last = len(out) - 1
    for index in range(len(cells)):
        out[last, index] = positions[cells[index]]
    for degree in range(1, last):
        # T₁ = x T₀, and from there on Tₖ = 2x Tₖ₋₁ − Tₖ₋₂.
        factor, share, before = (1.0, 0.0, 0) if degree == 1 else (2.0, 1.0, degree - 2)
        x, previous, earlier, current = out[last], out[degree - 1], out[before], out[degree]
        for index in range(len(cells)):
            current[index] = factor * x[index] * previous[index] - share * earlier[index]


@allocating_sum
def add_column_moments(
    counts: Array, genes: Array, cells: Array, starts: Array, positions: Array, out: Array
) -> None:
    """out[i, interval, j, k] += y · Tⱼ(position in the covariate) · Tₖ(position in log depth).

    y is from row genes[i] of `counts`, which is dense genes × all cells. `cells` are its columns
    in order of interval, `starts` (intervals + 1) cuts them, and `positions` is 2 × len(cells).
    """
    found = np.empty(_BATCH, np.uint64)
    by_covariate = np.empty((out.shape[2] + 1, _BATCH))
    by_depth = np.ones((DEPTH_NODES + 1, _BATCH))
    for index in range(len(genes)):
        column = counts[genes[index]]
        for interval in range(len(starts) - 1):
            cell, stop = starts[interval], starts[interval + 1]
            while cell < stop:
                # Non-zeros are found 32 at a time in a bit mask: a branch would mispredict.
                n_found = np.uint64(0)
                while cell < stop and n_found + 32 <= _BATCH:
                    mask, n_cells = np.uint64(0), min(stop - cell, np.uint64(32))
                    for bit in range(n_cells):
                        mask |= np.uint64(column[cells[cell + bit]] != 0) << bit
                    while mask:
                        place = cell + trailing_zeros(mask)
                        by_covariate[0, n_found], found[n_found] = column[cells[place]], place
                        mask, n_found = mask & (mask - np.uint64(1)), n_found + np.uint64(1)
                    cell += n_cells
                _fill_chebyshev(positions[0], found[:n_found], by_covariate)
                _fill_chebyshev(positions[1], found[:n_found], by_depth)
                for j in range(out.shape[2]):
                    for k in range(0, DEPTH_NODES, 4):  # Four sums share each load.
                        a = b = c = d = 0.0
                        for entry in range(n_found):
                            weight = by_covariate[j, entry]
                            a += weight * by_depth[k, entry]
                            b += weight * by_depth[k + 1, entry]
                            c += weight * by_depth[k + 2, entry]
                            d += weight * by_depth[k + 3, entry]
                        out[index, interval, j, k] += a
                        out[index, interval, j, k + 1] += b
                        out[index, interval, j, k + 2] += c
                        out[index, interval, j, k + 3] += d


@allocating_kernel
def add_depth_moments(
    counts: SparseRows, interval: Array, position: Array, squared: bool, out: Array
) -> None:
    """out[interval, gene, k] += y · Tₖ(the cell's position in its interval of log depth), or y²."""
    basis = np.empty(DEPTH_NODES)
    for cell in range(len(interval)):
        genes, values = row(counts, cell)
        basis[:] = 0.0
        _add_chebyshev(position[cell], 1.0, basis)
        moments = out[interval[cell]]
        for entry in range(len(genes)):
            gene, value = genes[entry], np.float64(values[entry])
            value = value * value if squared else value
            for degree in range(out.shape[2]):  # A loop of known length would not vectorise.
                moments[gene, degree] += value * basis[degree]


@kernel
def add_value_moments(counts: SparseRows, row_of_octave_zero: Array, out: Array) -> None:
    """For values that are not small whole numbers, sum Tₖ(position within the octave).

    `out` is rows × VALUE_NODES, and a gene's octave e has row row_of_octave_zero[gene] + e.
    """
    smallest = 2.0**LOWEST_OCTAVE
    for entry in range(len(counts.data)):
        value = np.float64(counts.data[entry])
        if not _is_small_count(value):
            # Near zero the likelihood is linear in y, so a tiny value is a share of a larger one.
            mantissa, exponent = math.frexp(max(value, smallest))
            moments = out[row_of_octave_zero[counts.indices[entry]] + exponent - 1]
            _add_chebyshev(4 * mantissa - 3, min(value / smallest, 1.0), moments)
