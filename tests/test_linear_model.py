import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import sparse
from support import dense, from_r, real, refused, wrap

import scpearson as scp


def fit(adata, **keywords):
    return scp.tl.residual_variance(adata, out=True, **keywords)


@pytest.mark.parametrize("case", ["", "missing_", "weighted_"])
def test_equals_limma(case):
    """R: `lmFit`, then `squeezeVar`."""
    adata, limma = (
        real("logexpr_bladderbatch")[:, :2000].copy(),
        from_r("logexpr_bladderbatch.limma"),
    )
    sample, gene = np.indices(adata.shape)
    if case:
        in_third = (adata.obs["batch"].astype(str) == "3").to_numpy()[:, None]
        adata.X[((7 * gene + 3 * sample) % 11 == 0) | ((gene % 5 == 0) & in_third)] = np.nan
    weights = (gene + sample) % 4 / 2 if case == "weighted_" else None
    table = fit(adata, design="~ batch + cancer + outcome", weights=weights, moderate=True)
    np.testing.assert_array_equal(table["lm_df"], limma[f"{case}df"])
    np.testing.assert_allclose(table["lm_variance"], limma[f"{case}variance"], rtol=1e-8)
    assert (len(table.attrs["columns"]), table.attrs["rank"]) == (11, 9)
    assert table.attrs["orthogonality"] < 1e-12
    if not case:
        moderated = table["lm_moderated_variance"]
        np.testing.assert_allclose(moderated, limma["moderated_variance"], rtol=1e-6)
        assert table.attrs["prior_df"] == pytest.approx(4.35351, abs=1e-5)
        assert table.attrs["prior_variance"] == pytest.approx(0.172855, abs=1e-6)


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize("seed", range(24))
def test_equals_statsmodels(small_blocks, seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(25, 90)
    levels = np.eye(4)[rng.integers(4, size=n)]
    design = np.column_stack([np.ones(n), levels, rng.normal(size=(n, seed % 3))])
    design = rng.permutation(np.column_stack([design, 2 * design[:, -1]]), axis=1)
    y = rng.normal(size=(n, 12)) * (rng.random((n, 12)) < 0.6)
    y[rng.random(y.shape) < 0.1 * (seed % 2)] = np.nan
    weights = (None, rng.integers(4, size=n) / 2, rng.integers(4, size=y.shape) / 2)[seed // 8]
    adata = wrap((np.asarray, sparse.csr_array, sparse.csc_array)[seed // 2 % 3](y))
    scp.tl.residual_variance(
        adata, design=design, weights=weights, residuals_out="e", dtype="float64"
    )
    weights = np.broadcast_to(1 if weights is None else weights.T, y.T.shape)
    for gene, (values, w) in enumerate(zip(y.T, weights, strict=True)):
        used = ~np.isnan(values) & (w > 0)
        other = sm.WLS(values[used], design[used], w[used]).fit()
        assert adata.var["lm_df"].iloc[gene] == other.df_resid
        assert adata.var["lm_variance"].iloc[gene] == pytest.approx(other.scale, rel=1e-9)
        np.testing.assert_allclose(adata.layers["e"][used, gene], other.resid, atol=1e-9)
        assert np.isnan(adata.layers["e"][~used, gene]).all()


def test_missing_values_and_zero_weights():
    y = np.random.default_rng(0).normal(size=(6, 4))
    y[0, 1] = y[:3, 2] = y[:, 3] = np.nan
    table = fit(wrap(y, group=list("aaabbb")), design="~ group")
    assert table["lm_df"].tolist() == [4, 3, 2, 0]
    assert table["lm_rank"].tolist() == [2, 2, 1, 0]
    assert fit(wrap(y[:4, :1]), weights=[1, 1, 1, 0])["lm_df"].tolist() == [2]


def test_aliased_column_is_named():
    adata = wrap(np.arange(6.0)[:, None])
    adata.obsm["design"] = pd.DataFrame(
        {"one": 1, "a": [1, 1, 1, 0, 0, 0], "b": [0, 0, 0, 1, 1, 1]}, adata.obs_names
    )
    scp.tl.residual_variance(adata, design="obsm.design")
    assert (adata.uns["lm"]["rank"], adata.uns["lm"]["aliased"]) == (2, ["b"])
    assert adata.var["lm_df"].tolist() == [4]


def test_saturated_design():
    with pytest.warns(UserWarning, match="saturated") as caught:
        table = fit(wrap(np.eye(3), name=list("abc")), design="~ name", confidence=0.9)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert (table["lm_df"] == 0).all()
    assert table[["lm_variance", "lm_variance_low"]].isna().all(axis=None)


def test_perfect_fits_have_variance_zero():
    adata = wrap([[0.1, 0, 0], [0.1, 0, 0], [0.1, 1, 0], [0.1, 1, 0]], x=[0, 0, 1, 1])
    assert fit(adata, design="~ x")["lm_variance"].tolist() == [0, 0, 0]


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_large_offset_keeps_its_digits(adata, container):
    noise = np.random.default_rng(0).uniform(-1, 1, adata.shape)
    adata.layers["noise"], adata.layers["shifted"] = noise, container(1e6 + noise)
    plain, shifted = (fit(adata, use=use, design="~ group + age") for use in ("noise", "shifted"))
    np.testing.assert_allclose(shifted["lm_variance"], plain["lm_variance"], rtol=1e-7)


def test_scale_and_order_of_columns(adata):
    design = pd.get_dummies(adata.obs[["group", "batch", "age"]]).to_numpy(float)
    plain = fit(adata, design=design)
    changed = fit(adata, design=(design * 10.0 ** np.array([9, -9, 0, 4, -4, 1]))[:, ::-1])
    np.testing.assert_array_equal(plain["lm_df"], changed["lm_df"])
    np.testing.assert_allclose(plain["lm_variance"], changed["lm_variance"], rtol=1e-9)


def test_unbiased_and_covering():
    rng = np.random.default_rng(0)
    adata = wrap(rng.normal(5, 2, (8, 20_000)), group=list("aabbccdd"), x=rng.normal(size=8))
    table = fit(adata, design="~ group + x", confidence=0.95)
    assert table["lm_variance"].mean() == pytest.approx(4, rel=0.02)
    covered = (table["lm_variance_low"] < 4) & (table["lm_variance_high"] > 4)
    assert covered.mean() == pytest.approx(0.95, abs=0.005)


def test_awkward_columns(adata):
    obs = adata.obs
    obs["orig.ident"], obs["percent mito"] = obs["group"].astype("string"), obs["age"]
    obs["flag"] = (obs["batch"] == "a").astype("boolean")
    obs["count"] = (obs["age"] ** 2).round().astype("Int64")
    obs["group"] = obs["group"].cat.add_categories(["unused"])
    expected = fit(adata, design="~ group + age + batch + I((age ** 2).round())")
    actual = fit(adata, design="~ orig.ident + `percent mito` + flag + count")
    pd.testing.assert_frame_equal(actual, expected)
    assert expected.attrs["aliased"] == []
    assert fit(adata, design="~ C(orig.ident)").attrs["rank"] == 3
    assert fit(adata, design="percent mito").attrs["rank"] == 2


def test_interactions_and_many_levels():
    rng = np.random.default_rng(0)
    adata = wrap(rng.normal(size=(2000, 3)), donor=rng.integers(200, size=2000).astype(str))
    adata.obs["dose"] = rng.choice(["low", "high"], 2000)
    groups = adata.to_df().groupby([adata.obs["donor"], adata.obs["dose"]])
    table = fit(adata, design="~ donor * dose")
    assert (table["lm_rank"] == groups.ngroups).all()
    np.testing.assert_allclose(table["lm_rss"], ((adata.X - groups.transform("mean")) ** 2).sum())


def test_bad_input(adata):
    for weights in (-np.ones(adata.n_obs), np.full(adata.shape, np.inf), -np.ones(adata.shape)):
        with refused(adata, "Weights must be finite and not negative"):
            scp.tl.residual_variance(adata, weights=weights)
    with refused(adata, "'grup'.*'group'", KeyError):
        scp.tl.residual_variance(adata, design="~ grup")
    with refused(adata, "one right-hand side"):
        scp.tl.residual_variance(adata, design="age ~ group")
    with refused(adata, "missing or infinite for 1 cell"):
        scp.tl.residual_variance(adata, design="~ np.log(area)")
    adata.X = dense(adata.X)
    adata.X[4, 9] = -np.inf
    with refused(adata, "cell 'cell_4', gene 'gene_9'"):
        scp.tl.residual_variance(adata)


def test_mask_and_keys(adata):
    scp.tl.residual_variance(adata, confidence=0.9)
    scp.tl.residual_variance(adata, mask="marker", out="var.some")
    scp.tl.residual_variance(adata)
    assert "lm_variance_low" not in adata.var
    expected = adata.var["lm_variance"].where(adata.var["marker"])
    np.testing.assert_allclose(adata.var["some_variance"], expected)
    np.testing.assert_allclose(adata.var["lm_variance"], dense(adata.X).var(axis=0, ddof=1))


@pytest.mark.parametrize("design", ["~ 0 + flag", "~ group:flag", "~ flag:age", "~ flag + age"])
@pytest.mark.parametrize("dtype", [bool, "boolean", object])
def test_a_boolean_is_a_factor_in_a_formula(adata, design, dtype):
    flag = adata.obs["batch"] == "a"
    adata.obs["flag"] = flag.astype(str)
    expected = fit(adata, design=design)
    adata.obs["flag"] = flag.astype(dtype)
    np.testing.assert_allclose(fit(adata, design=design), expected, rtol=1e-10)


def test_values_that_would_mislead_are_refused(adata):
    adata.obs["day"] = np.arange(adata.n_obs).astype("datetime64[D]")
    with refused(adata, "holds times"):
        fit(adata, design="~ day")
    with pytest.raises(ValueError, match="must be finite"):
        fit(wrap([[1e155], [2e155], [3e155]]))
    with pytest.raises(ValueError, match="Every value in X is missing"):
        fit(wrap([[np.nan], [np.nan]]))


@pytest.mark.parametrize("origin", [0, 20240101])
def test_coefficients_give_the_fitted_values(origin):
    rng = np.random.default_rng(0)
    values, group, day = rng.normal(size=(12, 4)), np.arange(12) % 3, rng.integers(9, size=12)
    values[group == 2, 1] = np.nan
    adata = wrap(values, group=group.astype(str), day=day + origin, again=1.0 * (group == 1))
    keywords = {"mask": np.arange(4) < 3, "residuals_out": "left", "dtype": "float64"}
    scp.tl.residual_variance(adata, design="~ group + day + again", **keywords)
    found = adata.varm["lm_coefficients"]
    aliased = [[0, 0, 0, 0, 1], [0, 0, 1, 0, 1], [0, 0, 0, 0, 1], [1, 1, 1, 1, 1]]
    np.testing.assert_array_equal(np.isnan(found), aliased)
    expected = np.linalg.lstsq(np.c_[np.ones(12), group == 1, group == 2, day], values[:, 0])[0]
    np.testing.assert_allclose(found[0, 1:4], expected[1:], rtol=1e-8)
    fitted = adata.obsm["lm_design"] @ np.nan_to_num(found).T
    np.testing.assert_allclose((values - fitted)[:, :3], adata.layers["left"][:, :3], atol=1e-7)
