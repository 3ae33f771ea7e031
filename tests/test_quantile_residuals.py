"""Randomised quantile residuals."""

import dask.array
import numpy as np
import pytest
from scipy import special, stats
from support import EMPTY_CELL, ZERO_GENE, dense, means, wrap

import scpearson as scp
from scpearson._analyses.quantile import quantile_residuals


def quantile(adata, genes=None, rng=0, **keywords):
    return scp.get.residuals(adata, genes, kind="quantile", rng=rng, dtype="float64", **keywords)


def distribution(mu, phi):
    return stats.nbinom(1 / phi, 1 / (1 + phi * mu)) if phi else stats.poisson(mu)


@pytest.mark.parametrize(("phi", "amplification"), [(0, 1), (0.01, 1), (2, 1), (0.1, 50)])
def test_standard_normal_at_any_mean(phi, amplification):
    mu = np.tile([0.001, 0.3, 5, 1e4], (4000, 1))
    adata = wrap(
        amplification * distribution(mu / amplification, phi).rvs(random_state=0).astype(float)
    )
    scp.pp.pearson_residuals(adata, mean=mu, phi=phi, amplification=amplification, rank=0)
    residuals = quantile(adata).to_numpy()
    assert stats.kstest(residuals, "norm").pvalue.min() > 0.001
    assert np.abs(np.corrcoef(residuals.T) - np.eye(4)).max() < 0.06


def test_lie_within_the_step_of_their_count(adata):
    scp.pp.fit_nb(adata, phi=0.3, clip=1, variance_floor=2)
    y, mu, residuals = dense(adata.X), means(adata), quantile(adata).to_numpy()
    assert not residuals[EMPTY_CELL].any()
    assert not residuals[:, ZERO_GENE].any()
    y, model, u = y[mu > 0], distribution(mu[mu > 0], 0.3), special.ndtr(residuals[mu > 0])
    assert (model.cdf(y - 1) - 1e-12 <= u).all()
    assert (u <= model.cdf(y) + 1e-12).all()


@pytest.mark.parametrize("phi", [0, 1e-6, 0.01])
@pytest.mark.parametrize(("y", "mu"), [(40, 1), (3000, 0.01), (9000, 900), (3, 900), (0, 1e5)])
def test_far_tails_match_summed_masses(y, mu, phi):
    counts = np.arange(y, y + 5000) if y > mu else np.arange(y, -1, -1)
    weights = np.r_[0.5, np.ones(len(counts) - 1)]
    log_tail = special.logsumexp(distribution(mu, phi).logpmf(counts), b=weights)
    found = quantile_residuals(*np.array([[y], [mu], [phi]], float), 1.0, np.array([0.5]))
    np.testing.assert_allclose(found, np.sign(mu - y) * special.ndtri_exp(log_tail), rtol=1e-6)


@pytest.mark.parametrize("phi", [0, 0.01, 3])
@pytest.mark.parametrize("mu", [0.2, 30, 400, 990])
def test_summed_masses_and_tails_both_match_scipy(mu, phi):
    model, u = distribution(mu, phi), 0.3
    y = np.arange(model.ppf(1e-9), min(model.isf(1e-9), 3000))
    below, above = model.cdf(y - 1) + u * model.pmf(y), model.sf(y) + (1 - u) * model.pmf(y)
    expected = np.where(below < above, special.ndtri(below), -special.ndtri(above))
    y, *parameters, u = np.broadcast_arrays(y, mu, phi, u)
    np.testing.assert_allclose(quantile_residuals(y, *parameters, 1.0, u), expected, atol=1e-8)


def test_finite_and_ordered_at_the_extremes():
    values = [1e-30, 1e-3, 1, 1e3, 1e9], [0, 1e-300, 1e-12, 1e-3, 1e4], [0, 1, 2, 1e3, 1e6, 1e12]
    mu, phi, y = np.meshgrid(*values, indexing="ij")
    residuals = quantile_residuals(y, mu, phi, 1.0, np.full(y.shape, 0.5))
    assert np.isfinite(residuals).all()
    assert (np.diff(residuals) > 0).all()


def test_one_seed_gives_one_answer(adata, monkeypatch):
    scp.pp.fit_nb(adata)
    expected, genes = quantile(adata), ["gene_9", "gene_2", "gene_9"]
    assert not np.allclose(quantile(adata, rng=1), expected)
    np.testing.assert_array_equal(quantile(adata, genes), expected[genes])
    np.testing.assert_array_equal(quantile(adata[::-2, ::-1].copy()), expected.iloc[::-2, ::-1])
    monkeypatch.setattr(scp.settings, "block_bytes", 60_000)
    np.testing.assert_array_equal(quantile(adata, n_jobs=2), expected)
    adata.X = dask.array.from_array(dense(adata.X), (100, -1))
    np.testing.assert_array_equal(quantile(adata, rng=np.random.default_rng(0)), expected)


def test_repeated_names_get_their_own_numbers():
    adata = wrap(np.ones((50, 2)))
    scp.pp.fit_nb(adata)
    adata.obs_names = ["cell"] * 50
    assert len(np.unique(quantile(adata))) == 100


def test_regress_out(adata):
    scp.pp.fit_nb(adata)
    active = np.arange(adata.n_obs) != EMPTY_CELL
    design = np.column_stack([np.ones(adata.n_obs), adata.obs["age"]])[active]
    plain = quantile(adata).to_numpy()[active]
    expected = plain - design @ np.linalg.lstsq(design, plain)[0]
    np.testing.assert_allclose(quantile(adata, regress_out="age")[active], expected, atol=1e-9)


def test_keywords_of_other_kinds_are_refused(adata):
    scp.pp.fit_nb(adata)
    with pytest.raises(ValueError, match="takes `rng`"):
        scp.get.residuals(adata, rng=0)
    with pytest.raises(ValueError, match="takes `clip`"):
        quantile(adata, clip=3)
