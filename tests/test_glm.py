import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, special
from support import METHODS, assert_residuals, dense, from_r, layer, means, real, refused, wrap

import scpearson as scp
from scpearson._models.glm import fitter

pytestmark = pytest.mark.filterwarnings("ignore:.*(Perfect separation|rank-deficient)")


def glm(adata, **keywords):
    scp.pp.fit_nb(adata, method="glm", **keywords)
    return adata


def statsmodels_means(y, design, size, phi):
    family = sm.families.NegativeBinomial(alpha=phi) if phi else sm.families.Poisson()
    return sm.GLM(y, design, family, offset=np.log(size)).fit(tol=1e-13, maxiter=500).mu


def dummies(adata, *columns):
    frame = pd.get_dummies(adata.obs[list(columns)], drop_first=True) if columns else adata.obs[[]]
    return frame.assign(intercept=1).to_numpy(float)


def cox_reid_score(y, mu, design, phi):
    theta, weight = 1 / phi, mu / (1 + phi * mu)
    by_theta = special.psi(y + theta) - special.psi(theta) - np.log1p(phi * mu)
    by_theta += (mu - y) / (theta + mu)
    information, change = (design.T @ (design * w[:, None]) for w in (weight, weight**2))
    return -(theta**2) * by_theta.sum() + 0.495 * np.linalg.solve(information, change).trace()


@pytest.mark.parametrize(
    ("name", "design"),
    [
        ("pbmc3k", "~ 1"),
        ("cellbench_5cl_celseq2", "~ cell_line + batch"),
        ("bulk_airway", "~ cell_line + dex"),
    ],
)
def test_equals_glmgampoi(name, design):
    """R: `glm_gp` and `overdispersion_mle` in turn, nine times, with Cox-Reid and no shrinkage."""
    adata, reference = glm(real(name), design=design, dispersion="gene"), from_r(f"{name}.glm")
    scp.pp.pearson_residuals(adata, out="var.r")
    ours = adata.var.iloc[reference.index]
    phi_error = np.log((ours["nb_phi"].to_numpy() + 0.001) / (reference["phi"] + 0.001))
    sum_error = np.log((ours["r_variance"] * ours["r_df"]).to_numpy() / reference["pearson_ss"])
    assert (np.abs(phi_error) <= 0.005).mean() >= 0.99
    assert (np.abs(sum_error) <= 0.005).mean() >= 0.99


@pytest.mark.parametrize("phi", [0, 0.05, 2])
@pytest.mark.parametrize("depth_model", ["offset", "regression"])
@pytest.mark.parametrize("columns", [(), ("group",), ("group", "batch"), ("batch", "age")], ids=str)
def test_means_equal_statsmodels(adata, small_blocks, columns, depth_model, phi):
    adata = adata[adata.obs["area"] > 0].copy()
    glm(adata, design="~ " + "+".join(("1", *columns)), depth_model=depth_model, phi=phi)
    y, size, design = dense(adata.X), adata.obs["nb_size_factor"], dummies(adata, *columns)
    if depth_model == "regression":
        design = np.column_stack([design, np.log(size)])
    ours, df = means(adata), scp.pp.pearson_residuals(adata, out=True).df
    for gene in np.flatnonzero(adata.var["nb_status"] == "ok")[::8]:
        expected = statsmodels_means(y[:, gene], design, size, phi)
        np.testing.assert_allclose(ours[:, gene], expected, rtol=1e-6)
        assert df.iloc[gene] == adata.n_obs - design.shape[1]


def test_absent_levels_in_bulk_data():
    adata = glm(real("bulk_airway"), design="~ cell_line + dex", phi=0.05)
    y, size, design = (
        dense(adata.X),
        adata.obs["nb_size_factor"],
        dummies(adata, "cell_line", "dex"),
    )
    ours, df = means(adata), scp.pp.pearson_residuals(adata, out=True).df
    absent = np.flatnonzero(adata.var["nb_status"] == "absent_in_group")
    assert len(absent) > 1000
    factors = "cell_line", "dex"
    for gene in absent[::60]:
        counts = pd.Series(y[:, gene], adata.obs_names)
        totals = [counts.groupby(adata.obs[c], observed=True).transform("sum") for c in factors]
        rows = (np.min(totals, axis=0) > 0).ravel()
        assert not ours[~rows, gene].any()
        expected = statsmodels_means(y[rows, gene], design[rows], size[rows], 0.05)
        np.testing.assert_allclose(ours[rows, gene], expected, rtol=1e-6)
        assert df.iloc[gene] == rows.sum() - np.linalg.matrix_rank(design[rows])


@pytest.mark.parametrize("columns", [(), ("group",), ("group", "age")], ids=str)
@pytest.mark.parametrize(
    "kind", ["droplet", "depths from 1 to 1e6", "read counts", "huge", "fractional"]
)
def test_shortcuts_solve_the_direct_likelihood(kind, columns):
    rng, n = np.random.default_rng(0), 1500
    size = 10 ** rng.uniform(0, 6, n) if kind.startswith("depths") else rng.lognormal(7, 0.5, n)
    rate = np.geomspace(1e-4, 0.1, 8) * {"read counts": 1e3, "huge": 1e9}.get(kind, 1)
    y = rng.poisson(np.outer(size, rate) * rng.gamma(2, 0.5, (n, 8))).astype(float)
    y *= rng.uniform(0.7, 1.3, y.shape) if kind == "fractional" else 1
    adata = wrap(y, group=rng.choice(list("ab"), n), age=rng.normal(size=n))
    formula, design = "~ " + "+".join(("1", *columns)), dummies(adata, *columns)
    glm(adata, design=formula, dispersion="gene", size_factors=size, allow_fractional=True)
    for counts, mu, phi in zip(y.T, means(adata).T, adata.var["nb_phi"], strict=True):
        np.testing.assert_allclose(mu, statsmodels_means(counts, design, size, phi), rtol=1e-6)
        direct = optimize.brentq(
            lambda value, *fixed: cox_reid_score(*fixed, value), 0.01, 10, (counts, mu, design)
        )
        assert phi == pytest.approx(direct, rel=1e-6)


def test_simulated_parameters_are_recovered():
    phi = np.linspace(0.1, 1, 60)
    adata = scp.datasets.simulate(
        6000, 60, n_groups=2, phi=phi, depth=30_000, marker_fraction=0.5, rng=0
    )
    glm(adata, design="~ 0 + group", dispersion="gene", size_factors="size_factor")
    np.testing.assert_allclose(adata.var["nb_phi"], phi, rtol=0.2)
    assert (adata.var["nb_phi"] / phi).mean() == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(adata.varm["nb_coefficients"], np.log(adata.varm["rate"]), atol=0.15)


@pytest.mark.parametrize("dispersion", ["trend", "common"])
def test_shared_dispersions(dispersion):
    adata = scp.datasets.simulate(500, 300, phi=0.25, depth=3000, rng=0)
    glm(adata, dispersion=dispersion, size_factors="size_factor")
    np.testing.assert_allclose(adata.var["nb_phi"], 0.25, atol=0.03)
    assert adata.var["nb_phi_raw"].std() > 5 * adata.var["nb_phi"].std()
    at_the_dispersion_used = glm(adata.copy(), phi="nb_phi", size_factors="size_factor")
    np.testing.assert_allclose(means(adata), means(at_the_dispersion_used), rtol=1e-7)
    if dispersion == "common":
        phi, ones = adata.var["nb_phi"].iloc[0], np.ones((500, 1))
        pairs = zip(dense(adata.X).T, means(adata).T, strict=True)
        scores = [cox_reid_score(y, mu, ones, phi) for y, mu in pairs]
        assert abs(sum(scores)) < 1e-5 * np.abs(scores).sum()


@pytest.mark.parametrize("memory", [1e9, 1], ids=["nodes kept", "read again"])
@pytest.mark.parametrize("depth_model", ["offset", "regression"])
def test_weak_and_steep_effects_of_a_covariate(depth_model, memory, monkeypatch):
    """Enough cells for every grid of nodes, and effects that send some gene to each."""
    monkeypatch.setattr(fitter, "_NODE_BYTES", memory)
    rng, n = np.random.default_rng(0), 8000
    size, x = rng.uniform(1, 2.5, n), rng.gamma(2, 1, n)
    effect = np.array([0, 0.02, -0.06, 0.15, -0.25, 0.4, -0.6, 1, -3])
    y = rng.poisson(size[:, None] * np.exp(np.outer(x - 2, effect)) * rng.gamma(2, 0.5, (n, 9)))
    adata = wrap(y.astype(float), group=rng.choice(list("ab"), n), x=x)
    design = dummies(adata, "group", "x")
    if depth_model == "regression":
        design = np.column_stack([design, np.log(size)])
    for dispersion in ("trend", "gene"):
        keywords = {"depth_model": depth_model, "dispersion": dispersion, "size_factors": size}
        glm(adata, design="~ group + x", **keywords)
        fits = list(zip(y.T, means(adata).T, adata.var["nb_phi"], strict=True))
        for counts, mu, phi in fits:
            np.testing.assert_allclose(mu, statsmodels_means(counts, design, size, phi), rtol=1e-6)
    for counts, mu, phi in fits:
        below, above = (cox_reid_score(counts, mu, design, phi * (1 + e)) for e in (-1e-6, 1e-6))
        assert below > 0 > above


@pytest.mark.parametrize("dispersion", ["trend", "common"])
@pytest.mark.parametrize("memory", [1e9, 4e4, 1], ids=["one pass", "several passes", "by column"])
def test_splits_equal_separate_fits(monkeypatch, memory, dispersion):
    adata = scp.datasets.simulate(900, 60, n_groups=2, phi=0.3, depth=200, rng=0)
    adata.obs["sample"] = np.arange(900) % 5
    keywords = {"design": "~ group", "dispersion": dispersion, "size_factors": "size_factor"}
    alone = [glm(adata[adata.obs["sample"] == index].copy(), **keywords) for index in range(5)]
    monkeypatch.setattr(fitter, "_NODE_BYTES", memory)
    monkeypatch.setattr(fitter, "_NODE_BYTES_PER_SPLIT", 0)
    together = means(glm(adata, split_by="sample", **keywords))
    for index, own in enumerate(alone):
        np.testing.assert_allclose(adata.varm["nb_phi"][:, index], own.var["nb_phi"], rtol=1e-6)
        np.testing.assert_allclose(together[index::5], means(own), rtol=1e-6)


def test_redundant_design_and_array_design(adata):
    expected = scp.pp.pearson_residuals(glm(adata, design="~ group + age"), out=True)
    design = pd.get_dummies(adata.obs[["age", "group"]]).assign(one=1, twice=2e6 * adata.obs["age"])
    actual = scp.pp.pearson_residuals(glm(adata, design=design.to_numpy(float)), out=True)
    assert_residuals(actual.residuals, expected.residuals, 1e-5)
    np.testing.assert_array_equal(actual.df, expected.df)


def test_hard_genes():
    y = np.zeros((40, 5))
    y[:, 0], y[3, 1], y[3, 2], y[20:, 3], y[39, 4] = 5, 1, 1000, np.arange(20), 2
    adata = wrap(y, group=np.repeat(["a", "b"], 20), x=np.arange(40.0))
    glm(adata, dispersion="gene", size_factors=np.ones(40))
    assert adata.var["nb_phi"].iloc[0] == 0
    assert (adata.var["nb_status"] == "ok").all()
    assert np.isfinite(layer(adata)).all()
    glm(adata, design="~ group", size_factors=np.ones(40))
    assert not means(adata)[:20, 3].any()
    assert adata.var["nb_status"].iloc[3] == "absent_in_group"
    assert scp.pp.pearson_residuals(adata, out=True).df.tolist() == [38, 19, 19, 19, 19]
    glm(adata, design="~ x", dispersion="gene", size_factors=np.ones(40))
    assert adata.var["nb_status"].iloc[4] == "separated"
    assert (means(adata) > 0).all()
    assert np.isfinite(layer(adata)).all()


@pytest.mark.parametrize("n_genes", [1, 8])
@pytest.mark.parametrize("method", METHODS)
def test_few_genes(adata, method, n_genes):
    adata = adata[:, 20 : 20 + n_genes].copy()
    if method.startswith("sct"):
        with refused(adata, 'use method="analytic" or "glm"'):
            scp.pp.fit_nb(adata, method=method)
    else:
        scp.pp.fit_nb(adata, method=method)
        assert np.isfinite(layer(adata)).all()


def test_saturated_design():
    adata = wrap([[1, 2], [3, 4]], name=["a", "b"])
    with refused(adata, "no gene any degrees of freedom"):
        glm(adata, design="~ name")
    result = scp.pp.pearson_residuals(glm(adata, design="~ name", phi=0.1), out=True)
    assert result.variance.isna().all()
