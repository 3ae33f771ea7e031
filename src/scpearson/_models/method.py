"""What every method is given, from a first pass over the counts, and what it says of itself."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from .._blocks.counts import Counts
from .._blocks.iteration import Pass, Summary
from .._blocks.parts import Block, frozen
from .._kernels.compilation import Array
from .._kernels.counts import SMALL_COUNTS, add_histogram
from .design import members
from .model import Status
from .regression import Regression

_VALUES = np.arange(1, SMALL_COUNTS)
Sums = TypeVar("Sums", bound="CountTotals")

_LEAST_CELLS_TO_CLIP = 100  # With fewer, √n would cut ordinary values.


@dataclass(frozen=True)
class CountTotals:
    cell_totals: Array
    gene_totals: Array  # splits × genes
    column_totals: Array  # of the whole matrix, which in raw may hold more genes
    non_zeros_and_ones: Array  # cells × 2


@dataclass(frozen=True)
class CountHistogram(CountTotals):
    """Arrays over splits × genes. "Others" are the counts that are large or fractional."""

    small: Array  # × the number of ones, twos, ...
    detected: Array
    squares: Array
    logs: Array  # Σ ln(1 + y)
    least_other: Array  # inf if there is none
    greatest_other: Array


def _totals(counts: Counts, summary: Summary) -> tuple[Array, Array, Array, Array]:
    cells, genes = summary["cell totals"], summary["gene totals"]
    own = genes.take(counts.columns, axis=1)
    return cells, own, genes.sum(axis=0), summary["non-zeros and ones"]


def total_counts(counts: Counts, split: Array) -> CountTotals:
    return CountTotals(*_totals(counts, counts.run(split=split)))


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
    least, greatest = -extremes[..., 1], extremes[..., 0]
    return CountHistogram(
        *_totals(counts, summary), small, detected, squares, logs, least, greatest
    )


def default_clip(n_cells: int) -> float:
    return float(np.sqrt(n_cells)) if n_cells >= _LEAST_CELLS_TO_CLIP else np.inf


@dataclass(frozen=True, kw_only=True)
class FitData(Generic[Sums]):
    counts: Counts
    summary: Sums
    size_factors: Array
    split: Array
    split_names: list[str]  # for messages; none without splits
    gene_names: pd.Index
    is_gene: Array  # False for antibodies and guides, which must not shape what genes share

    @property
    def shape(self) -> tuple[int, int]:
        n_splits, n_genes = self.summary.gene_totals.shape
        return n_splits, n_genes

    @cached_property
    def cells(self) -> list[Array]:
        """Those of each split, without the empty ones."""
        return members(np.where(self.size_factors > 0, self.split, -1), self.shape[0])

    @cached_property
    def gene_order(self) -> Array:
        """Each gene's place in the alphabet, to break ties."""
        return np.argsort(np.argsort(self.gene_names.to_numpy(str), kind="stable"))

    def where(self, split: int) -> str:
        return f" in {self.split_names[split]!r}" if self.split_names else ""

    def mean_and_variance(self: "FitData[CountHistogram]", split: int) -> tuple[Array, Array]:
        """Of each gene's counts, the variance over n − 1."""
        totals, n = self.summary.gene_totals[split], max(len(self.cells[split]), 1)
        # In this form whole counts give an exact answer to "is the variance above the mean?".
        spread = n * self.summary.squares[split] - totals**2
        return totals / n, spread / (n * max(n - 1, 1))

    def mean_depth(self, split: int) -> float:
        cells, others = self.cells[split], self.summary.gene_totals[split, ~self.is_gene].sum()
        return float((self.summary.cell_totals[cells].sum() - others) / len(cells))

    def log_rates(self) -> Array:
        """The Poisson estimate for a mean in proportion to size: splits × genes."""
        sizes = np.bincount(self.split, self.size_factors, self.shape[0])[:, None]
        with np.errstate(divide="ignore"):
            return np.log(self.summary.gene_totals / np.where(sizes > 0, sizes, 1))

    def model(self, status: Array | int = Status.ok, floor: Any = 0.0, **fit: Any) -> Regression:
        """An unclipped model with the given parameters."""
        n_splits, fit = self.shape[0], {"design": None, "rank": None} | fit
        return Regression(
            size_factors=self.size_factors,
            split=self.split,
            status=np.where(self.summary.gene_totals > 0, status, Status.all_zero).astype(np.int8),
            floor=np.full(n_splits, floor, float),
            clip=np.full(n_splits, np.inf),
            amplification=np.ones(n_splits),
            **fit,
        )


@dataclass(frozen=True)
class Method:
    fit: Callable[..., Regression]  # from a `FitData` and the options that the user gave
    # The keywords of `fit_nb` that it takes, each with its choices if it has any.
    options: dict[str, tuple[str, ...]] = field(default_factory=dict)
    summarise: Callable[[Counts, Array], CountTotals] = summarise_counts
    bytes_per_gene: int = 600  # in each split
    is_one_pass: bool = False
    clips: bool = True  # by default
    dispersion: str = ""  # where φ comes from, unless the options say otherwise
