"""Sets of cells whose means differ by depth alone. The fast routes all rest on them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._blocks.parts import frozen
from .._kernels.compilation import Array
from .._kernels.means import to_means
from .._kernels.nonzeros import StrataParameters
from .._kernels.residuals import STEEP_SLOPE, BlockParameters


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

    def of_rows(self, rows: slice) -> StrataParameters:
        per_cell = frozen(self.size_factors[rows], np.float64), frozen(self.code[rows], np.int32)
        shared = self.split, self.rates, self.log_rates, self.slope, self.phi, self.settings
        return StrataParameters(*per_cell, *map(frozen, shared))

    def parameters(self, stratum: Array, size_factors: Array) -> BlockParameters:
        """Of real or imagined cells. With slopes, their size factors must be above 0."""
        split = frozen(self.split[stratum], np.int32)
        scale, means, mean_row = size_factors, self.rates, stratum
        if self.is_sloped:
            log_size = np.log(size_factors)[:, None]
            means = _inverse_link(self.log_rates[stratum] + self.slope[split] * log_size)
            scale, mean_row = np.ones(len(means)), np.arange(len(means))
        return BlockParameters(
            frozen(scale, np.float64),
            means,
            frozen(mean_row, np.int32),
            frozen(self.phi),
            split,
            self.settings[split],
        )
