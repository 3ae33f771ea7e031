"""Factor levels, read off a design matrix.

A level is a set of cells whose mean the design can move alone: its indicator lies in the span of
the columns. Finding levels in the matrix makes them the same for a formula and for an array.
"""

from itertools import combinations

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from ..._kernels.compilation import Array
from ..design import Design

_MAX_CROSSED_FACTORS = 12


def _factors(table: Array) -> list[Array]:
    """Codes over groups: one for each family of dummies that do not overlap, and other column."""
    families: list[Array] = []
    others = []
    for number, column in enumerate(table, start=1):
        codes, values = pd.factorize(column)
        if len(values) == 2 and 0 in values:
            family = next((each for each in families if not each[column != 0].any()), None)
            if family is None:
                families.append(family := np.zeros(len(column), int))
            family[column != 0] = number
        elif len(values) > 1:
            others.append(codes)
    return families + others


def find_levels(table: Array) -> sparse.csr_array:
    """Groups × levels, from independent columns × groups. The first level is all cells."""
    n_groups = table.shape[1]
    factors = _factors(table)
    if len(factors) <= _MAX_CROSSED_FACTORS:
        factors += [a * (b.max() + 1) + b for a, b in combinations(factors, 2)]
    span = linalg.qr(table.T, mode="economic")[0]
    everything = np.arange(n_groups, dtype=np.int32)
    levels = {everything.tobytes(): everything}
    for codes in [*factors, everything]:
        sets = Design.indicators(pd.factorize(codes)[0]).matrix.T.tocsr()
        in_span = ((sets @ span) ** 2).sum(axis=1) > np.diff(sets.indptr) - 1e-7
        for index in np.flatnonzero(in_span):
            groups = sets.indices[sets.indptr[index] : sets.indptr[index + 1]].astype(np.int32)
            levels[groups.tobytes()] = groups
    indices = np.concatenate(list(levels.values()))
    indptr = np.cumsum([0, *map(len, levels.values())])
    buffers = np.ones(len(indices), np.float32), indices, indptr
    return sparse.csc_array(buffers, shape=(n_groups, len(levels))).tocsr()
