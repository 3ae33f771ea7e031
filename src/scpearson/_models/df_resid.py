"""Degrees of freedom: the observations that a gene really has, less the rank of their rows."""

import numpy as np
from scipy import sparse

from .._kernels.compilation import Array
from .._settings import settings
from .design import Design, LeastSquares


def df_without_absent_levels(
    design: Design, levels: sparse.csr_array, absent: Array
) -> tuple[Array, int]:
    """Each gene's df, and the full rank. `levels` is cells × levels, `absent` levels × genes."""
    repeats: Array = np.ones(levels.shape[0])
    rank = LeastSquares(design, repeats).rank
    if not len(design.grouped.covariates):  # One row for each group will do.
        _, first, repeats = np.unique(design.grouped.group, return_index=True, return_counts=True)
        design, levels = design.take(first), levels[first]
    packed = np.ascontiguousarray(np.packbits(absent, axis=0).T)
    _, examples, pattern = np.unique(
        packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True
    )
    by_pattern, step = [], settings.block_bytes // (8 * len(repeats)) + 1
    for start in range(0, len(examples), step):
        weights = (levels @ absent[:, examples[start : start + step]] == 0).T * repeats
        by_pattern.append(weights.sum(axis=1) - design.fit_each(weights)[0])
    return np.concatenate(by_pattern)[pattern], rank


def variance_of(rss: Array, df: Array) -> Array:
    """RSS / df, and NaN where nothing is left to estimate it from."""
    return np.divide(rss, df, out=np.full(len(rss), np.nan), where=df > 0)
