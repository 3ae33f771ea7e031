"""A recipe is the public steps with particular settings, and those steps can repeat it."""

import anndata
import numpy as np
import pandas as pd
import pytest
from support import (
    analytic_means,
    assert_residuals,
    dense,
    layer,
    pearson,
    real,
    refused,
    reloaded,
    wrap,
)

import scpearson as scp

FLAVORS = "recommended", "scanpy", "seurat"
PLATELET_MARKERS = ["PPBP", "PF4", "GNG11", "SDPR", "TUBB1", "CLU", "GP9", "SPARC"]


def assert_same_results(left, right):
    columns = ["highly_variable", "highly_variable_rank", "residual_variances"]
    pd.testing.assert_frame_equal(left.var[columns], right.var[columns])
    assert_residuals(left.obsm["X_pca"], right.obsm["X_pca"], 1e-5)


@pytest.mark.parametrize("batch", [None, "batch"])
@pytest.mark.parametrize("flavor", FLAVORS)
def test_recipe_is_three_public_calls(adata, flavor, batch):
    steps = adata.copy()
    scp.pp.recipe(adata, flavor=flavor, batch=batch, n_top_genes=40, n_comps=5)
    scp.pp.fit_nb(steps, **({"method": "sct_v2", "split_by": batch} if flavor == "seurat" else {}))
    scp.pp.highly_variable_genes(steps, flavor=flavor, batch=batch, n_top_genes=40)
    scp.pp.pca(steps, flavor=flavor, n_comps=5)
    assert adata.uns["nb"]["fit_id"] == steps.uns["nb"]["fit_id"]
    np.testing.assert_array_equal(layer(adata), layer(steps))
    assert_same_results(adata, steps)


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize("flavor", FLAVORS)
@pytest.mark.parametrize("clip", [None, 2])
def test_steps_repeat_the_recipe(adata, tmp_path, flavor, clip, suffix):
    settings = {
        "flavor": flavor,
        "batch": adata.obs["batch"].to_numpy(),
        "mask": np.arange(adata.n_vars) % 4 > 0,
        "n_top_genes": 30,
        "n_comps": 4,
        "regress_out": "~ np.log(age)",
        "clip": clip,
    }
    changed = adata.copy()
    scp.pp.recipe(adata, **settings)
    again = reloaded(adata, tmp_path / f"a.{suffix}")
    del again.obs["age"]  # The stored formula is not evaluated again.
    scp.pp.highly_variable_genes(again)
    scp.pp.pca(again)
    assert_same_results(again, adata)

    scp.pp.highly_variable_genes(again, n_top_genes=20, mask=None)
    scp.pp.pca(again, regress_out=None)
    scp.pp.recipe(changed, **settings | {"n_top_genes": 20, "mask": None, "regress_out": None})
    assert_same_results(again, changed)


def test_a_new_fit_ends_the_recipe(adata):
    plain = adata.copy()
    scp.pp.recipe(adata, flavor="scanpy", batch="batch", n_top_genes=9, regress_out="age")
    for each in (adata, plain):
        scp.pp.fit_nb(each)
        scp.pp.highly_variable_genes(each)
        scp.pp.pca(each)
    assert_same_results(adata, plain)
    assert set(adata.obs) == set(plain.obs)
    assert set(adata.obsm) == set(plain.obsm)


def test_dropped_cells_are_told_to_call_the_recipe_again(adata):
    adata.layers["counts"] = adata.X.copy()
    scp.pp.recipe(adata, flavor="seurat", use="counts", batch="batch", n_comps=3)
    with pytest.raises(ValueError, match=r"235 are left.*scp\.pp\.recipe"):
        scp.pp.pca(adata[5:].copy())


def test_recommended_ranks_under_two_clips():
    adata = scp.datasets.simulate(900, 400, proportions=[90, 9, 1], log_fold_change=3, rng=0)
    scp.pp.recipe(adata, n_top_genes=60, n_comps=2, theta=400)
    y = dense(adata.X)
    tight, wide = (pearson(y, analytic_means(y), 1 / 400, clip).var(axis=0) for clip in (10, 30))
    tight_rank, wide_rank = (np.argsort(np.argsort(-each)) for each in (tight, wide))
    expected = np.lexsort((tight_rank, np.minimum(tight_rank, 3 * wide_rank)))[:60]
    np.testing.assert_array_equal(adata.var["highly_variable_rank"].iloc[expected], np.arange(60))
    np.testing.assert_allclose(adata.var["residual_variances"], wide, rtol=1e-7)
    assert (tight_rank[expected] != np.arange(60)).any()


def test_platelet_markers_are_selected_and_show_their_variance():
    adata = real("pbmc3k")
    scp.pp.recipe(adata)
    assert adata.var.loc[PLATELET_MARKERS, "highly_variable"].all()
    assert scp.pp.pearson_residuals(adata, mask=["PPBP"], out=True).variance["PPBP"] > 10


@pytest.mark.parametrize(("n_cells", "n_rare"), [(300, 5), (3000, 20), (3000, 5), (20_000, 5)])
def test_a_rare_type_is_selected_and_stays_together(n_cells, n_rare):
    rng = np.random.default_rng(0)
    y = rng.poisson(0.3, (n_cells, 4000)).astype(np.uint8)
    y[:, :10] = 0
    y[:n_rare, :10] = rng.poisson(20, (n_rare, 10))
    scp.pp.recipe(adata := wrap(y))
    assert adata.var["highly_variable"].iloc[:10].all()
    scores = adata.obsm["X_pca"]
    for cell in range(n_rare):
        nearest = np.argsort(((scores - scores[cell]) ** 2).sum(axis=1))[:n_rare]
        assert (nearest < n_rare).all()


@pytest.mark.parametrize("n_batches", [2, 6, 20])
def test_a_rare_type_of_one_batch_keeps_its_markers(n_batches):
    rng = np.random.default_rng(0)
    y = rng.poisson(0.3, (3000, 4000)).astype(np.uint8)
    y[:, :10] = 0
    y[:5, :10] = rng.poisson(20, (5, 10))
    scp.pp.recipe(adata := wrap(y), batch=np.arange(3000) * n_batches // 3000, n_comps=2)
    assert adata.var["highly_variable"].iloc[:10].all()
    assert adata.var["highly_variable"].sum() == 2000


@pytest.mark.parametrize("size", [1, 2, 30])
@pytest.mark.parametrize("method", ["analytic", "sct_v2"])
def test_a_tiny_batch_has_no_vote(adata, method, size):
    batch = adata.obs["batch"].astype(str).to_numpy(object, copy=True)
    rest = adata[size:].copy()
    batch[:size] = "tiny"
    tables = []
    for each, labels in ((adata, batch), (rest, batch[size:])):
        scp.pp.fit_nb(each, method=method, clip=12)
        tables.append(scp.pp.highly_variable_genes(each, batch=labels, n_top_genes=30, out=True))
    counted = ["means", "variances"]
    pd.testing.assert_frame_equal(*(table.drop(columns=counted) for table in tables))
    np.testing.assert_allclose(tables[0]["means"], dense(adata.X).sum(axis=0) / (adata.n_obs - 1))


def test_batches_that_are_all_small_all_vote(adata):
    scp.pp.recipe(adata, batch=np.arange(adata.n_obs) % 12, n_top_genes=100, n_comps=2)
    assert adata.var["highly_variable_nbatches"].max() == 12


def test_a_selection_of_other_cells_is_refused(adata):
    scp.pp.recipe(adata, n_top_genes=30, n_comps=3)
    subset = adata[adata.obs["group"] == "group_0"].copy()
    scp.pp.pca(subset, reuse_model=True)
    scp.pp.fit_nb(subset)
    with refused(subset, "selected on other cells.*mask='highly_variable'"):
        scp.pp.pca(subset)
    scp.pp.pca(subset, mask="highly_variable")
    np.testing.assert_array_equal(subset.varm["PCs"].any(axis=1), adata.var["highly_variable"])
    scp.pp.fit_nb(joined := anndata.concat([adata[:50], adata[50:100]], merge="same"))
    with refused(joined, "selected on other cells"):
        scp.pp.pca(joined)
    scp.pp.fit_nb(adata, method="sct_v2")
    scp.pp.pca(adata)
    assert adata.uns["pca"]["n_genes"] == 30


@pytest.mark.parametrize("use", ["X", "raw"])
@pytest.mark.parametrize("flavor", FLAVORS)
@pytest.mark.parametrize("masked", [False, True])
def test_antibodies_count_neither_in_depth_nor_in_the_ranking(adata, flavor, masked, use):
    y, rng = dense(adata.X), np.random.default_rng(0)
    both = wrap(np.hstack([y, rng.negative_binomial(1, 0.001, (len(y), 5))]))
    both.var["feature_types"] = ["Gene Expression"] * 120 + ["Antibody Capture"] * 5
    both.raw, genes = both.copy(), wrap(y)
    for each in (both, genes):
        mask = np.arange(each.n_vars) > 3 if masked else None
        options = {"n_top_genes": 30, "n_comps": 3, "use": use if each is both else "X"}
        scp.pp.recipe(each, flavor=flavor, mask=mask, **options)
    np.testing.assert_array_equal(both.obs["nb_size_factor"], y.sum(axis=1))
    assert_same_results(both[:, :120], genes)
    assert_residuals(layer(both)[:, :120], layer(genes))
    assert_residuals(scp.tl.project(both, both, out=True), genes.obsm["X_pca"], 1e-4)
    antibodies = scp.pp.highly_variable_genes(both, mask=both.var_names[120:], out=True)
    assert antibodies["highly_variable"].sum() == 5


@pytest.mark.parametrize("dispersion", ["trend", "common"])
def test_antibodies_do_not_shape_the_dispersions_of_genes(adata, dispersion):
    y, rng = dense(adata.X), np.random.default_rng(0)
    both = wrap(np.hstack([y, rng.negative_binomial(0.2, 0.01, (len(y), 20))]))
    both.var["feature_types"] = ["Gene Expression"] * 120 + ["Antibody Capture"] * 20
    for each in (both, adata):
        scp.pp.fit_nb(each, method="glm", dispersion=dispersion)
    np.testing.assert_allclose(both.var["nb_phi"][:120], adata.var["nb_phi"], rtol=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_pcs_go_where_the_active_preset_looks(adata):
    import scanpy as sc

    if not hasattr(sc, "Preset") or not hasattr(sc.Preset.ScanpyV1, "pca"):
        pytest.skip("this scanpy has no presets")
    older = adata.copy()
    older.obsm["X_pca"] = older.obsm["pca"] = np.ones((adata.n_obs, 2))
    with sc.settings.override(preset=sc.Preset.ScanpyV2Preview):
        for each in (adata, older):
            scp.pp.recipe(each, n_comps=3)
        scp.tl.project(query := adata[:9].copy(), adata)
    assert (set(adata.obsm), "pca" in adata.varm, "PCs" in adata.varm) == ({"pca"}, True, False)
    assert_residuals(query.obsm["pca"], adata.obsm["pca"][:9], 1e-4)
    for key in ("pca", "X_pca"):
        np.testing.assert_array_equal(older.obsm[key], adata.obsm["pca"])
    scp.pp.pca(adata, n_comps=2)
    assert adata.obsm["pca"].shape == adata.obsm["X_pca"].shape == (adata.n_obs, 2)
