"""What follows from variances with known degrees of freedom, if the errors are normal."""

import numpy as np
from scipy import special

from .._kernels.compilation import Array


def confidence_interval(variance: Array, df_resid: Array, level: float) -> tuple[Array, Array]:
    """From df · s² / σ² ~ χ²(df)."""
    distinct, index = np.unique(np.maximum(df_resid, 1), return_inverse=True)
    low, high = (
        variance * (distinct / special.chdtri(distinct, tail))[index]
        for tail in ((1 - level) / 2, (1 + level) / 2)
    )
    return low, high


def moderate_variances(variance: Array, df_resid: Array) -> tuple[Array, float, float]:
    """limma's empirical Bayes: the posterior variances, the prior's df and the prior's variance."""
    from scipy.optimize import brentq

    informs = variance > 0  # neither NaN nor a constant gene
    if informs.sum() < 2:
        return variance.copy(), 0.0, float(variance[informs].sum()) or np.nan
    floored = np.maximum(variance[informs], 1e-5 * np.median(variance[informs]))
    half = df_resid[informs] / 2
    logs = np.log(floored) - special.psi(half) + np.log(half)
    excess = logs.var(ddof=1) - special.polygamma(1, half).mean()
    if excess <= 0:
        return np.full(len(variance), floored.mean()), np.inf, float(floored.mean())
    # 1/x < ψ′(x) < 1/x + 1/x² brackets the root.
    upper = 2 / excess + 2 / np.sqrt(excess)
    prior_half = brentq(lambda x: special.polygamma(1, x) - excess, 0.5 / excess, upper)
    prior = float(np.exp(logs.mean() + special.psi(prior_half) - np.log(prior_half)))
    posterior = (df_resid * np.nan_to_num(variance) + 2 * prior_half * prior) / (
        df_resid + 2 * prior_half
    )
    return posterior, 2 * float(prior_half), prior
