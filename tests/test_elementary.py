"""The hand-written exp and log1p, against NumPy's."""

import numba
import numpy as np
import pytest

from scpearson._kernels import elementary


@numba.njit(fastmath={"contract"})
def in_a_loop(function, values):
    """As the kernels call them: merged into a loop that is vectorised."""
    out = np.empty_like(values)
    for index in range(len(values)):
        out[index] = function(values[index])
    return out


def around(values):
    return np.concatenate([np.nextafter(values, -np.inf), values, np.nextafter(values, np.inf)])


def test_exp():
    seams = np.log(2) * (np.arange(-1000, 1000) + 0.5)  # where the exponent changes
    x = np.concatenate([np.linspace(-700, 700, 100_001), around(seams), [0, 1e-300, -1e-17]])
    np.testing.assert_allclose(in_a_loop(elementary.exp, x), np.exp(x), rtol=1e-15)
    assert elementary.exp(0.0) == 1


@pytest.mark.parametrize("x", [701.0, 1e300, np.inf])
def test_exp_saturates(x):
    assert elementary.exp(x) == elementary.exp(700.0)
    assert elementary.exp(-x) == elementary.exp(-700.0)


def test_log1p():
    seams = np.sqrt(2) * 2.0 ** np.arange(100) - 1
    x = np.concatenate([np.logspace(-300, 300, 100_001), np.linspace(0, 4, 10_001), around(seams)])
    np.testing.assert_allclose(in_a_loop(elementary.log1p, x), np.log1p(x), rtol=1e-15)
