"""A query is a new sample, and may hold new types."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from support import assert_residuals, real, refused, reloaded
from test_integration import study

import scpearson as scp


def samples(spread=0.5, **recipe):
    """The query is batch b. Its type 3 is not in the reference."""
    adata = study(2400, spread)
    query, reference = (adata[adata.obs["batch"] == each].copy() for each in "ba")
    scp.pp.recipe(reference, **recipe)
    return query, reference


def right(query, reference):
    known = query[query.obs["type"] < 3]
    voters = KNeighborsClassifier(15).fit(reference.obsm["X_pca"], reference.obs["type"])
    return voters.score(known.obsm["X_pca"], known.obs["type"])


def gap(query, reference):
    """Between the centres of type 1, over the reference's distance between two types."""
    ours, theirs, other = (
        adata.obsm["X_pca"][adata.obs["type"] == code].mean(axis=0)
        for adata, code in ((query, 1), (reference, 1), (reference, 0))
    )
    return np.linalg.norm(ours - theirs) / np.linalg.norm(other - theirs)


@pytest.mark.parametrize("recipe", [{}, {"denoise": False}, {"flavor": "scanpy"}])
@pytest.mark.parametrize(("spread", "integrate"), [(0, False), (0, True), (0.5, True)])
def test_a_new_type_is_novel(spread, integrate, recipe):
    query, reference = samples(spread, **recipe)
    scp.tl.project(query, reference, integrate=integrate)
    assert roc_auc_score(query.obs["type"] == 3, query.obs["novelty"]) > 0.99
    assert right(query, reference) > 0.99


def test_own_cells_have_a_novelty_of_one(adata):
    scp.pp.recipe(adata)
    scp.tl.project(query := adata.copy(), adata)
    assert query.obs["novelty"].median() == pytest.approx(1, abs=1e-3)
    assert query.obs["novelty"].isna().equals(adata.obs["nb_total"] == 0)
    scp.tl.project(one := adata[3].copy(), adata[::-1, ::-1])
    assert one.obs["novelty"].item() == pytest.approx(query.obs["novelty"].iloc[3], rel=1e-4)


def test_each_batch_gets_its_own_rates_and_the_reference_stays(tmp_path):
    adata, (query, reference) = study(2400), samples()
    before = reference.copy()
    scp.tl.project(query, reference)
    scp.tl.project(adata, reference, batch="batch")
    assert gap(adata[adata.obs["batch"] == "b"], reference) < gap(query, reference) / 2
    assert gap(adata[adata.obs["batch"] == "a"], reference) < 0.1
    assert list(reloaded(adata, tmp_path / "a.h5ad").uns["projection"]["batches"].index) == [
        "a",
        "b",
    ]
    np.testing.assert_array_equal(before.obsm["X_pca"], reference.obsm["X_pca"])
    turned = scp.tl.project(adata[::-1, ::-1], reference[::-1], batch="batch", out=True)
    assert_residuals(turned[::-1], adata.obsm["X_pca"], 1e-3)


@pytest.mark.parametrize("recipe", [{"integrate": True}, {"flavor": "seurat"}])
def test_references_of_many_samples(recipe, tmp_path):
    adata = study(2400)
    query, reference = adata[1:1200:2].copy(), adata[1200:].copy()
    scp.pp.recipe(reference, batch="batch", **recipe)
    reference.X = None
    scp.tl.project(query, reloaded(reference, tmp_path / "reference.h5ad"))
    assert query.uns["projection"]["integrate"]
    assert right(query, reference) > 0.99


def test_a_panel_needs_integrate():
    query, reference = samples()
    query.var_names = reference.var_names = "g" + query.var_names
    query = query[:, :120].copy()
    for keywords in ({}, {"max_missing": 1}):
        with refused(query, "integrate=True"), pytest.warns() if keywords else np.errstate():
            scp.tl.project(query, reference, **keywords)
    scp.tl.project(query, reference, integrate=True)
    assert right(query, reference) > 0.97
    query.var_names = "ENSG" + query.var_names
    with refused(query, "same kind of gene name"):
        scp.tl.project(query, reference, integrate=True)


def test_a_query_of_one_new_type_is_not_pulled_in():
    query, reference = samples(0)
    with pytest.warns(UserWarning, match="poorly matched"):
        scp.tl.project(query := query[query.obs["type"] == 3].copy(), reference, integrate=True)
    assert query.obs["novelty"].median() > 1.5


def test_a_few_cells_keep_the_rates_of_the_reference():
    query, reference = samples()
    plain, own = (
        scp.tl.project(query[:5], reference, integrate=i, out=True) for i in (False, True)
    )
    assert_residuals(own, plain, 1e-4)


def test_reads_land_where_their_molecules_do():
    query, reference = samples()
    expected = scp.tl.project(query, reference, out=True)
    query.X = query.X * 50
    with pytest.warns(UserWarning, match="read counts.*will seem novel"):
        scp.tl.project(query, reference)
    assert_residuals(scp.tl.project(query, reference, amplification=50, out=True), expected, 1e-4)


def test_novelty_outlives_the_coordinates_and_spares_a_column_of_the_user():
    query, reference = samples()
    query.obs["novelty"] = 0.8
    with refused(query, "would overwrite.*novelty"):
        scp.tl.project(query, reference)
    del query.obs["novelty"]
    scp.tl.project(query, reference)
    scp.pp.recipe(query)
    assert "novelty" in query.obs
    assert "projection" not in query.uns
    scp.tl.project(query, reference)
    assert "novelty" not in query.uns


def test_refusals():
    query, reference = samples()
    with refused(query, "Leave it or `integrate` out"):
        scp.tl.project(query, reference, batch="batch", integrate=False)
    del reference.obsm["X_pca"]
    with refused(query, "needs 10 cells and their PC scores"):
        scp.tl.project(query, reference, integrate=True)
    scp.tl.project(query, reference)
    assert query.obs["novelty"].isna().all()


@pytest.mark.parametrize("integrate", [False, True])
def test_nk_cells_do_not_pass_for_t_cells(integrate):
    adata = real("pbmc3k")
    query, reference = adata[1::2].copy(), adata[::2]
    scp.pp.recipe(reference := reference[reference.obs["cell_type"] != "NK"].copy())
    scp.tl.project(query, reference, integrate=integrate)
    assert roc_auc_score(query.obs["cell_type"] == "NK", query.obs["novelty"]) > 0.85


@pytest.mark.parametrize("recipe", [{"integrate": True}, {"flavor": "seurat"}])
def test_known_cells_are_not_new_to_a_reference_of_many_samples(recipe):
    adata = real("kang_ifnb")
    query, reference = adata[::6].copy(), adata[3::6].copy()
    scp.pp.recipe(reference, batch="condition", **recipe)
    scp.tl.project(query, reference, batch="condition")
    assert query.obs["novelty"].median() == pytest.approx(1, abs=0.25)
