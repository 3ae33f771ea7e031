"""Batch effects go into the model's means, and cell types stay apart."""

from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.neighbors import NearestNeighbors
from support import (
    assert_residuals,
    dense,
    layer,
    means,
    real,
    refused,
    reloaded,
    stored_formula,
    wrap,
)

import scpearson as scp
from scpearson._analyses import matching

SHARES = [0.6, 0.25, 0.15, 0], [0.1, 0.25, 0.45, 0.2]  # of the types, in each of two batches


@cache
def _study(n_cells, spread):
    rng = np.random.default_rng(0)
    base = rng.lognormal(0, 1.2, 500)
    rates = base / base.sum() * rng.lognormal(0, 1.3 * (rng.random((4, 500)) < 0.15))
    factors, batch = rng.lognormal(0, spread, (2, 500)), np.arange(n_cells) % 2
    types = np.array([rng.choice(4, p=SHARES[each]) for each in batch])
    counts = rng.poisson(1500 * rng.lognormal(0, 0.3, (n_cells, 1)) * rates[types] * factors[batch])
    adata = wrap(
        sparse.csr_matrix(counts, dtype="f4"), batch=np.array(["a", "b"])[batch], type=types
    )
    adata.var["log_ratio"] = np.log(factors[1] / factors[0])
    return adata


def study(n_cells=1200, spread=0.5):
    return _study(n_cells, spread).copy()


def integrated(adata, batch="batch", **keywords):
    scp.pp.recipe(adata, batch=batch, integrate=True, **keywords)
    return adata


def neighbours_alike(adata, column):
    found = NearestNeighbors(n_neighbors=15).fit(adata.obsm["X_pca"]).kneighbors()[1]
    values = adata.obs[column].to_numpy()
    return (values[found] == values[:, None]).mean(axis=1)


def assert_planted_factors(adata):
    errors = np.diff(np.log(adata.varm["nb_factors"]))[:, 0] - adata.var["log_ratio"]
    errors = errors[dense(study(2400).X).mean(axis=0) > 0.5]
    assert (np.abs(errors - errors.median()) < np.log(1.15)).mean() > 0.9


@pytest.mark.parametrize("most_cells", [20_000, 400])
def test_planted_factors_are_found_despite_composition(most_cells, monkeypatch):
    monkeypatch.setattr(matching, "MOST_CELLS", most_cells)
    adata = integrated(study(2400))
    assert adata.uns["integration"]["n_matched_cells"] == min(most_cells, 2400)
    assert_planted_factors(adata)
    assert neighbours_alike(adata, "type").mean() > 0.98
    assert neighbours_alike(adata, "batch")[adata.obs["type"] == 1].mean() < 0.7


def test_it_is_an_ordinary_model(tmp_path):
    adata = reloaded(integrated(study()), tmp_path / "a.h5ad")
    split, rates = adata.obs["nb_split"], np.exp(adata.varm["nb_coefficients"]).T
    np.testing.assert_allclose(means(adata), adata.obs[["nb_size_factor"]].values * rates[split])
    np.testing.assert_allclose(means(adata).sum(axis=0), dense(adata.X).sum(axis=0))
    assert_residuals(layer(adata), stored_formula(adata))
    assert scp.pp.pearson_residuals(adata, out=True).df.max() == adata.n_obs - 2
    assert_residuals(scp.pp.pca(adata, out=True).scores, adata.obsm["X_pca"], 1e-4)

    def spread_of_ratios(counts):  # between the batches, within a type that both have
        cells = (adata.obs["type"] == 1).to_numpy()
        by_batch = pd.DataFrame(dense(counts)[cells]).groupby(split[cells].to_numpy()).mean()
        return np.log(by_batch.loc[:, by_batch.min() > 2]).diff().iloc[1].std()

    assert (
        spread_of_ratios(scp.pp.corrected_counts(adata, out=True)) < spread_of_ratios(adata.X) / 3
    )

    scp.tl.check_fit(adata, by="batch")
    for plot in (scp.pl.check_fit, scp.pl.residual_variance, scp.pl.dispersion):
        plot(adata)
    assert len(scp.pl.gene_fit(adata, "3").lines) == 2
    plt.close("all")
    scp.pp.fit_nb(adata)
    assert not {"integration", "nb_factors"} & {*adata.uns, *adata.varm}


@pytest.mark.parametrize("keywords", [{}, {"n_comps": 7, "denoise": False, "n_top_genes": 200}])
def test_the_recipe_is_the_public_steps(keywords):
    expected, adata = integrated(study(), **keywords), study()
    scp.pp.recipe(adata, batch="batch", **keywords)
    for _ in range(2):
        scp.pp.integrate(adata, "batch")
        assert_residuals(adata.obsm["X_pca"], expected.obsm["X_pca"], 1e-4)
        assert_residuals(adata.varm["nb_factors"], expected.varm["nb_factors"], 1e-6)


@pytest.mark.parametrize("most_cells", [20_000, 400])
def test_order_and_names_of_batches_do_not_matter(most_cells, monkeypatch):
    monkeypatch.setattr(matching, "MOST_CELLS", most_cells)
    cells, expected = np.random.default_rng(0).permutation(1200), integrated(study())
    adata = study()[cells].copy()[:, ::-1].copy()
    adata.obs["batch"] = adata.obs["batch"].map({"a": "z/1", "b": "10"})
    assert_residuals(integrated(adata, n_jobs=1).obsm["X_pca"], expected.obsm["X_pca"][cells], 1e-3)


@pytest.mark.parametrize("n_batches", [2, 40])
def test_random_batches_change_little(n_batches):
    adata = integrated(study(spread=0), np.random.default_rng(0).integers(n_batches, size=1200))
    assert np.log(adata.varm["nb_factors"][adata.var["means"] > 2]).std() < 0.15
    assert neighbours_alike(adata, "type").mean() > 0.99


def test_sorted_types_are_named_and_stay_apart():
    with pytest.warns(UserWarning, match="poorly matched.*'0', '1', '2', '3'"):
        adata = integrated(study(spread=0), "type")
    assert adata.uns["integration"]["batches"]["matched"].max() < 0.5
    assert neighbours_alike(adata, "type").mean() > 0.99


def test_an_effect_that_dwarfs_the_types_is_mostly_removed():
    adata = integrated(study(spread=1))
    assert neighbours_alike(adata, "type").mean() > 0.98
    planted = adata.var["log_ratio"][adata.var["means"] > 0.5]
    left = np.diff(np.log(adata.varm["nb_factors"]))[adata.var["means"] > 0.5, 0] - planted
    assert left.std() < planted.std() / 4


def test_donors_mix_across_chemistries():
    adata = study(2400)
    adata.obs["donor"] = np.random.default_rng(0).integers(5, size=2400)
    integrated(adata, ["batch", "donor"])
    assert neighbours_alike(adata, "batch")[adata.obs["type"] == 1].mean() < 0.75


def test_a_few_cells_keep_the_common_rates(adata):
    labels = adata.obs["batch"].astype(str).to_numpy()
    labels[:3], labels[7] = "few", "empty"
    table = integrated(adata, labels).uns["integration"]["batches"]
    assert table["matched"].isna().tolist() == [False, False, True, True]
    assert (adata.varm["nb_factors"][:, 2:] == 1).all()
    assert not adata.obsm["X_pca"][7].any()


def test_one_batch_is_left_alone(adata):
    scp.pp.recipe(plain := adata.copy())
    scores = integrated(adata, np.zeros(adata.n_obs)).obsm["X_pca"]
    assert_residuals(scores, plain.obsm["X_pca"], 1e-4)


def test_reads_beside_molecules():
    adata = study(2400)
    adata.X = sparse.csr_matrix(dense(adata.X) * np.resize([1, 50], (2400, 1)))
    assert_planted_factors(integrated(adata, amplification={"a": 1, "b": 50}))
    assert neighbours_alike(adata, "batch")[adata.obs["type"] == 1].mean() < 0.7


def test_refusals(adata):
    with refused(adata, "needs `batch`"):
        scp.pp.recipe(adata, integrate=True)
    with refused(adata, "Leave it or `integrate` out"):
        scp.pp.recipe(adata, flavor="seurat", batch="batch", integrate=True)
    scp.pp.fit_nb(adata, split_by="batch")
    with refused(adata, "no PCA"):
        scp.pp.integrate(adata, "batch")
    scp.pp.pca(adata)
    with refused(adata, "one rate for each gene"):
        scp.pp.integrate(adata, "batch")
    scp.pp.recipe(adata)
    with refused(subset := adata[:100].copy(), "Cells were dropped"):
        scp.pp.integrate(subset, "batch")
    scp.pp.pca(adata, regress_out="age")
    with refused(adata, "Integrate first"):
        scp.pp.integrate(adata, "batch")


def test_interferon_is_removed_and_markers_are_not():
    adata = integrated(real("kang_ifnb")[::4].copy(), "condition")
    change = pd.Series(np.diff(np.log2(adata.varm["nb_factors"]))[:, 0], adata.var_names).abs()
    assert {"CXCL10", "IFIT1", "IFIT3", "ISG15"} <= set(change.nlargest(20).index)
    assert change[["CD3D", "MS4A1", "NKG7", "GNLY"]].max() < 0.6
