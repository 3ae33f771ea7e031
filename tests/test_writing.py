"""Our names are replaced without asking, and any other entry only if a record lists it."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from support import assert_residuals, dense, layer, means, pearson, refused, reloaded

import scpearson as scp

STORED = Path(__file__).parent / "stored"
NOT_OURS = "would overwrite.*no record"


def test_a_fit_replaces_our_names_but_deletes_only_what_it_wrote(adata):
    adata.layers["nb_mean"], adata.obs["nb_split"] = adata.X.copy(), "train"
    adata.var["nb_slope"] = 7
    for _ in range(2):
        scp.pp.recipe(adata, n_comps=2)
    assert (adata.layers["nb_mean"] != adata.X).nnz == 0
    assert (adata.obs["nb_split"] == "train").all()
    assert (adata.var["nb_slope"] == 7).all()
    scp.pp.fit_nb(adata, split_by="batch")
    assert set(adata.obs["nb_split"]) == {0, 1}
    with refused(adata, NOT_OURS):
        scp.pp.pearson_residuals(adata, mean=np.ones(adata.shape), phi=0, rank=0)


def test_supplied_means_in_a_layer_of_that_name_stay_the_users(adata):
    adata.layers["nb_mean"] = np.ones(adata.shape)
    scp.pp.pearson_residuals(adata, mean="nb_mean", phi=0, rank=0)
    scp.pp.fit_nb(adata)
    assert (adata.layers["nb_mean"] == 1).all()


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        (scp.pp.pca, {"out": "spatial"}),
        (scp.pp.pca, {"out": "rate"}),
        (scp.pp.pearson_residuals, {"out": "counts"}),
        (scp.pp.pearson_residuals, {"out": "var.spatial"}),
        (scp.pp.corrected_counts, {"out": "counts"}),
        (scp.pp.fit_nb, {"means_out": "counts"}),
        (scp.pp.highly_variable_genes, {"out": "marker"}),
        (scp.tl.residual_variance, {"residuals_out": "counts"}),
        (scp.tl.residual_variance, {"out": "spatial"}),
    ],
)
def test_users_entries_are_not_overwritten(adata, function, keywords):
    adata.uns["spatial"], adata.layers["counts"] = {"image": np.eye(2)}, adata.X.copy()
    scp.pp.recipe(adata, n_comps=2)
    with refused(adata, NOT_OURS):
        function(adata, **keywords)


def test_one_result_does_not_overwrite_another(adata):
    scp.pp.recipe(adata, n_comps=2)
    scp.pp.pca(adata, out="mine")
    with refused(adata, "uses the name 'PCs' itself"):
        scp.pp.pca(adata, out="PCs")
    with refused(adata, NOT_OURS):
        scp.pp.pearson_residuals(adata, out="mine")


def everything(adata):
    scp.pp.fit_nb(adata, means_out="mu")
    scp.pp.recipe(adata, n_comps=2, batch="batch")
    scp.pp.highly_variable_genes(adata, out="genes")
    scp.pp.pca(adata, out="axes")
    scp.pp.pearson_residuals(adata)
    scp.pp.corrected_counts(adata)
    scp.tl.residual_variance(adata, residuals_out="e")


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_our_own_entries_are_replaced(adata, tmp_path, suffix):
    everything(adata)
    subset = reloaded(adata, tmp_path / f"a.{suffix}")[20:]
    everything(subset)
    assert subset.uns["pearson_residuals"]["n_obs"] == subset.n_obs


def test_our_entries_are_replaced_after_obs_was_tidied(adata):
    columns = list(adata.obs)
    everything(adata)
    adata.obs, adata.layers["pearson_residuals"][:] = adata.obs[columns].copy(), 0
    everything(adata)
    assert adata.layers["pearson_residuals"].any()


def test_residuals_are_replaced_after_a_concat_of_unlike_parts(adata):
    parts = [adata[:100].copy(), adata[100:].copy()]
    for part, step in zip(parts, (scp.pp.fit_nb, scp.pp.recipe), strict=True):
        step(part)
        scp.pp.pearson_residuals(part)
    scp.pp.fit_nb(joined := anndata.concat(parts, uns_merge="same"))
    scp.pp.pearson_residuals(joined)
    assert joined.uns["pearson_residuals"]["n_obs"] == adata.n_obs - 1


@pytest.mark.parametrize("merge", [None, "first", "same"])
def test_default_entries_are_replaced_after_a_concat(adata, merge):
    parts = [adata[:100].copy(), adata[100:].copy()]
    for each in [*parts, None]:
        each = anndata.concat(parts, merge=merge, uns_merge=merge) if each is None else each
        scp.pp.recipe(each, n_comps=2, batch="batch")
        scp.pp.pearson_residuals(each)
    assert each.uns["pearson_residuals"]["n_obs"] == adata.n_obs - 1


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["glm", "recipe", "supplied"])
def test_entries_of_earlier_formats_are_replaced(name, version):
    adata = anndata.read_h5ad(STORED / f"format_{version}_{name}.h5ad")
    scp.pp.recipe(adata, n_comps=2)
    scp.pp.pearson_residuals(adata)
    scp.tl.residual_variance(adata)
    scp.tl.check_fit(adata)
    assert adata.uns["pearson_residuals"]["method"] == "analytic"
    gone = {"nb_mean", "nb_design", "nb_phi_raw", "nb_checksum", "nb_entries", "pca_check"}
    assert not gone & {*adata.layers, *adata.obsm, *adata.var, *adata.obs}
    assert "scpearson" not in adata.uns


def test_named_results_of_format_2_stay_replaceable():
    adata = anndata.read_h5ad(STORED / "format_2_recipe.h5ad")
    for key in ("mu", "corrected_counts", "theirs"):
        adata.layers[key] = adata.X.copy()
    adata.uns["corrected_counts"] = {"target_depth": 1.0, "fit_id": "old"}
    adata.uns["scpearson"]["written"] = [
        *adata.uns["scpearson"]["written"],
        ["layers.mu", "means"],
        *([f"{each}.corrected_counts", "corrected corrected_counts"] for each in ("layers", "uns")),
    ]
    scp.pp.fit_nb(adata)
    scp.pp.fit_nb(adata, means_out="mu")
    scp.pp.corrected_counts(adata)
    assert isinstance(adata.layers["mu"], np.ndarray)
    assert adata.uns["corrected_counts"]["target_depth"] > 1
    with refused(adata, NOT_OURS):
        scp.pp.fit_nb(adata, means_out="theirs")


def test_a_projection_ends_with_its_coordinates(adata):
    scp.pp.recipe(reference := adata.copy(), n_comps=2)
    scp.pp.recipe(adata, n_comps=3)
    scp.tl.project(adata, reference)
    assert ("projection" in adata.uns, "pca" in adata.uns, "PCs" in adata.varm) == (1, 0, 0)
    scp.pp.recipe(adata, n_comps=3)
    assert "projection" not in adata.uns
    scp.tl.project(adata, reference, out="mapped")
    scp.pp.recipe(adata, n_comps=3)
    assert adata.uns["projection"]["key"] == "mapped"


CONCATS = [
    {"join": join, "merge": merge, "uns_merge": uns_merge}
    for join in ("inner", "outer")
    for merge, uns_merge in ((None, None), ("first", None), ("first", "first"), ("same", "same"))
]


@pytest.mark.parametrize("options", CONCATS, ids=str)
@pytest.mark.parametrize("both", [True, False])
def test_any_model_is_fitted_again_after_a_concat(adata, options, both):
    parts = [adata[:100].copy(), adata[100:].copy()]
    keywords = {"method": "glm", "design": "~ group", "split_by": "batch"} if both else {}
    for part in parts[: 1 + both]:
        scp.pp.fit_nb(part, **keywords)
        scp.tl.check_fit(part)
    scp.pp.fit_nb(joined := anndata.concat(parts, **options), **keywords)
    scp.tl.check_fit(joined)
    assert joined.uns["nb"]["n_obs"] == joined.uns["fit_check"]["n_obs"] == adata.n_obs
    scp.pp.fit_nb(joined)
    assert not {"nb_split", "nb_design"} & {*joined.obs, *joined.obsm}


@pytest.mark.parametrize("origin", ["concat", "format 1"])
def test_the_users_own_selection_outlives_ours(adata, origin):
    if origin == "concat":
        scp.pp.recipe(adata, n_comps=2)
        adata = anndata.concat([adata[:100], adata[100:]], merge="same")
    else:
        adata = anndata.read_h5ad(STORED / "format_1_recipe.h5ad")
    names = ["hvg", "hvg_rank", "deviance"]
    adata.var[names] = 7
    scp.pp.recipe(adata, n_comps=2)
    assert (adata.var[names] == 7).all(axis=None)


def test_a_layer_is_the_users_once_its_record_is_gone(adata):
    scp.pp.fit_nb(adata)
    scp.pp.corrected_counts(adata)
    del adata.layers["corrected_counts"], adata.uns["corrected_counts"]
    adata.layers["corrected_counts"] = adata.X * 2
    with refused(adata, NOT_OURS):
        scp.pp.corrected_counts(adata)


def test_a_recipe_writes_few_columns(adata):
    before = adata.obs.shape[1] + adata.var.shape[1]
    scp.pp.recipe(adata, n_comps=2)
    assert adata.obs.shape[1] + adata.var.shape[1] - before <= 13


@pytest.mark.parametrize("first", ["seurat", "glm"])
def test_sums_of_fitted_cells_can_be_fitted(adata, first):
    if first == "glm":
        scp.pp.fit_nb(adata, method="glm", design="~ group")
    else:
        scp.pp.recipe(adata, flavor="seurat", n_comps=2)
    sums = sc.get.aggregate(adata, by=["group", "batch"], func="sum")
    fresh = anndata.AnnData(sums.layers["sum"], obs=sums.obs.copy())
    scp.pp.fit_nb(sums, use="sum", method="glm", design="~ group")
    scp.pp.fit_nb(fresh, method="glm", design="~ group")
    assert_residuals(layer(sums), layer(fresh))


def test_a_rebuilt_anndata_takes_every_step_again(adata):
    steps = scp.pp.recipe, scp.pp.pearson_residuals, scp.tl.check_fit, scp.tl.residual_variance
    for step in steps:
        step(adata)
    rebuilt = anndata.AnnData(adata.X, obs=adata.obs, var=adata.var, layers=dict(adata.layers))
    for step in steps:
        step(rebuilt)
    pd.testing.assert_frame_equal(rebuilt.var, adata.var)


def test_var_may_be_cast_to_float32(adata):
    adata.X = adata.X * 100_001
    scp.pp.recipe(adata, n_comps=2, amplification=1e5)
    expected = layer(adata)
    adata.var = adata.var.astype(dict.fromkeys(adata.var.select_dtypes("number"), "float32"))
    assert_residuals(layer(adata), expected, 1e-6)
    assert_residuals(layer(adata[1:, 1:], reuse_model=True), expected[1:, 1:], 1e-6)
    assert_residuals(scp.tl.project(adata, adata, out=True), adata.obsm["X_pca"], 1e-4)


def test_the_users_own_nb_phi_may_be_supplied(adata):
    adata.var["nb_phi"] = phi = np.linspace(0, 1, adata.n_vars)
    scp.pp.fit_nb(adata, phi="var.nb_phi", clip=np.inf)
    assert_residuals(layer(adata), pearson(dense(adata.X), means(adata), phi))


def default_results(adata):
    names = {*adata.layers, *adata.var, *adata.obs, *adata.uns} - {None}
    return {name for name in names if name.startswith(("pearson_residuals", "fit_"))}


@pytest.mark.parametrize("change", ["same", "fewer genes", "subset", "concat"])
def test_a_fit_on_other_cells_removes_the_default_results(adata, change):
    scp.pp.recipe(adata, n_comps=2)
    scp.pp.pearson_residuals(adata)
    scp.pp.pearson_residuals(adata, out="mine")
    scp.tl.check_fit(adata)
    before, options = default_results(adata), {"merge": "first", "uns_merge": "first"}
    changed = {
        "same": adata,
        "fewer genes": adata[:, 3:].copy(),
        "subset": adata[:100].copy(),
        "concat": anndata.concat([adata, adata], index_unique="-", **options),
    }[change]
    scp.pp.fit_nb(changed, theta=5)
    assert len(before) == 6
    assert default_results(changed) == (set() if change in ("subset", "concat") else before)
    assert {"mine", "mine_variance", "mine_df"} <= {*changed.layers, *changed.var}


def test_a_selection_of_format_1_is_of_the_same_cells_whatever_the_size_factors():
    adata = anndata.read_h5ad(STORED / "format_1_recipe.h5ad")
    scp.pp.fit_nb(adata, size_factors="size_factor")  # The empty cell now counts.
    assert scp.pp.pca(adata, n_comps=2, out=True).scores.shape == (adata.n_obs, 2)
    scp.pp.fit_nb(subset := adata[:60].copy())
    with refused(subset, "other cells"):
        scp.pp.pca(subset)
