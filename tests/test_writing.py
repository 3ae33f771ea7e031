"""Only our own entries, and scanpy's standard ones, are ever replaced."""

from pathlib import Path

import anndata
import numpy as np
import pytest
from support import refused, reloaded

import scpearson as scp

NOT_OURS = "would overwrite.*did not write"


def test_a_fit_keeps_entries_that_look_like_ours(adata):
    adata.layers["nb_mean"], adata.obs["nb_split"] = adata.X.copy(), "train"
    adata.var["nb_slope"] = 7
    for _ in range(2):
        scp.pp.recipe(adata, n_comps=2)
    assert (adata.layers["nb_mean"] != adata.X).nnz == 0
    assert (adata.obs["nb_split"] == "train").all()
    assert (adata.var["nb_slope"] == 7).all()
    with refused(adata, NOT_OURS):
        scp.pp.fit_nb(adata, split_by="batch")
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
    with refused(adata, "holds another result"):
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


@pytest.mark.parametrize("name", ["glm", "recipe", "supplied"])
def test_entries_of_format_1_are_replaced(name):
    adata = anndata.read_h5ad(Path(__file__).parent / "stored" / f"format_1_{name}.h5ad")
    scp.pp.recipe(adata, n_comps=2)
    scp.pp.pearson_residuals(adata)
    scp.tl.residual_variance(adata)
    assert adata.uns["pearson_residuals"]["method"] == "analytic"
    assert not {"nb_mean", "nb_design", "nb_phi_raw"} & {*adata.layers, *adata.obsm, *adata.var}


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


@pytest.mark.parametrize("name", ["corrected_counts", "pearson_residuals"])
def test_a_concat_does_not_make_the_users_layer_ours(name):
    parts = [scp.datasets.simulate(n_cells=60, n_genes=40, rng=seed) for seed in range(2)]
    for part in parts:
        part.layers[name] = part.X * 2
        scp.pp.fit_nb(part)
    joined = anndata.concat(parts, index_unique="-")
    scp.pp.fit_nb(joined)
    with pytest.raises(ValueError, match=NOT_OURS):
        getattr(scp.pp, name)(joined)
    assert (joined.layers[name] != joined.X * 2).nnz == 0


CONCATS = [
    {"join": join, "merge": merge, "uns_merge": uns_merge}
    for join in ("inner", "outer")
    for merge, uns_merge in ((None, None), ("first", None), ("first", "first"), ("same", "same"))
]


@pytest.mark.parametrize("options", CONCATS, ids=str)
def test_entries_that_only_look_like_a_models_outlive_a_concat(adata, options):
    adata.obs["nb_batch"], adata.obs["nb_split"], adata.var["nb_slope"] = 3, "train", 7.0
    adata.obsm["nb_design"] = np.ones((adata.n_obs, 2))
    parts = [adata[:100].copy(), adata[100:].copy()]
    for part in parts:
        scp.pp.fit_nb(part)
    scp.pp.fit_nb(joined := anndata.concat(parts, **options))
    assert joined.obs[["nb_batch", "nb_split"]].drop_duplicates().values.tolist() == [[3, "train"]]
    assert (joined.obsm["nb_design"] == 1).all()
    assert ("nb_slope" in joined.var) == bool(options["merge"])
    with refused(joined, NOT_OURS):
        scp.pp.fit_nb(joined, split_by="batch")


@pytest.mark.parametrize("options", CONCATS, ids=str)
@pytest.mark.parametrize("both", [True, False])
def test_any_model_is_fitted_again_after_a_concat(adata, options, both):
    parts = [adata[:100].copy(), adata[100:].copy()]
    keywords = {"method": "glm", "design": "~ group", "split_by": "batch"} if both else {}
    for part in parts[: 1 + both]:
        scp.pp.fit_nb(part, **keywords)
    scp.pp.fit_nb(joined := anndata.concat(parts, **options), **keywords)
    assert joined.uns["nb"]["n_obs"] == adata.n_obs
    scp.pp.fit_nb(joined)
    assert not {"nb_split", "nb_design", "nb_entries"} & {*joined.obs, *joined.obsm}


@pytest.mark.parametrize("options", CONCATS, ids=str)
@pytest.mark.parametrize("cells", [slice(None), slice(90, 110)], ids=["all", "a few"])
def test_a_layer_that_is_ours_in_only_one_part_is_kept(adata, options, cells):
    ours, theirs = adata[:100].copy(), adata[100:].copy()
    scp.pp.fit_nb(ours)
    scp.pp.pearson_residuals(ours)
    theirs.layers["pearson_residuals"] = np.ones(theirs.shape, np.float32)
    scp.pp.fit_nb(joined := anndata.concat([ours, theirs], **options)[cells].copy())
    with refused(joined, NOT_OURS):
        scp.pp.pearson_residuals(joined)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("pearson_residuals_variance", scp.pp.pearson_residuals),
        ("pca_center", scp.pp.pca),
        ("lm_variance", scp.tl.residual_variance),
    ],
)
def test_a_users_column_under_a_default_name_outlives_a_concat(adata, name, function):
    adata.var[name] = 7.0
    scp.pp.fit_nb(adata)
    scp.pp.fit_nb(joined := anndata.concat([adata[:100], adata[100:]], merge="same"))
    with refused(joined, NOT_OURS):
        function(joined)


def test_a_users_obs_columns_under_our_names_outlive_a_concat(adata):
    names = ["nb_entries", "fit_mean_square"]
    adata.obs[names] = 7.5
    scp.pp.fit_nb(adata)
    scp.pp.fit_nb(joined := anndata.concat([adata[:100], adata[100:]]))
    with refused(joined, NOT_OURS):
        scp.tl.check_fit(joined)
    assert (joined.obs[names] == 7.5).all(axis=None)


def test_a_column_that_is_ours_in_only_one_part_is_kept(adata):
    ours, theirs = adata[:100].copy(), adata[100:].copy()
    scp.pp.fit_nb(ours)
    theirs.obs["nb_total"] = 7.0
    with refused(joined := anndata.concat([ours, theirs], join="outer"), NOT_OURS):
        scp.pp.fit_nb(joined)


@pytest.mark.parametrize("origin", ["concat", "format 1"])
def test_the_users_own_selection_outlives_ours(adata, origin):
    if origin == "concat":
        scp.pp.recipe(adata, n_comps=2)
        adata = anndata.concat([adata[:100], adata[100:]], merge="same")
    else:
        adata = anndata.read_h5ad(Path(__file__).parent / "stored" / "format_1_recipe.h5ad")
    names = ["hvg", "hvg_rank", "deviance"]
    adata.var[names] = 7
    scp.pp.recipe(adata, n_comps=2)
    assert (adata.var[names] == 7).all(axis=None)
