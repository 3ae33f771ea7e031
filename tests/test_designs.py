"""Formulas mean what they mean in R, and a covariate's origin does not matter."""

import numpy as np
import pandas as pd
import pytest
from support import assert_pca, dense, layer, means, refused

import scpearson as scp

# An origin, and how many values the covariate takes.
ORIGINS = [(20240101, 2), (1_700_000_000, 200), (-1e9, 3)]
FORMULAS = {
    "~ day": 2,
    "~ 0 + day + group": 4,
    "~ group * day": 6,
    "~ 0 + group + group:day": 6,
    "~ C(group, contr.sum) * day": 6,
    "~ age * day": 4,
    "~ batch * age * day": 8,
    "~ day + I(2 * day) + I(day + 7)": 2,
}


@pytest.fixture(params=ORIGINS, ids=str)
def pair(adata, request):
    """The same data with `day` counted from 0, and from far away."""
    origin, n_values = request.param
    adata.obs["day"] = 2.0 * np.random.default_rng(0).integers(n_values, size=adata.n_obs)
    adata.obs["age"] = adata.obs["age"].round()  # so that its products with day are exact
    far = adata.copy()
    far.obs["day"] += origin
    return adata, far


def linear(adata, design):
    return scp.tl.residual_variance(adata, design=design, out=True)


@pytest.mark.parametrize(("design", "rank"), FORMULAS.items())
def test_origin_in_linear_models(pair, design, rank):
    for adata in pair:
        adata.X = np.log1p(dense(adata.X))
        adata.X[::3, :10] = np.nan
        scp.tl.residual_variance(adata, design=design, residuals_out="e", dtype="float64")
    near, far = pair
    assert far.uns["lm"]["rank"] == rank
    assert far.uns["lm"]["aliased"] == near.uns["lm"]["aliased"]
    assert far.uns["lm"]["orthogonality"] < 1e-12
    np.testing.assert_array_equal(far.var["lm_df"], near.var["lm_df"])
    np.testing.assert_allclose(far.var["lm_rss"], near.var["lm_rss"], rtol=1e-10)
    np.testing.assert_allclose(far.layers["e"], near.layers["e"], atol=1e-10)


def test_origin_in_an_array(pair):
    near, far = (
        linear(each, np.column_stack([each.obs["day"], pd.get_dummies(each.obs["group"])]))
        for each in pair
    )
    assert far.attrs["rank"] == 4
    pd.testing.assert_frame_equal(far, near, rtol=1e-10)


@pytest.mark.parametrize(
    ("design", "rank"),
    [
        ("~ group:day", 4),
        ("~ 0 + day", 1),
        ("~ 0 + day + I(day / 7)", 1),
        ("~ I(age * 0.1 * 3 / age)", 1),  # constant but for rounding
    ],
)
def test_rank_with_far_covariates(pair, design, rank):
    assert linear(pair[1], design).attrs["rank"] == rank


def test_without_an_intercept_the_origin_is_part_of_the_model(adata):
    adata.obs["x"] = x = 1000 + adata.obs["age"].to_numpy() / 10
    rss = np.linalg.lstsq(x[:, None], dense(adata.X))[1]
    np.testing.assert_allclose(linear(adata, "~ 0 + x")["lm_rss"], rss, rtol=1e-10)


@pytest.mark.parametrize("regress_out", ["day", ["day"], "~ 0 + day", "obsm.days"])
def test_origin_in_regress_out(pair, regress_out):
    near, far = pair
    far.obsm["days"] = far.obs[["day"]].to_numpy()
    scp.pp.fit_nb(far)
    scp.pp.pca(far, n_comps=5, regress_out=regress_out)
    design = np.column_stack([np.ones(near.n_obs), near.obs["day"]])
    active = far.obs["nb_size_factor"] > 0
    assert_pca(far.obsm["X_pca"], far.uns["pca"]["variance"], layer(far), active, design)


@pytest.mark.filterwarnings("ignore:As in Seurat")
def test_origin_in_a_regression_within_batches(pair):
    near, far = pair
    far.obs["day"] += 1e8 * (far.obs["batch"] == "b")
    for adata in pair:
        scp.pp.recipe(adata, flavor="seurat", batch="batch", regress_out=["day"], n_comps=5)
    np.testing.assert_allclose(far.uns["pca"]["variance"], near.uns["pca"]["variance"], 1e-5)
    np.testing.assert_allclose(far.obsm["X_pca"], near.obsm["X_pca"], atol=1e-3)


def test_origin_in_supplied_designs(pair):
    far = pair[1]
    mean = np.ones(far.shape) * ((far.obs["group"] != far.obs["group"].iloc[0]).to_numpy()[:, None])
    mean[:, 1:], far.X = 1, dense(far.X) * (mean > 0)
    result = scp.pp.pearson_residuals(far, mean=mean, phi=0.1, design="~ group * day", out=True)
    np.testing.assert_array_equal(result.df, (mean > 0).sum(axis=0) - [4, *[6] * (far.n_vars - 1)])


@pytest.mark.filterwarnings("ignore:The fit of")
@pytest.mark.parametrize("design", ["~ day", "~ 0 + day + group", "~ group * day", "~ age * day"])
def test_origin_in_glms(pair, design):
    for adata in pair:
        scp.pp.fit_nb(adata, method="glm", design=design, phi=0.3)
    near, far = pair
    usual = (near.var["nb_status"] == "ok").to_numpy()
    assert usual.mean() > 0.8
    assert list(far.var["nb_status"][usual]) == list(near.var["nb_status"][usual])
    np.testing.assert_allclose(means(far)[:, usual], means(near)[:, usual], rtol=1e-5)
    df_near, df_far = (scp.pp.pearson_residuals(each, out=True).df for each in pair)
    np.testing.assert_array_equal(df_far, df_near)
    # The stored coefficients belong to the columns as they were given.
    eta = far.obsm["nb_design"] @ far.varm["nb_coefficients"][usual].T
    expected = far.obs[["nb_size_factor"]].to_numpy() * np.exp(eta)
    np.testing.assert_allclose(means(far)[:, usual], expected, rtol=1e-5)
    assert far.obs["day"].iloc[0] in far.obsm["nb_design"][0].data


@pytest.mark.parametrize(
    ("design", "columns", "rank"),
    [
        ("~ flag", ["Intercept", "flag[T.True]"], 2),
        ("~ 0 + flag", ["flag[False]", "flag[True]"], 2),
        ("~ flag + I(flag * age)", ["Intercept", "flag[T.True]", "I(flag * age)"], 3),
        ("~ I(age > 50)", ["Intercept", "I(age > 50)[T.True]"], 2),
        ("~ I(age > 50):group", None, 6),
        ("~ np.where(age > 50, 'old', 'young')", None, 2),
        ("~ np.where(age > 50, np.log(age - 50), 0)", None, 2),
        ("~ bs(age, df=4) + center(area) + Q('batch')", None, 7),
        ("~ C(batch, levels=['b', 'a'])", None, 2),
        ("~ C(`class`)", ["Intercept", "C(Q('class'))[T.1.0]"], 2),
        ("~ `class` + I(`class` * age)", ["Intercept", "class", "I(Q('class') * age)"], 3),
        ("~ (`class` + age)", None, 3),
        ("class", ["Intercept", "class"], 2),
    ],
)
def test_columns_of_a_formula(adata, design, columns, rank):
    adata.obs["flag"] = adata.obs["batch"] == "a"
    adata.obs["class"] = adata.obs["flag"].astype(int)
    record = linear(adata, design).attrs
    assert (record["rank"], record["aliased"]) == (rank, [])
    assert columns in (None, record["columns"])


@pytest.mark.parametrize(
    ("term", "reason"),
    [
        ("np.log(age - 50)", "missing or infinite for {young} cell"),
        ("C(np.sign(np.log(age - 50)))", "missing or infinite for {young} cell"),
        ("I(batch.map(dict(a='x')))", "missing or infinite for {in_b} cell"),
        ("C(batch, levels=['a'])", "missing or infinite for {in_b} cell"),
        ("I(np.log(age - 50) > 1)", "compares a value that is NaN"),
    ],
)
def test_nan_made_in_a_formula_is_refused(adata, term, reason):
    young, in_b = (adata.obs["age"] < 50).sum(), (adata.obs["batch"] == "b").sum()
    with refused(adata, reason.format(young=young, in_b=in_b)):
        scp.tl.residual_variance(adata, design=f"~ group + {term}")


@pytest.mark.parametrize("term", ["C(age):C(area)", "C(age, contr.sum):C(area)"])
def test_too_many_levels_are_refused(adata, term):
    adata.obs["area"] = np.arange(adata.n_obs)
    with refused(adata, "The term .* columns, and the limit is 1,000"):
        scp.tl.residual_variance(adata, design=f"~ {term}")
