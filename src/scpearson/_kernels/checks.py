"""Checks and totals of counts and of supplied means."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from .compilation import Array, kernel, summing_kernel
from .sparse import SparseRows, row

LARGEST = 1e15  # Above this a variance could overflow float32.


@register_jitable
def in_range(values: Any) -> Any:
    """Whether numbers can be counts, means or dispersions. NaN cannot."""
    return (values >= 0) & (values <= np.float32(LARGEST))


@kernel
def classify_values(data: Array) -> tuple[int, int, int, int]:
    """How many values are out of range, not whole, 0 and 1."""
    valid = fractional = zeros = ones = np.int32(0)  # Narrow sums take fewer vector lanes.
    for entry in range(len(data)):
        value = data[entry]
        valid = np.int32(valid + np.int32(in_range(value)))
        fractional = np.int32(fractional + np.int32(value != np.floor(value)))
        zeros = np.int32(zeros + np.int32(value == 0))
        ones = np.int32(ones + np.int32(value == 1))
    return len(data) - int(valid), int(fractional), int(zeros), int(ones)


@summing_kernel
def add_totals(counts: SparseRows, split: Array, cell_totals: Array, gene_totals: Array) -> None:
    """Fill `cell_totals`, and add to `gene_totals`, which is splits × genes."""
    for cell in range(len(cell_totals)):
        genes, values = row(counts, cell)
        totals = gene_totals[split[cell]]
        total = 0.0
        for entry in range(len(genes)):
            total += values[entry]
        cell_totals[cell] = total
        for entry in range(len(genes)):
            totals[genes[entry]] += values[entry]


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
