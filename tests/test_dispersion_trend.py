"""The GLM's default dispersion, against the truth of simulations."""

import numpy as np
import pytest
from support import dense, means, real, wrap

import scpearson as scp


def study(n_samples, phi, n_genes=10_000, least_mean=1):
    """Two groups that do not differ, and genes in order of abundance."""
    rng = np.random.default_rng(0)
    size = rng.lognormal(0, 0.3, n_samples)
    mu = np.outer(size / size.mean(), np.geomspace(least_mean, 2000, n_genes))
    theta = 1 / np.maximum(phi, 1e-12)
    counts = rng.poisson(mu * rng.gamma(theta, 1 / theta, mu.shape))
    return wrap(counts.astype(float), size=size, group=np.resize(["a", "b"], n_samples))


def trend(adata, **keywords):
    scp.pp.fit_nb(adata, method="glm", size_factors="size", **keywords)
    return adata.var["nb_phi"].to_numpy()


def by_fifth(adata, design):
    """Of abundance, from a mean of 3 up."""
    mean = adata.X.mean(axis=0)
    ordered = trend(adata, design=design)[np.argsort(mean)][np.sort(mean) >= 3]
    return np.array([np.median(fifth) for fifth in np.array_split(ordered, 5)])


@pytest.mark.parametrize(
    ("n_samples", "design", "phi"),
    [
        (4, "~ 1", 0.2),
        (4, "~ group", 0.2),
        (4, "~ group", 1),
        (8, "~ group", 0.05),
        (40, "~ 1", 0.2),
    ],
)
def test_unbiased_in_small_studies(n_samples, design, phi):
    np.testing.assert_allclose(by_fifth(study(n_samples, phi), design), phi, rtol=0.15)


@pytest.mark.parametrize(("n_samples", "design"), [(4, "~ 1"), (6, "~ group"), (40, "~ 1")])
def test_resists_variable_genes(n_samples, design):
    mixed = study(n_samples, np.where(np.arange(10_000) % 10, 0.2, 2))
    clean = study(n_samples, 0.2)
    np.testing.assert_allclose(by_fifth(mixed, design), by_fifth(clean, design), rtol=0.25)


def test_follows_abundance_smoothly_to_both_ends():
    rates = scp.datasets.simulate(500, 1000, depth=20_000, rng=0).varm["rate"][:, 0]
    phi = 0.1 * (rates / np.median(rates)) ** -0.3
    adata = scp.datasets.simulate(500, 1000, phi=phi, depth=20_000, rng=0)
    scp.pp.fit_nb(adata, method="glm")
    error = np.abs(np.log(adata.var["nb_phi"] / phi))
    assert np.median(error) < 0.05
    assert error.iloc[np.argsort(rates)[-20:]].median() < 0.1
    curve = np.log(adata.var.groupby("nb_total")["nb_phi"].first())
    slopes = np.diff(curve) / np.diff(np.log(curve.index))
    assert -0.5 < slopes.min() < slopes.max() < 0


@pytest.mark.parametrize("n_samples", [4, 200])
def test_poisson_genes(n_samples):
    adata = study(n_samples, 0, n_genes=3000)
    assert (trend(adata) * adata.X.mean(axis=0)).max() < 0.1  # the excess over Poisson variance
    adata.X[:] = np.round(np.outer(adata.obs["size"], adata.X.mean(axis=0)))
    assert not trend(adata).any()


@pytest.mark.parametrize(("rare", "common"), [(0, 0.3), (0.3, 0)])
def test_some_poisson_genes(rare, common):
    """No smooth curve follows this jump, but it must not spoil the ends."""
    phi = trend(study(100, np.repeat([rare, common], 1000), n_genes=2000))
    np.testing.assert_allclose(phi[:300], rare, atol=0.05)
    np.testing.assert_allclose(phi[-300:], common, atol=0.05)


@pytest.mark.parametrize("n_genes", [1, 8])
def test_few_genes(n_genes):
    np.testing.assert_allclose(trend(study(1000, 0.3, n_genes, least_mean=10)), 0.3, rtol=0.15)


def test_single_counts_say_nothing():
    assert not trend(wrap(np.eye(6), size=np.ones(6))).any()


def test_same_for_any_order_threads_or_blocks(monkeypatch):
    adata = study(12, 0.2, n_genes=3000, least_mean=0.05)
    expected = trend(adata, design="~ group", n_jobs=1)
    monkeypatch.setattr(scp.settings, "block_bytes", 60_000)
    order = np.random.default_rng(0).permutation(adata.n_vars)
    shuffled = trend(adata[::-1, order].copy(), design="~ group", n_jobs=2)
    np.testing.assert_allclose(shuffled, expected[order], rtol=1e-7)


@pytest.mark.parametrize("name", ["pbmc3k", "kang_ifnb"])
def test_the_most_abundant_genes_have_a_residual_variance_near_one(name):
    adata = real(name)
    scp.pp.fit_nb(adata, method="glm")
    top = adata[:, adata.var["nb_total"].nlargest(100).index].copy()
    mu = means(top)
    squares = (dense(top.X) - mu) ** 2 / (mu + top.var["nb_phi"].to_numpy() * mu**2)
    assert 0.75 < np.median(squares.mean(axis=0)) < 1.33


def test_low_counts_in_bulk_data_are_overdispersed():
    adata = real("bulk_airway")
    scp.pp.fit_nb(adata, method="glm", design="~ cell_line + dex")
    assert adata.var["nb_phi"][(adata.var["nb_total"] / 8).between(2, 10)].min() > 0.005
