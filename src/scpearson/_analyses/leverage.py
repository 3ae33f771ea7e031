"""How much of its variance a residual keeps, once the fit has moved towards its own count."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._kernels.compilation import Array
from .._kernels.residuals import variance
from .._models.design import Design, LeastSquares
from .._models.model import Model

_N_TYPICAL_GENES, _ROWS_AT_ONCE = 4, 2**14
_SMALL_SPLIT = 200  # Up to here the whole hat matrix is cheap.
_SATURATED = 1e-6


def _hat_values(design: Design, weights: Array) -> Array:
    fit, starts = LeastSquares(design, weights), range(0, len(weights), _ROWS_AT_ONCE)
    chunks = (design.matrix[start : start + _ROWS_AT_ONCE] for start in starts)
    return weights * np.concatenate([(fit.coordinates(x.T) ** 2).sum(axis=0) for x in chunks])


def _second_order(design: Design | None) -> float:
    """κ, from expanding the Pearson statistic of a gamma GLM in φ. It is 1 for separate groups."""
    if design is None or (n_cells := design.matrix.shape[0]) > _SMALL_SPLIT:
        return 1.0
    basis = LeastSquares(design, np.ones(n_cells)).coordinates(design.matrix.T)
    residual_maker = np.eye(n_cells) - basis.T @ basis
    kept = residual_maker.diagonal()
    loss = (2 * kept**2 - kept / 2).sum() - 1.5 * (residual_maker**3).sum()
    return max(loss / scale, 0.0) if (scale := kept @ (1 - kept)) > _SATURATED else 1.0


@dataclass(frozen=True)
class Leverage:
    model: Model

    @cached_property
    def _splits(self) -> list[tuple[Array, Design | None]]:
        occupied = filter(len, self.model.cells_by_split)
        return [(cells, self.model.split_design(cells)) for cells in occupied]

    @cached_property
    def _kappa(self) -> float:
        return float(np.mean([_second_order(design) for _, design in self._splits]))

    def expected_square(self, h: Any, phi: Any) -> Array:
        """E r² = (1 − h) / (1 + κφh) at leverage h. It is exact for equally deep replicates.

        The denominator is there because the fitted mean also enters the variance.
        """
        return np.where(h < 1 - _SATURATED, (1 - h) / (1 + self._kappa * phi * h), 0.0)

    def expected_by_cell(self, mean: Array, phi: Array) -> Array:
        """Each cell's E r², averaged over genes with these `mean` counts and dispersions.

        A gene's leverages follow its weights μ²/V, which lie between equal and proportional to
        depth. So a few typical genes, from along that range, stand for all.
        """
        model, order = self.model, np.lexsort((mean, mean * phi))
        depth = model.size_factors * (model.n_cells / model.size_factors.sum())
        expected = np.zeros(len(depth))
        for genes in np.array_split(order, min(_N_TYPICAL_GENES, len(order))):
            typical_mean, typical_phi = np.median(mean[genes]), phi[genes].mean()
            for cells, design in self._splits:
                mu, evenly = typical_mean * depth[cells], (model.rank or 0) / len(cells)
                weights = mu**2 / variance(mu, typical_phi, model.amplification)
                h = evenly if design is None else _hat_values(design, weights)
                expected[cells] += self.expected_square(h, typical_phi) * len(genes) / len(order)
        return expected
