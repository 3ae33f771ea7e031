"""Negative-binomial probabilities, and the score for φ in forms that stay accurate as φ → 0."""

import math

import numpy as np

from .compilation import Array, allocating_kernel, kernel, scalar_kernel
from .elementary import exp, log1p
from .residuals import variance

_ASYMPTOTIC_THETA = 12.0
# B₂ₖ / 2k in the asymptotic series of the digamma function.
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760)
_CURVATURE_SERIES = tuple((-1) ** power * (power + 1) / (power + 2) for power in range(7, -1, -1))
FAR_TAIL = 1e-200  # Smaller probabilities are taken in logarithms, well before they underflow.
_LONGEST_SUM = 1000  # Beyond it, the incomplete beta function is quicker.


@scalar_kernel
def mean_term(mu: float, phi: float) -> float:
    """(ln(1 + φμ) − φμ / (1 + φμ)) / φ²."""
    z = phi * mu
    series = 0.0
    for coefficient in _CURVATURE_SERIES:
        series = series * z + coefficient
    direct = (log1p(z) - z * (1 / (1 + z))) * (1 / (phi * phi))
    return mu * mu * series if z < 0.01 else direct


@allocating_kernel
def trigamma(x: Array) -> Array:
    """ψ′ of positive values, by its recurrence and its series. SciPy's takes 60 times as long."""
    out = np.empty(len(x))
    for index in range(len(x)):
        total = 0.0
        for step in range(12):
            total += 1 / (x[index] + step) ** 2
        inverse = 1 / (x[index] + 12)
        power, order = inverse, 0
        for coefficient in _DIGAMMA_SERIES:
            power, order = power * inverse * inverse, order + 2
            total += order * coefficient * power
        out[index] = total + inverse + inverse * inverse / 2
    return out


@kernel
def _asymptotic_count_term(y: float, phi: float, reduced: bool) -> float:
    """One value's `count_term`, from the series of the digamma function: for 1/φ ≥ 12."""
    inverse_scale = 1 / (1 + phi * y)
    total = ((-1 / phi if reduced else y) - 0.5) * y * inverse_scale - mean_term(y, phi)
    phi_power, scale_power = 1.0, inverse_scale * inverse_scale
    for coefficient in _DIGAMMA_SERIES:
        total -= coefficient * phi_power * (1 - scale_power)
        phi_power *= phi * phi
        scale_power *= inverse_scale * inverse_scale
    return total


@kernel
def count_term(values: Array, weights: Array, phi: float, reduced: bool) -> float:
    """The weighted sum over values y of Σ_{k<y} k / (1 + φk), continued to fractional y.

    `values` and `weights` are flat. The `reduced` form is less by y/φ, which for huge counts
    would cancel in the score.
    """
    theta = 1 / phi
    shift = max(0, math.ceil(_ASYMPTOTIC_THETA - theta))
    total = running = reached = 0.0
    for index in range(len(values)):
        y = values[index]
        if reached <= y <= reached + 16 and y == math.floor(y):  # Small counts come in order.
            while reached < y:
                running += reached / (1 + phi * reached)
                reached += 1
            term = running - (theta * y if reduced else 0.0)
        elif shift == 0:
            term = _asymptotic_count_term(y, phi, reduced)
        else:
            # The term is θy − θ²(ψ(θ + y) − ψ(θ)), and ψ's recurrence moves θ to where it is large.
            large = theta + shift
            always = shift > 0  # For a literal True, numba would compile the series again.
            difference = -_asymptotic_count_term(y, 1 / large, always) / large**2
            for step in range(shift):
                difference += y / ((theta + step) * (theta + step + y))
            term = theta * ((0.0 if reduced else y) - theta * difference)
        total += weights[index] * term
    return total


@scalar_kernel
def log_zero_probability(mu: float, phi: float, amplification: float) -> float:
    """ln P(y = 0): that there is no molecule to amplify."""
    molecules = mu / amplification
    excess = phi * molecules
    return -molecules * log1p(excess) / excess if excess > 0 else -molecules


@allocating_kernel
def log_zero_probabilities(mu: Array, phi: Array, amplification: float) -> Array:
    """For vectors `mu` and `phi`."""
    out = np.empty(len(mu))
    for entry in range(len(mu)):
        out[entry] = log_zero_probability(mu[entry], phi[entry], amplification)
    return out


@allocating_kernel
def randomised_cdf(y: Array, mu: Array, phi: Array, u: Array) -> Array:
    """F(y − 1) + u · P(y) for vectors, summed from 0. NaN where that sum is long or underflows."""
    out = log_zero_probabilities(mu, phi, 1.0)
    for entry in range(len(y)):
        out[entry] = exp(out[entry])
    for entry in range(len(y)):
        mass, below = out[entry], 0.0
        if y[entry] > _LONGEST_SUM or mass < FAR_TAIL:
            out[entry] = np.nan
            continue
        # P(k + 1) / P(k) = (1 + φk) · odds / (k + 1)
        odds = mu[entry] * (mu[entry] / variance(mu[entry], phi[entry], 1.0))
        for count in range(int(y[entry])):
            below += mass
            mass *= (1 + phi[entry] * count) * odds / (count + 1)
        out[entry] = below + u[entry] * mass
    return out
