"""What a model is to the later steps: a mean and a variance for every entry."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from .._blocks.counts import Counts
from .._blocks.parts import Block, frozen
from .._kernels.compilation import Array
from .._kernels.residuals import STEEP_SLOPE, BlockParameters, to_means
from .design import Design, members


def block_parameters(
    scale: Array, means: Array, mean_row: Array, phi: Array, split: Array, settings: Array
) -> BlockParameters:
    """In the types that the kernels are compiled for. `phi` and `settings` are per split."""
    means_and_rows = frozen(scale, np.float64), frozen(means), frozen(mean_row, np.int32)
    by_split = frozen(phi), frozen(split, np.int32), settings.take(split, axis=0)
    return BlockParameters(*means_and_rows, *by_split, slope=frozen(np.empty((0, 0))))


def _inverse_link(eta: Array) -> Array:
    means = np.array(eta, np.float64, order="C")
    to_means(means.reshape(-1))
    return frozen(means)


@dataclass(frozen=True)
class Strata:
    """μ = rate · size factor^slope."""

    size_factors: Array  # per cell
    code: Array  # per cell
    split: Array  # per stratum
    log_rates: Array  # strata × genes
    slope: Array  # splits × genes; no rows if every slope is 1
    phi: Array  # splits × genes
    settings: Array  # splits × the fields of ResidualSettings

    @property
    def is_sloped(self) -> bool:
        return len(self.slope) > 0

    @property
    def is_steep(self) -> Array:
        """Marks the genes whose means cannot be interpolated over depth."""
        if not self.is_sloped:
            return np.zeros(self.phi.shape[1], bool)
        return (np.abs(self.slope) > STEEP_SLOPE).any(axis=0)

    @cached_property
    def rates(self) -> Array:
        return _inverse_link(self.log_rates)

    def of_rows(self, rows: slice | Array) -> BlockParameters:
        """With any slopes as they are, for the kernels that visit only non-zeros."""
        code, means = self.code[rows], self.log_rates if self.is_sloped else self.rates
        fields = self.size_factors[rows], means, code, self.phi, self.split[code], self.settings
        return block_parameters(*fields)._replace(slope=self.slope)

    def parameters(self, stratum: Array, size_factors: Array) -> BlockParameters:
        """Of real or imagined cells. With slopes, their size factors must be above 0."""
        split = self.split[stratum]
        scale, means, mean_row = size_factors, self.rates, stratum
        if self.is_sloped:
            log_size = np.log(size_factors)[:, None]
            means = _inverse_link(self.log_rates[stratum] + self.slope[split] * log_size)
            scale, mean_row = np.ones(len(means)), np.arange(len(means))
        return block_parameters(scale, means, mean_row, self.phi, split, self.settings)


class Status(IntEnum):
    """How a gene's fit went. Over several splits the highest is reported."""

    ok = 0
    absent_in_group = 1
    separated = 2
    not_converged = 3
    # From here on a gene has no information, and is never selected.
    few_cells = 4
    saturated = 5
    all_zero = 6
    not_fitted = 7


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    size_factors: Array  # per cell; 0 marks an empty cell
    split: Array  # per cell
    phi: Array  # splits × genes
    status: Array  # splits × genes
    floor: Array  # per split
    clip: Array  # per split; inf for none
    design: Design | None  # None where there is only an intercept, or only a rank
    rank: int | None  # per split, unless the design decides it
    amplification: Array  # per split
    # Splits × genes, if the splits share one rate for each gene: how far each departs from it.
    factors: Array | None = None

    PER_GENE: ClassVar[tuple[str, ...]]  # the fields whose last axis is genes

    @abstractmethod
    def parameters(self, block: Block) -> BlockParameters: ...

    @abstractmethod
    def df_resid(self, counts: Counts) -> tuple[Array, int]:
        """Each gene's degrees of freedom, and the rank of the whole fit."""

    @abstractmethod
    def split_design(self, cells: Array) -> Design | None:
        """The columns that were fitted to the cells of one split, unless only a rank is known."""

    @abstractmethod
    def stored_arrays(self) -> dict[str, Any]:
        """The fields, beyond those of every model, from which it can be rebuilt."""

    @abstractmethod
    def at_depth(self, depth: float) -> "Model":
        """The same model, if all cells had one size factor."""

    @property
    def strata(self) -> Strata | None:
        """The cells in sets whose means differ by depth alone, if there are few such sets."""
        return None

    @property
    def has_one_rate_per_gene(self) -> bool:
        """In each split: the means follow from depth alone."""
        return False

    def with_shared_rates(self) -> Any:
        """The same model without a design, if all cells share a rate for each gene. Or None."""
        return None

    def mean_counts(self, observed: Array) -> Array:
        """Each gene's mean μ, given its mean count. A fit makes the two equal."""
        return observed

    @property
    def row_bytes(self) -> int:
        """The work space that `parameters` needs for a cell."""
        return 0

    @property
    def n_splits(self) -> int:
        return len(self.phi)

    @property
    def n_genes(self) -> int:
        return self.phi.shape[1]

    @property
    def n_cells(self) -> int:
        """Without the empty cells."""
        return int(np.count_nonzero(self.size_factors))

    @cached_property
    def cells_by_split(self) -> list[Array]:
        return members(np.where(self.size_factors > 0, self.split, -1), self.n_splits)

    def chunks_of_splits(self) -> Iterator[tuple[int, Array]]:
        """Each split with its cells, a few at a time."""
        for split, cells in enumerate(self.cells_by_split):
            yield from ((split, cells[at : at + 2**14]) for at in range(0, len(cells), 2**14))

    @property
    def cells_per_split(self) -> Array:
        return np.bincount(self.split[self.size_factors > 0], minlength=self.n_splits)

    @property
    def depths(self) -> Array:
        """Size factors that are in proportion to molecules, also if amplification differs."""
        return self.size_factors * (self.amplification.min() / self.amplification)[self.split]

    @property
    def molecules_per_count(self) -> float:
        return float(self.depths.sum() / self.size_factors.sum() / self.amplification.min())

    @cached_property
    def residual_settings(self) -> Array:
        """Splits × the fields of `ResidualSettings`."""
        return np.column_stack([self.amplification, self.floor, self.clip])

    def select(self, genes: Array) -> Self:
        if np.array_equal(genes, np.arange(self.n_genes)):
            return self
        arrays = {name: getattr(self, name) for name in self.PER_GENE}
        return replace(
            self, **{name: a.take(genes, axis=-1) for name, a in arrays.items() if a is not None}
        )

    def clipped_at(self, clip: float | Array | None) -> Self:
        return self if clip is None else replace(self, clip=np.full(self.n_splits, clip, float))

    def _with_means(self, rows: slice, means: Array) -> BlockParameters:
        """The parameters of a block whose every mean is written out."""
        ones, each = np.ones(len(means)), np.arange(len(means))
        return block_parameters(
            ones, means, each, self.phi, self.split[rows], self.residual_settings
        )


def means_of(parameters: BlockParameters) -> Array:
    return parameters.scale[:, None] * parameters.means[parameters.mean_row]
