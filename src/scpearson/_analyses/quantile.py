"""Randomised quantile residuals (Dunn and Smyth 1996): Φ⁻¹(F(y − 1) + u · P(y)), with u uniform."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import special

from .._blocks.parts import Block, as_dense
from .._kernels.compilation import Array
from .._kernels.likelihood import FAR_TAIL, log_zero_probabilities, randomised_cdf
from .._kernels.residuals import variance
from .._models.model import Model, means_of

_POISSON = 1e-10  # the share of the variance beyond Poisson's, below which there is none
_UPPER_TAIL = 1e-4  # Closer to 1 than this, a sum from 0 has lost too many digits.


def _mix(keys: Array) -> Array:
    """The finaliser of SplitMix64: each bit of a key changes about half the bits of the result."""
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> 31)


def _keys(names: pd.Index, seed: np.uint64) -> Array:
    keys = pd.util.hash_array(names.to_numpy(object), categorize=False)
    if not names.is_unique:
        keys = keys + pd.Series(keys).groupby(keys).cumcount().to_numpy(np.uint64)
    return _mix(keys ^ seed)


class Uniforms(NamedTuple):
    """A random number for every entry, which depends only on the seed and the entry's names."""

    cell_keys: Array
    gene_keys: Array

    @classmethod
    def of(cls, cells: pd.Index, genes: pd.Index, rng: Any) -> Self:
        seeds = np.random.default_rng(rng).integers(2**64, size=2, dtype=np.uint64)
        return cls(_keys(cells, seeds[0]), _keys(genes, seeds[1]))

    def select(self, genes: Array) -> Self:
        return self._replace(gene_keys=self.gene_keys[genes])

    def of_rows(self, rows: slice | Array) -> Array:
        """Cells × genes, strictly between 0 and 1."""
        return ((_mix(self.cell_keys[rows, None] + self.gene_keys) >> 12) + 0.5) / 2**52


def _tail(y: Array, mu: Array, p: Array, q: Array, upper: Array) -> Array:
    """P(Y ≥ y) where `upper`, and P(Y < y) elsewhere. p = μ/V and q = 1 − p, and y ≥ 1."""
    out, poisson = np.empty(len(y)), q < _POISSON
    for own, gamma in ((poisson & upper, special.gammainc), (poisson & ~upper, special.gammaincc)):
        out[own] = gamma(y[own], mu[own])
    # P(Y ≥ y) = I_q(y, θ) = 1 − I_p(θ, y). Only the smaller of p and q is known to full precision.
    theta, by_q = mu * p / np.maximum(q, _POISSON), q < p
    a, b, x = np.where(by_q, y, theta), np.where(by_q, theta, y), np.minimum(p, q)
    for side, beta in ((upper == by_q, special.betainc), (upper != by_q, special.betaincc)):
        own = side & ~poisson
        out[own] = beta(a[own], b[own], x[own])
    return out


def _log_far_tail(y: Array, mu: Array, p: Array, q: Array, log_zero: Array, u: Array) -> Array:
    """So far out, the probabilities beyond y fall as a geometric series does."""
    rate = mu * p
    theta = rate / np.maximum(q, _POISSON)
    log_mass = log_zero + np.where(
        q < _POISSON,
        y * np.log(mu) - special.gammaln(y + 1),
        special.xlogy(y, q) - np.log(y) - special.betaln(theta, y),
    )
    ratio = np.where(y > mu, (rate + q * y) / (y + 1), y / (rate + q * (y - 1)))
    beyond = ratio / np.maximum(1 - ratio, np.finfo(float).eps)
    return log_mass + np.log(beyond + np.where(y > mu, 1 - u, u))


def _of_non_zeros(y: Array, mu: Array, phi: Array, log_zero: Array, u: Array) -> Array:
    """Each count is placed from its own end of the distribution, where nothing rounds to 1."""
    total, upper = variance(mu, phi, 1), y > mu
    p, q = mu / total, variance(mu, phi, 0) / total
    tail = (1 - u) * _tail(y, mu, p, q, upper) + u * _tail(y + 1, mu, p, q, upper)
    log_tail, far = np.log(tail.clip(FAR_TAIL, np.nextafter(1, 0))), tail < FAR_TAIL
    log_tail[far] = _log_far_tail(*(each[far] for each in (y, mu, p, q, log_zero, u)))
    return np.where(upper, -1, 1) * special.ndtri_exp(log_tail)


def _from_tails(y: Array, mu: Array, phi: Array, u: Array) -> Array:
    log_zero, found = log_zero_probabilities(mu, phi, 1.0), y > 0
    values = special.ndtri_exp(log_zero + np.log(u))
    values[found] = _of_non_zeros(y[found], mu[found], phi[found], log_zero[found], u[found])
    return values


def quantile_residuals(y: Array, mu: Array, phi: Array, amplification: Any, u: Array) -> Array:
    """Of the molecules behind the counts, and 0 where μ is 0."""
    out, observed = np.zeros(y.shape), mu > 0
    y, mu = np.maximum(np.rint(y / amplification), y >= 1), mu / amplification
    y, mu, phi, u = (each[observed].astype(np.float64) for each in (y, mu, phi, u))
    below = randomised_cdf(y, mu, phi, u)
    values, rest = special.ndtri(below), np.flatnonzero(~(below < 1 - _UPPER_TAIL))
    values[rest] = _from_tails(y[rest], mu[rest], phi[rest], u[rest])
    out[observed] = values
    return out


def quantile_block(uniforms: Uniforms, model: Model, dtype: Any, block: Block) -> Array:
    parameters = model.parameters(block)
    y, mu, phi = as_dense(block.parts[0]), means_of(parameters), parameters.phi[parameters.phi_row]
    amplification = model.amplification[model.split[block.rows], None]
    values = quantile_residuals(y, mu, phi, amplification, uniforms.of_rows(block.rows))
    return values.astype(dtype, copy=False)
