import numpy as np
import pytest
import scanpy as sc
from support import ZERO_GENE, assert_residuals, dense, layer, refused, reloaded

import scpearson as scp


@pytest.fixture
def reference(adata):
    reference = adata.copy()
    scp.pp.recipe(reference, n_top_genes=60, n_comps=6)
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
    centred = layer(reference)[active] - layer(reference)[active].mean(axis=0)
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


@pytest.mark.parametrize("fit", [{"split_by": "batch"}, {"method": "glm", "design": "~ age"}])
def test_other_models_are_refused(adata, reference, fit):
    scp.pp.fit_nb(reference, **fit)
    scp.pp.pca(reference)
    with refused(adata, "joint model of depth alone"):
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


def test_a_query_cut_down_to_the_selected_genes_is_noticed(adata):
    scp.pp.recipe(adata, n_top_genes=10, n_comps=3)
    query = adata[:, adata.var["highly_variable"]].copy()
    with pytest.warns(UserWarning, match="depths are too low"):
        scp.tl.project(query, adata)
    scores = scp.tl.project(query, adata, size_factors="nb_total", out=True)
    np.testing.assert_allclose(scores, adata.obsm["X_pca"], atol=1e-4)
