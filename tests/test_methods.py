"""What must hold for every method, with every option."""

import numpy as np
import pytest
from support import (
    METHODS,
    assert_pca,
    assert_residuals,
    dense,
    example,
    layer,
    means,
    stored_formula,
)

import scpearson as scp

FITS = [
    *({"method": method} for method in METHODS),
    {"method": "glm", "design": "~ group", "depth_model": "regression", "dispersion": "common"},
    {"method": "glm", "design": "~ group + age", "clip": 3, "variance_floor": 0.2},
]


@pytest.mark.parametrize("fractional", [False, True])
@pytest.mark.parametrize("size_factors", [None, "area"])
@pytest.mark.parametrize("split_by", [None, "batch"])
@pytest.mark.parametrize("fit", FITS, ids=str)
def test_grid(adata, fit, split_by, size_factors, fractional):
    adata.X = dense(adata.X) * (0.8 if fractional else 1)
    adata.X[adata.obs["batch"] == "a", 0] = 0
    options = {**fit, "size_factors": size_factors, "allow_fractional": fractional}
    scp.pp.fit_nb(adata, split_by=split_by, **options)
    expected, active = stored_formula(adata), (adata.obs["area"] > 0).to_numpy()
    assert np.isfinite(expected).all()
    result = scp.pp.pearson_residuals(adata, out=True)
    assert_residuals(result.residuals, expected, 1e-4)
    rss = (result.variance * result.df).fillna(0)
    np.testing.assert_allclose(rss[result.df > 0], (expected**2).sum(0)[result.df > 0], rtol=1e-5)
    table = scp.pp.highly_variable_genes(adata, out=True)
    np.testing.assert_allclose(table["residual_variances"], expected[active].var(axis=0), rtol=1e-7)
    components = scp.pp.pca(adata, n_comps=5, out=True)
    assert_pca(components.scores, components.variance, expected, active)
    if split_by:
        assert adata.var["nb_status"].iloc[0] == "absent_in_group"
        alone = adata[adata.obs["batch"] == "a"].copy()
        scp.pp.fit_nb(alone, **options)
        np.testing.assert_allclose(means(adata)[adata.obs["batch"] == "a"], means(alone), rtol=1e-6)


@pytest.mark.parametrize("fit", FITS, ids=str)
def test_order_threads_and_blocks_do_not_matter(fit, monkeypatch):
    adata, rng = example(300, 2600), np.random.default_rng(0)
    shuffled = adata[rng.permutation(adata.n_obs)][:, rng.permutation(adata.n_vars)].copy()
    for each, n_jobs, block_bytes in ((adata, 1, 2**23), (shuffled, 3, 2**17)):
        monkeypatch.setattr(scp.settings, "block_bytes", block_bytes)
        scp.pp.fit_nb(each, n_jobs=n_jobs, **fit)
        scp.pp.highly_variable_genes(each, n_top_genes=200, n_jobs=n_jobs)
        scp.pp.pca(each, n_comps=2, n_jobs=n_jobs)
    restored = shuffled[adata.obs_names][:, adata.var_names]
    assert_residuals(layer(restored), layer(adata), 1e-6)
    np.testing.assert_array_equal(restored.var["highly_variable"], adata.var["highly_variable"])
    assert_residuals(restored.obsm["X_pca"], adata.obsm["X_pca"], 1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_unit_of_size_factors_does_not_matter(adata, method):
    scp.pp.fit_nb(adata, method=method, size_factors="area")
    expected = layer(adata)
    scp.pp.fit_nb(adata, method=method, size_factors=adata.obs["area"] * 1e-4)
    assert_residuals(layer(adata), expected, 1e-6)
