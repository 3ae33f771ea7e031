from itertools import combinations

import numpy as np
import pytest
from support import dense, from_r, layer, means, real, refused

import scpearson as scp
from scpearson._models.sctransform import regularise


def overlap(left, right):
    return len(left.nlargest(3000).index.intersection(right.nlargest(3000).index)) / 3000


def distance(left, right):
    return np.abs(np.log(left / right)).median()


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("pbmc3k", "sct_v1"),
        ("pbmc3k", "sct_v2"),
        ("cellbench_5cl_celseq2", "sct_v1"),
        ("cellbench_5cl_celseq2", "sct_v2"),
        ("kang_ifnb", "sct_v2"),
    ],
)
def test_within_the_spread_of_r(name, method):
    """R: `vst(counts, n_cells = min(5000, n))`, with or without `vst.flavor = "v2"`, seeds 1-3."""
    adata, reference = real(name), from_r(f"{name}.{method}")
    scp.pp.fit_nb(adata, method=method)
    table = scp.pp.highly_variable_genes(adata, out=True).reset_index(drop=True)
    ours = table["residual_variances"][reference.index] * adata.n_obs / (adata.n_obs - 1)
    seeds = [reference[column] for column in reference]
    pairs = list(combinations(seeds, 2))
    assert np.mean([overlap(ours, r) for r in seeds]) >= min(overlap(*p) for p in pairs) - 0.01
    assert np.mean([distance(ours, r) for r in seeds]) <= max(distance(*p) for p in pairs) + 0.005
    assert np.flatnonzero(adata.var["nb_status"] == "ok").tolist() == reference.index.tolist()


@pytest.mark.parametrize("method", ["sct_v1", "sct_v2"])
def test_regularisation_of_the_step_one_table_of_r(method):
    """R: the step-1 and the regularised parameters of that call at seed 1."""
    steps = from_r(f"pbmc3k.{method}.steps").sort_values("step1_order")
    y = dense(real("pbmc3k").X[:, steps.index])
    steps["geometric_mean"] = np.expm1(np.log1p(y).mean(axis=0))
    v2 = method == "sct_v2"
    steps["poisson"] = v2 & ((y.var(axis=0, ddof=1) <= y.mean(axis=0)) | (y.mean(axis=0) < 0.001))
    first, smoothed = steps.dropna(subset="step1_order"), steps[~steps["poisson"]]
    names = ["intercept"] if v2 else ["intercept", "slope_log10"]
    phi, coefficients = regularise(
        first["geometric_mean"].to_numpy(),
        1 / first["step1_theta"].to_numpy(),
        first[[f"step1_{name}" for name in names]].to_numpy().T,
        (~first["poisson"] & np.isfinite(first["step1_theta"])).to_numpy(),
        smoothed["geometric_mean"].to_numpy(),
    )
    np.testing.assert_allclose(1 / phi, smoothed["theta"], rtol=0.01)
    np.testing.assert_allclose(coefficients.T, smoothed[names], rtol=0.01)


def test_step_one_of_v1_equals_that_of_r():
    adata, steps = real("pbmc3k"), from_r("pbmc3k.sct_v1.steps")
    scp.pp.fit_nb(adata, method="sct_v1")
    ratio = (adata.var["nb_phi_raw"].to_numpy()[steps.index] * steps["step1_theta"]).dropna()
    assert len(ratio) > 300
    assert (np.abs(np.log(ratio)) < 1e-3).mean() > 0.98


@pytest.mark.parametrize("method", ["sct_v1", "sct_v2"])
def test_simulated_dispersion_is_recovered(method):
    adata = scp.datasets.simulate(1500, 600, phi=0.3, depth=5000, rng=0)
    scp.pp.fit_nb(adata, method=method, size_factors="size_factor")
    assert adata.var["nb_phi_raw"].median() == pytest.approx(0.3, rel=0.05)


def test_floor_rare_genes_and_poisson_genes(adata):
    y = dense(adata.X)
    y[:, :2] = 0
    y[:4, 0], y[10:200, 1] = 3, 1
    adata.X = y
    scp.pp.fit_nb(adata, method="sct_v2")
    scp.pp.highly_variable_genes(adata)
    modelled = y[:, (y > 0).sum(axis=0) >= 5]
    assert adata.uns["nb"]["variance_floor"] == (np.median(modelled[modelled > 0]) / 5) ** 2
    assert adata.var["nb_status"].iloc[:2].tolist() == ["few_cells", "ok"]
    assert adata.var["nb_phi"].iloc[:2].tolist() == [0, 0]
    assert adata.var["highly_variable"].iloc[:2].tolist() == [False, True]
    assert np.isfinite(layer(adata)).all()


@pytest.mark.parametrize("method", ["analytic", "sct_v2", "sct_v1"])
@pytest.mark.parametrize("split_by", [None, "batch"])
def test_corrected_counts(adata, small_blocks, method, split_by):
    scp.pp.fit_nb(adata, method=method, split_by=split_by)
    scp.pp.corrected_counts(adata)
    size = adata.obs["nb_size_factor"].where(lambda values: values > 0)
    groups = adata.obs["batch"] if split_by else np.zeros(adata.n_obs)
    depth = np.exp(np.log(size).groupby(groups, observed=True).median().min())
    assert adata.uns["corrected_counts"]["target_depth"] == pytest.approx(depth)
    split = adata.obs["nb_split"].to_numpy() if split_by else np.zeros(adata.n_obs, int)
    per_gene = adata.varm if split_by else adata.var
    phi = np.atleast_2d(per_gene["nb_phi"].T)[split]
    slope = np.atleast_2d(per_gene["nb_slope"].T)[split] if method == "sct_v1" else 1
    mu = depth**slope * np.exp(adata.varm["nb_coefficients"].T[split])
    mu[size.isna()] = 0
    value = mu + layer(adata, clip=np.inf) * np.sqrt(mu + phi * mu**2)
    assert adata.layers["corrected_counts"].format == "csr"
    np.testing.assert_array_equal(dense(adata.layers["corrected_counts"]), value.round().clip(0))
    with refused(adata, "target_depth"):
        scp.pp.corrected_counts(adata, target_depth=0)


@pytest.mark.parametrize("depth", [0.1, 1, 30])
@pytest.mark.parametrize("design", ["~ group", "~ group + age"])
def test_corrected_zeros_follow_each_cells_own_target(adata, design, depth):
    scp.pp.fit_nb(adata, method="glm", design=design, phi=0.1, size_factors="size_factor")
    mu = means(adata) * depth / adata.obs[["size_factor"]].to_numpy()
    value = mu + layer(adata) * np.sqrt(mu + 0.1 * mu**2)
    corrected = scp.pp.corrected_counts(adata, target_depth=depth, out=True)
    np.testing.assert_array_equal(dense(corrected), value.round().clip(0))
    assert corrected.has_canonical_format
    assert corrected.data.all()
