"""Pearson residuals, their variance and df, under the analytic and supplied models."""

import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse, stats
from support import (
    EMPTY_CELL,
    ZERO_GENE,
    analytic_means,
    assert_residuals,
    dense,
    layer,
    means,
    pearson,
    real,
    refused,
    wrap,
)

import scpearson as scp


@pytest.mark.parametrize(
    ("y", "mu", "phi", "r"),
    [
        (8, 4, 0.25, 1.414),
        (6, 4, 0.1, 0.8452),
        (6, 4, 1, 0.4472),
        (0, 0.5, 0.2, -0.6742),
        (0, 2, 0.2, -1.195),
        (3, 5, 0.2, -0.6325),
    ],
)
def test_worked_values(y, mu, phi, r):
    adata = wrap([[y]])
    adata.layers["mu"] = np.array([[mu]])
    scp.pp.pearson_residuals(adata, mean="layers.mu", phi=phi, rank=0)
    assert float(f"{adata.layers['pearson_residuals'][0, 0]:.4g}") == r
    assert adata.var["pearson_residuals_df"].tolist() == [1]


def test_phi_and_theta_are_told_apart():
    adata = wrap([[20]])
    assert layer(adata, mean=10, phi=0.1, rank=0) == pytest.approx(2.236, abs=5e-4)
    assert layer(adata, mean=10, theta=0.1, rank=0) == pytest.approx(0.3147, abs=5e-5)
    assert layer(adata, mean=10, theta=np.inf, rank=0) == layer(adata, mean=10, phi=0, rank=0)
    for both_or_neither in ({"phi": 0.1, "theta": 0.1}, {}):
        with refused(adata, "exactly one of `phi`"):
            scp.pp.pearson_residuals(adata, mean=10, rank=0, **both_or_neither)
    with refused(adata, "exactly one of `design`"):
        scp.pp.pearson_residuals(adata, mean=10, phi=0.1)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-10)])
@pytest.mark.parametrize(("clip", "floor"), [(None, 0), (np.inf, 0), (1.2, 0.3)])
def test_analytic_formula(adata, small_blocks, dtype, tolerance, clip, floor):
    y = dense(adata.X)
    scp.pp.fit_nb(adata, theta=20, clip=clip, variance_floor=floor, means_out="mu")
    scp.pp.pearson_residuals(adata, dtype=dtype)
    scp.pp.pearson_residuals(adata, out="var.no_layer")
    n, mu = adata.n_obs - 1, analytic_means(y)
    expected = pearson(y, mu, 0.05, clip or np.sqrt(n), floor)
    assert adata.layers["pearson_residuals"].dtype == dtype
    assert_residuals(adata.layers["pearson_residuals"], expected, tolerance)
    np.testing.assert_allclose(adata.layers["mu"], mu, rtol=1e-6)
    assert "no_layer" not in adata.layers
    df = np.where(y.any(axis=0), n - 1, 0)
    variance = (expected**2).sum(axis=0) / np.where(df, df, np.nan)
    clipped = (np.abs(pearson(y, mu, 0.05, floor=floor)) > (clip or np.sqrt(n))).sum()
    for key in ("pearson_residuals", "no_layer"):
        np.testing.assert_array_equal(adata.var[f"{key}_df"], df)
        np.testing.assert_allclose(adata.var[f"{key}_variance"], variance, rtol=1e-5)
        np.testing.assert_allclose(adata.var[f"{key}_mean"], expected.sum(axis=0) / n, atol=1e-6)
        record = adata.uns[key]
        assert (record["method"], record["rank"], record["n_obs"]) == ("analytic", 1, n)
        assert record["clipped_fraction"] == pytest.approx(clipped / (n * adata.n_vars))


def test_variance_is_that_of_the_values_as_written(adata):
    scp.pp.fit_nb(adata)
    scp.pp.pearson_residuals(adata)
    rss = (dense(adata.layers["pearson_residuals"]) ** 2).sum(axis=0)
    np.testing.assert_allclose(
        rss / adata.var["pearson_residuals_df"], adata.var["pearson_residuals_variance"], rtol=1e-12
    )


def test_equals_scanpy_on_real_data():
    adata = real("pbmc3k")[:, :6000].copy()
    sc.pp.filter_genes(adata, min_cells=1)
    expected = sc.experimental.pp.normalize_pearson_residuals(adata, inplace=False)["X"]
    scp.pp.fit_nb(adata)
    assert_residuals(scp.pp.pearson_residuals(adata, out=True).residuals, expected, 1e-4)


def test_equals_scanpy(adata):
    adata = adata[adata.obs["area"] > 0, np.arange(adata.n_vars) != ZERO_GENE].copy()
    adata.X = adata.X.astype(np.float64)
    expected = sc.experimental.pp.normalize_pearson_residuals(adata, inplace=False)["X"]
    scp.pp.fit_nb(adata)
    assert_residuals(layer(adata), expected)


def test_no_default_clip_below_100_cells(adata):
    for n_cells, clip in ((100, np.inf), (101, 10)):  # One of them is empty.
        few = adata[:n_cells].copy()
        scp.pp.fit_nb(few)
        assert few.uns["nb"]["clip"] == clip


def test_splits_and_size_factors(adata, small_blocks):
    scp.pp.fit_nb(adata, split_by="batch", size_factors="area", theta=10)
    y, expected = dense(adata.X), np.zeros(adata.shape)
    for batch in "ab":
        cells = (adata.obs["batch"] == batch).to_numpy()
        mu = analytic_means(y[cells], adata.obs["area"][cells])
        expected[cells] = pearson(y[cells], mu, 0.1, np.sqrt(adata.n_obs - 1))
    result = scp.pp.pearson_residuals(adata, dtype="float64", out=True)
    assert_residuals(result.residuals, expected)
    assert result.df.max() == adata.n_obs - 1 - 2


@pytest.mark.parametrize("mean_type", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("shape", [(), (120,), (240, 120)])
@pytest.mark.parametrize("kind", ["phi", "theta"])
def test_supplied_formula(adata, small_blocks, mean_type, shape, kind):
    y, phi = dense(adata.X), np.random.default_rng(0).uniform(0.01, 2, shape)
    mu = analytic_means(y)
    adata.layers["mu"] = mean_type(mu)
    dispersion = {kind: phi if kind == "phi" else 1 / phi}
    scp.pp.pearson_residuals(adata, mean="mu", design="~ group + age", **dispersion)
    expected = pearson(y, mu, phi)
    assert_residuals(adata.layers["pearson_residuals"], expected, 1e-4)
    assert_residuals(layer(adata), expected)
    df = np.where(y.any(axis=0), adata.n_obs - 1 - 4, 0)
    np.testing.assert_array_equal(adata.var["pearson_residuals_df"], df)
    assert adata.uns["pearson_residuals"]["rank"] == 4


def test_supplied_zero_means_lower_n_and_rank():
    adata = wrap([[0, 1], [0, 2], [0, 3], [4, 4], [5, 5], [6, 6]], group=list("aaabbb"))
    mu = np.repeat([[0, 2.0], [5, 5]], 3, axis=0)
    by_design = scp.pp.pearson_residuals(adata, mean=mu, phi=0, design="~ group", out=True)
    assert by_design.df.tolist() == [2, 4]
    by_rank = scp.pp.pearson_residuals(adata, mean=mu, phi=0, rank=4, out=True)
    assert by_rank.df.tolist() == [0, 2]
    assert np.isnan(by_rank.variance.iloc[0])


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf])
def test_impossible_mean(value):
    adata, mu = wrap([[1, 2], [3, 4]]), np.array([[1, 2], [value, 4.0]])
    with refused(adata, "cell '1', gene '0'"):
        scp.pp.pearson_residuals(adata, mean=mu, phi=0, rank=0)


@pytest.mark.parametrize("bad", [{"phi": -1}, {"phi": np.nan}, {"phi": np.inf}, {"theta": 0}])
def test_impossible_dispersion(adata, bad):
    with refused(adata, "must be"):
        scp.pp.fit_nb(adata, **bad)
    per_entry = {kind: np.full(adata.shape, value) for kind, value in bad.items()}
    with refused(adata, "must be"):
        scp.pp.pearson_residuals(adata, mean=1, rank=0, **per_entry)


def test_pandas_objects_are_aligned_by_name(adata):
    phi = pd.Series(np.linspace(0, 1, adata.n_vars), adata.var_names)
    mu = pd.DataFrame(analytic_means(dense(adata.X)), adata.obs_names, adata.var_names)
    actual = layer(adata, mean=mu.iloc[::-1, ::-1], phi=phi.iloc[::-1], rank=1)
    assert_residuals(actual, pearson(dense(adata.X), mu.to_numpy(), phi.to_numpy()))
    with refused(adata, "lacks 1 gene"):
        scp.pp.fit_nb(adata, phi=phi.iloc[1:])


def test_supplied_model_replaces_the_stored_one_only_by_default(adata):
    scp.pp.fit_nb(adata)
    scp.pp.pearson_residuals(adata, mean=2, phi=0, rank=0, out="layers.other")
    assert adata.uns["nb"]["method"] == "analytic"
    assert {"other_variance", "other_df", "other_mean"} <= set(adata.var)
    scp.pp.pearson_residuals(adata, mean=2, phi=0, rank=0)
    assert adata.uns["nb"]["method"] == "supplied"
    assert "nb_coefficients" not in adata.varm
    assert (means(adata) == 2).all()


def test_variance_averages_one_under_the_true_model():
    adata = scp.datasets.simulate(2000, 300, phi=0.3, depth=3000, with_means=True, rng=0)
    result = scp.pp.pearson_residuals(adata, mean="mean", phi="var.phi", rank=0, out=True)
    assert result.variance.mean() == pytest.approx(1, abs=0.01)


def test_df_corrects_a_small_fit():
    rng = np.random.default_rng(0)
    adata = wrap(rng.poisson(200, (8, 10_000)), line=list("aabbccdd"), dex=list("nynynyny"))
    scp.pp.fit_nb(adata, method="glm", design="~ line + dex", phi=0, size_factors=np.ones(8))
    result = scp.pp.pearson_residuals(adata, out=True)
    assert (result.df == 3).all()
    assert result.variance.mean() == pytest.approx(1, abs=0.02)
    assert (result.residuals**2).mean() == pytest.approx(3 / 8, abs=0.01)


def test_mask(adata):
    scp.pp.fit_nb(adata)
    mask = adata.var["marker"].to_numpy()
    result = scp.pp.pearson_residuals(adata, mask="marker", dtype="float64", out=True)
    assert np.isnan(result.residuals[:, ~mask]).all()
    assert result.variance[~mask].isna().all()
    assert_residuals(result.residuals[:, mask], layer(adata)[:, mask])


@pytest.mark.parametrize("phi", [0, 1e-9, 0.4])
def test_other_kinds_of_residual(adata, phi):
    scp.pp.fit_nb(adata, phi=phi)
    y = dense(adata.X)
    mu = analytic_means(y)

    def log_likelihood(mean):
        if phi < 1e-6:
            return stats.poisson.logpmf(y, mean)
        return stats.nbinom.logpmf(y, 1 / phi, 1 / (1 + phi * mean))

    deviance = np.sign(y - mu) * np.sqrt(2 * np.abs(log_likelihood(y) - log_likelihood(mu)))
    assert_residuals(scp.get.residuals(adata, kind="deviance", dtype="float64"), deviance, 1e-6)
    assert_residuals(scp.get.residuals(adata, kind="response", dtype="float64"), y - mu)


def test_fetching_genes(adata):
    scp.pp.fit_nb(adata)
    scp.pp.pearson_residuals(adata)
    fetched = scp.get.residuals(adata, ["gene_9", "gene_2", "gene_9"])
    assert fetched.index.equals(adata.obs_names)
    np.testing.assert_array_equal(fetched, adata.layers["pearson_residuals"][:, [9, 2, 9]])
    assert not fetched.iloc[EMPTY_CELL].any()
    with pytest.raises(KeyError, match="Did you mean"):
        scp.get.residuals(adata, "Gene_9")


def test_simulate_is_seeded_and_has_its_dispersion():
    first, second = (scp.datasets.simulate(3000, 50, phi=0.5, depth_spread=0, rng=4) for _ in "12")
    y = dense(first.X)
    np.testing.assert_array_equal(y, dense(second.X))
    phi = (y.var(axis=0) - y.mean(axis=0)) / y.mean(axis=0) ** 2
    assert np.median(phi) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("fit", "spent"),
    [
        ({}, 3),
        ({"split_by": "batch"}, 3),
        ({"method": "glm", "design": "~ group + batch", "phi": 0.1}, 5),
    ],
)
def test_regress_out(adata, small_blocks, fit, spent, lazy):
    scp.pp.fit_nb(adata, **fit)
    active, expected = (adata.obs["area"] > 0).to_numpy(), layer(adata)
    design = pd.get_dummies(adata.obs[["batch", "age"]]).to_numpy(float)[active]
    expected[active] -= design @ np.linalg.lstsq(design, expected[active])[0]
    options = {"regress_out": ["batch", "age"], "dtype": "float64"}
    result = scp.pp.pearson_residuals(adata, lazy=lazy, out=True, **options)
    assert_residuals(result.residuals, expected)
    assert result.df.iloc[9] == active.sum() - spent
    np.testing.assert_allclose((result.variance * result.df).fillna(0), (expected**2).sum(axis=0))
    assert_residuals(scp.get.residuals(adata, ["gene_9", "gene_2"], **options), expected[:, [9, 2]])


def test_gene_symbols(adata):
    adata.var["symbol"] = pd.Categorical([None, *(f"S{index}" for index in range(1, 120))])
    scp.pp.fit_nb(adata)
    for fetch in (scp.get.residuals, scp.get.fitted_means):
        table = fetch(adata, ["S9", "gene_0"], gene_symbols="symbol")
        assert table.columns.tolist() == ["S9", "gene_0"]
        np.testing.assert_array_equal(table, fetch(adata, ["gene_9", "gene_0"]))
    with pytest.raises(KeyError, match="gene_symbols='symbol'"):
        scp.get.residuals(adata, "S9")


@pytest.mark.parametrize("as_frame", [False, True])
def test_means_of_only_the_fitted_genes(adata, as_frame):
    mask, y = adata.var["marker"].to_numpy(), dense(adata.X)
    mu, phi = analytic_means(y)[:, mask], np.linspace(0, 1, mask.sum())
    given = {"mean": mu, "phi": phi}
    if as_frame:
        given["mean"] = pd.DataFrame(mu, adata.obs_names, adata.var_names[mask]).iloc[:, ::-1]
        given["phi"] = pd.Series(phi, adata.var_names[mask]).iloc[::-1]
    with refused(adata, "Transpose it"):
        scp.pp.pearson_residuals(adata, mask=mask, rank=1, **given | {"mean": given["mean"].T})
    if not as_frame:
        with refused(adata, "the order of `mean` is unclear"):
            scp.pp.pearson_residuals(adata, mask=adata.var_names[mask][::-1], rank=1, **given)
    scp.pp.pearson_residuals(adata, mask=mask, rank=1, **given)
    assert_residuals(layer(adata)[:, mask], pearson(y[:, mask], mu, phi))


@pytest.mark.parametrize(
    "wrong",
    [
        lambda mu: mu / mu.sum(axis=1, keepdims=True),
        lambda mu: 1e4 * mu / mu.sum(axis=1, keepdims=True),
        np.log1p,
    ],
)
def test_means_on_another_scale_are_named(wrong):
    adata = scp.datasets.simulate(200, 500, with_means=True, rng=0)
    with pytest.warns(UserWarning, match="not on the scale of the counts"):
        scp.pp.pearson_residuals(adata, mean=wrong(adata.layers["mean"]), phi=0.1, rank=0)


@pytest.mark.parametrize("factors", [2, np.resize([0.05, *[1] * 9], 500)])
def test_known_means_may_differ_from_the_counts(factors):
    adata = scp.datasets.simulate(200, 500, with_means=True, rng=0)
    mu = adata.layers["mean"] * factors
    assert_residuals(layer(adata, mean=mu, phi=0.1, rank=0), pearson(dense(adata.X), mu, 0.1))
