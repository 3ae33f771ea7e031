"""What every method is given, and what it says of itself."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from .._blocks.counts import Counts
from .._kernels.compilation import Array
from .count_summary import CountHistogram, CountTotals, members, summarise_counts
from .model import Status
from .regression import Regression

Sums = TypeVar("Sums", bound=CountTotals)

_LEAST_CELLS_TO_CLIP = 100  # With fewer, √n would cut ordinary values.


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
