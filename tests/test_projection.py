from pathlib import Path

import anndata
import numpy as np
import pytest
import scanpy as sc
from support import ZERO_GENE, assert_residuals, dense, layer, refused, reloaded

import scpearson as scp


@pytest.fixture
def reference(adata):
    reference = adata.copy()
    scp.pp.recipe(reference, n_top_genes=60, n_comps=6, denoise=False)
    return reference


def project(query, reference, **keywords):
    return scp.tl.project(query, reference, out=True, **keywords)


@pytest.mark.parametrize("how", ["recommended", "scanpy", "seurat", "sct_v1", "glm"])
def test_own_cells_return_to_their_place(adata, tmp_path, how):
    reference = adata.copy()
    if how in ("sct_v1", "glm"):
        scp.pp.fit_nb(reference, method=how)
        scp.pp.pca(reference, n_comps=6, clip=3)
    else:
        scp.pp.recipe(reference, flavor=how, n_top_genes=60, n_comps=6)
    reference = reloaded(reference, tmp_path / "reference.h5ad")
    assert_residuals(project(adata[:, ::-1], reference), reference.obsm["X_pca"], 1e-4)
    assert_residuals(project(adata[3], reference), project(adata, reference)[3:4], 1e-6)


def test_missing_and_silent_genes(adata, reference):
    lost = np.flatnonzero(reference.var["highly_variable"])[:3]
    adata.X = dense(adata.X)
    adata.X[0, ZERO_GENE] = 4
    query = adata[:, np.delete(np.arange(adata.n_vars), lost)].copy()
    with pytest.warns(UserWarning, match="lacks 3 of the PCA's 60 genes"):
        scp.tl.project(query, reference, size_factors=reference.obs["nb_size_factor"])
    assert query.uns["projection"]["missing_genes"] == list(adata.var_names[lost])
    assert query.uns["projection"]["silent_genes"] == [adata.var_names[ZERO_GENE]]
    active = reference.obs["area"] > 0
    centred = layer(reference, clip=10)[active]
    centred -= centred.mean(axis=0)
    centred[:, lost] = 0
    assert_residuals(query.obsm["X_pca"][active], centred @ reference.varm["PCs"], 1e-4)
    with refused(query, "max_missing"):
        scp.tl.project(query, reference, max_missing=0.01)


def test_own_size_factors_are_required(adata):
    reference = adata.copy()
    scp.pp.recipe(reference, size_factors="area")
    with refused(adata, "own size factors"):
        scp.tl.project(adata, reference)
    assert_residuals(project(adata, reference, size_factors="area"), reference.obsm["X_pca"], 1e-4)


@pytest.mark.parametrize(
    "fit", [{"method": "sct_v1", "split_by": "batch"}, {"method": "glm", "design": "~ age"}]
)
def test_other_models_are_refused(adata, reference, fit):
    scp.pp.fit_nb(reference, **fit)
    scp.pp.pca(reference)
    with refused(adata, "no covariates"):
        scp.tl.project(adata, reference)


def test_stale_axes_are_refused(adata, reference):
    for change, match in (
        (lambda each: sc.pp.pca(each, n_comps=6), "overwritten"),
        (lambda each: scp.pp.fit_nb(each, theta=5), "earlier fit"),
        (lambda each: scp.pp.pca(each, regress_out="age"), "regress_out"),
    ):
        changed = reference.copy()
        change(changed)
        with refused(adata, match):
            scp.tl.project(adata, changed)


@pytest.mark.parametrize("use", ["X", "raw"])
def test_depth_is_over_the_genes_that_the_reference_was_fitted_on(adata, use):
    reference = adata[:, ::4].copy()
    reference.raw = reference.copy()
    reference = reference[:, 3:].copy() if use == "raw" else reference
    scp.pp.recipe(reference, use=use, n_comps=3)
    assert_residuals(project(adata, reference), reference.obsm["X_pca"], 1e-4)


def test_a_reference_cut_down_to_its_selected_genes(adata):
    scp.pp.recipe(adata, n_top_genes=10, n_comps=3)
    reference = adata[:, adata.var["highly_variable"]].copy()
    assert_residuals(project(adata, reference), adata.obsm["X_pca"], 1e-4)
    query = adata[:, reference.var_names].copy()
    with refused(query, "lacks genes that hold.*`size_factors`"):
        scp.tl.project(query, reference)
    assert_residuals(project(query, reference, size_factors="nb_total"), adata.obsm["X_pca"], 1e-4)


def test_renamed_genes_still_count_in_depth(adata, reference):
    adata.var_names = reference.var_names = adata.var_names.str.upper()
    assert_residuals(project(adata, reference), reference.obsm["X_pca"], 1e-4)


def test_depth_is_scaled_up_for_a_few_lacking_genes(adata, reference):
    lacking = np.flatnonzero(~reference.var["highly_variable"])[:12]
    query, y = adata[:, np.delete(np.arange(adata.n_vars), lacking)], dense(adata.X)
    depths = dense(query.X).sum(axis=1) * y.sum() / dense(query.X).sum()
    assert_residuals(
        project(query, reference), project(query, reference, size_factors=depths), 1e-5
    )


def numbered(adata, column):
    adata = adata.copy()
    if column:
        adata.var[column] = adata.var_names
    adata.var_names = np.arange(adata.n_vars).astype(str)
    return adata


@pytest.mark.parametrize(
    ("column", "genes", "match"),
    [
        ("symbol", np.s_[1:], r"query.var\['symbol'\]"),
        ("symbol", np.s_[::-1], r"query.var\['symbol'\]"),
        (None, np.s_[1:], "names of the genes"),
    ],
)
def test_numbers_are_not_taken_for_names(adata, column, genes, match):
    scp.pp.recipe(reference := numbered(adata, column and "name"), n_comps=3)
    assert_residuals(project(numbered(adata, column), reference), reference.obsm["X_pca"], 1e-4)
    with refused(query := numbered(adata[:, genes], column), match):
        scp.tl.project(query, reference)


def test_depths_of_format_1_include_antibodies():
    reference = anndata.read_h5ad(Path(__file__).parent / "stored" / "format_1_recipe.h5ad")
    reference.var["feature_types"] = ["Gene Expression"] * 30 + ["Antibody Capture"] * 10
    assert_residuals(project(reference, reference), reference.obsm["X_pca"], 1e-4)
