"""The first pass of every fit: totals, and for likelihood fits each gene's histogram of counts."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from .._blocks.counts import Counts
from .._blocks.parts import Block, frozen
from .._blocks.passes import Pass
from .._blocks.summary import Summary
from .._kernels.compilation import Array
from .._kernels.counts import SMALL_COUNTS, add_histogram

_VALUES = np.arange(1, SMALL_COUNTS)


@dataclass(frozen=True)
class CountTotals:
    cell_totals: Array
    gene_totals: Array  # splits × genes
    column_totals: Array  # of the whole matrix, which in raw may hold more genes


@dataclass(frozen=True)
class CountHistogram(CountTotals):
    """Arrays over splits × genes. "Others" are the counts that are large or fractional."""

    small: Array  # × the number of ones, twos, ...
    detected: Array
    squares: Array
    logs: Array  # Σ ln(1 + y)
    least_other: Array  # inf if there is none
    greatest_other: Array


def _add_histogram(split: Array, n_splits: int, block: Block, summary: Summary) -> None:
    counts = block.parts[0]
    shape = n_splits, counts.n_columns
    add_histogram(
        counts,
        frozen(split[block.rows], np.int32),
        summary.sums("small", (*shape, SMALL_COUNTS), np.uint32),
        summary.sums("others", (*shape, 3)),
        summary.peaks("extremes", (*shape, 2)),
    )


def summarise_counts(counts: Counts, split: Array) -> CountHistogram:
    n_splits = int(split.max()) + 1
    job = Pass(
        "Reading counts",
        partial(_add_histogram, split, n_splits),
        summary_bytes=128 * n_splits * len(counts.columns),
    )
    summary = counts.run(job, split=split)
    small, others, extremes = summary["small"][..., 1:], summary["others"], summary["extremes"]
    # einsum, unlike BLAS, gives genes with equal histograms exactly equal sums wherever they stand.
    detected, squares, logs = (
        np.einsum("sgv,v->sg", small, terms.astype(float)) + others[..., index]
        for index, terms in enumerate((_VALUES > 0, _VALUES**2, np.log1p(_VALUES)))
    )
    return CountHistogram(
        summary["cell totals"],
        summary["gene totals"].take(counts.columns, axis=1),
        summary["gene totals"].sum(axis=0),
        small,
        detected,
        squares,
        logs,
        -extremes[..., 1],
        extremes[..., 0],
    )


def members(codes: Array, n_codes: int) -> list[Array]:
    """The positions of each code, in order. Negative codes belong nowhere."""
    keys = codes.astype(np.int16) if n_codes < 2**15 else codes  # Short keys sort by radix.
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.searchsorted(codes[order], np.arange(n_codes)))[1:]
