"""Probabilities of negative-binomial counts."""

import numpy as np

from .compilation import Array, kernel, scalar_kernel
from .elementary import exp, log1p
from .residuals import variance

FAR_TAIL = 1e-200  # Smaller probabilities are taken in logarithms, well before they underflow.
_LONGEST_SUM = 1000  # Beyond it, the incomplete beta function is quicker.


@scalar_kernel
def log_zero_probability(mu: float, phi: float, amplification: float) -> float:
    """ln P(y = 0): that there is no molecule to amplify."""
    molecules = mu / amplification
    excess = phi * molecules
    return -molecules * log1p(excess) / excess if excess > 0 else -molecules


@kernel
def log_zero_probabilities(mu: Array, phi: Array, amplification: float) -> Array:
    """For vectors `mu` and `phi`."""
    out = np.empty(len(mu))
    for entry in range(len(mu)):
        out[entry] = log_zero_probability(mu[entry], phi[entry], amplification)
    return out


@kernel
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
