"""Checks and sums of raw counts, and the moments that stand in for them in a likelihood."""

import math

import numpy as np

from .compilation import Array, kernel, scalar_kernel, summing_kernel
from .sparse import SparseRows, row

LARGEST = 1e15  # Above this a variance could overflow float32.
SMALL_COUNTS = 16  # Whole numbers below this are tallied one by one.
DEPTH_NODES = 16
VALUE_NODES = 12
LOWEST_OCTAVE = -20
FINE_BINS_PER_OCTAVE = 1024  # Exact for whole numbers up to 2,048.
FINE_BINS = 70 * FINE_BINS_PER_OCTAVE


@kernel
def count_faults(data: Array) -> tuple[int, int]:
    """How many values are out of range (NaN too), and how many are not whole."""
    invalid = fractional = 0
    for entry in range(len(data)):
        value = data[entry]
        invalid += not ((value >= 0) & (value <= np.float32(LARGEST)))
        fractional += value != np.floor(value)
    return invalid, fractional


@summing_kernel
def add_totals(counts: SparseRows, split: Array, cell_totals: Array, gene_totals: Array) -> None:
    for cell in range(len(cell_totals)):
        genes, values = row(counts, cell)
        totals = gene_totals[split[cell]]
        total = 0.0
        for entry in range(len(genes)):
            total += values[entry]
        cell_totals[cell] = total
        for entry in range(len(genes)):
            totals[genes[entry]] += values[entry]


@scalar_kernel
def _is_small_count(value: float) -> bool:
    return (value < SMALL_COUNTS) & (value == np.floor(value))


@kernel
def add_tallies(counts: SparseRows, split: Array, tally: Array, sums: Array, peaks: Array) -> None:
    """Tally small counts. Of the others keep n, Σy² and Σln(1 + y), and the peaks of y and −y."""
    for cell in range(len(split)):
        genes, values = row(counts, cell)
        group = np.uint32(split[cell])
        for entry in range(len(genes)):
            gene, value = genes[entry], np.float64(values[entry])
            if _is_small_count(value):
                tally[group, gene, np.uint32(value)] += np.uint32(1)
            else:
                sums[group, gene, 0] += 1
                sums[group, gene, 1] += value * value
                sums[group, gene, 2] += math.log(1 + value)
                peaks[group, gene, 0] = max(peaks[group, gene, 0], value)
                peaks[group, gene, 1] = max(peaks[group, gene, 1], -value)


@kernel
def add_fine_histogram(counts: SparseRows, cells: Array, included: Array, out: Array) -> None:
    """Bin the non-zeros of the included genes by the leading bits of their float32 form."""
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
def add_column_moments(counts: Array, interval: Array, position: Array, out: Array) -> None:
    """As `add_depth_moments`, from dense genes × cells into out[gene, interval, k]."""
    for gene in range(len(counts)):
        for cell in range(len(interval)):
            if counts[gene, cell] != 0:
                _add_chebyshev(position[cell], counts[gene, cell], out[gene, interval[cell]])


@kernel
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
            for degree in range(len(basis)):
                moments[gene, degree] += value * basis[degree]


@kernel
def add_value_moments(counts: SparseRows, row_of_octave_zero: Array, out: Array) -> None:
    """For values that were not tallied, sum Tₖ(position within the octave) by gene and octave."""
    smallest = 2.0**LOWEST_OCTAVE
    for entry in range(len(counts.data)):
        value = np.float64(counts.data[entry])
        if not _is_small_count(value):
            # Near zero the likelihood is linear in y, so a tiny value is a share of a larger one.
            mantissa, exponent = math.frexp(max(value, smallest))
            moments = out[row_of_octave_zero[counts.indices[entry]] + exponent - 1]
            _add_chebyshev(4 * mantissa - 3, min(value / smallest, 1.0), moments)
