import signal
import threading

import dask.array
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse
from support import assert_pca, assert_residuals, dense, example, layer, real, refused, wrap

import scpearson as scp
from scpearson._analyses import pca
from scpearson._analyses.covariance import DepthGrid


def sparse_counts(n_cells, n_genes):
    """Shallow enough, and with enough cells, for the grid. One cell is empty, but has entries."""
    adata = scp.datasets.simulate(
        n_cells,
        n_genes,
        n_groups=6,
        depth=n_genes / 4,
        depth_spread=0.2 if n_cells > 60 else 0.6,
        log_fold_change=2,
        rng=0,
    )
    adata.X.data[: adata.X.indptr[1]] = 0
    adata.obs["batch"], adata.obs["age"] = np.arange(n_cells) % 2, np.sin(np.arange(n_cells))
    return adata


@pytest.fixture
def route(monkeypatch):
    """The names of the routes that a PCA has taken."""
    taken = set()

    def record(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: taken.add(name.strip("_")) or original(*a))

    for name in ("_from_genes", "_iteratively"):
        record(pca, name)
    record(DepthGrid, "nonzero_corrections")
    return taken


def distinct_groups():
    return scp.datasets.simulate(240, 300, n_groups=3, phi=0.01, marker_fraction=0.2, rng=0)


def check(adata, n_comps=5, design=None, **keywords):
    result = scp.pp.pca(adata, n_comps=n_comps, out=True, **keywords)
    residuals, active = layer(adata, clip=keywords.get("clip")), adata.obs["nb_size_factor"] > 0
    assert_pca(result.scores, result.variance, residuals, active, design)
    largest = np.abs(result.loadings).argmax(axis=0)
    assert (result.loadings[largest, np.arange(len(largest))] > 0).all()
    identity = np.eye(len(largest))
    np.testing.assert_allclose(result.loadings.T @ result.loadings, identity, atol=1e-6)
    if design is None:
        total = residuals[active].var(axis=0, ddof=1).sum()
        np.testing.assert_allclose(result.variance_ratio, result.variance / total, rtol=1e-4)
    return result


@pytest.mark.parametrize(
    "fit",
    [
        {"clip": 0.8, "variance_floor": 0.1},
        {"split_by": "batch"},
        {"method": "sct_v2"},
        {"method": "sct_v1"},
        {"method": "sct_v1", "split_by": "batch"},
        {"method": "glm", "design": "~ C(batch)"},
    ],
    ids=str,
)
@pytest.mark.parametrize("iterative", [False, True])
def test_grid_route(fit, iterative, route, monkeypatch):
    if iterative:
        monkeypatch.setattr("scpearson._analyses.pca.MAX_GRAM_GENES", 10)
    adata = sparse_counts(5000, 450)
    scp.pp.fit_nb(adata, **fit)
    check(adata, 12)
    assert route == {"nonzero_corrections", "iteratively" if iterative else "from_genes"}


ROUTES = {
    "few cells": ((300, 450), {"from_genes", "nonzero_corrections"}),
    "genes": ((60, 40), {"from_genes"}),
    "genes on a grid": ((1500, 200), {"from_genes", "nonzero_corrections"}),
    "iterative": ((60, 40), {"iteratively"}),
    "iterative on a grid": ((1500, 200), {"iteratively", "nonzero_corrections"}),
}


@pytest.mark.parametrize("on_dask", [False, True])
@pytest.mark.parametrize("name", ROUTES)
def test_each_route_with_regression_and_an_empty_cell(name, on_dask, route, monkeypatch):
    shape, expected = ROUTES[name]
    monkeypatch.setattr(pca, "MAX_GRAM_GENES", 10 if "iterative" in name else 4096)
    monkeypatch.setattr(scp.settings, "block_bytes", 200_000)
    adata = sparse_counts(*shape)
    if on_dask:
        meta = sparse.csr_matrix((0, 0), dtype="f4")
        adata.X = dask.array.from_array(adata.X, (700, -1), asarray=False, meta=meta)
    scp.pp.fit_nb(adata)
    design = pd.get_dummies(adata.obs[["batch", "age"]], columns=["batch"])
    check(adata, 3, design, regress_out="~ batch + age", clip=4)
    assert route == expected


@pytest.mark.parametrize("most_genes", [10, 4096])
def test_a_steep_slope_is_not_interpolated(most_genes, route, monkeypatch):
    monkeypatch.setattr(pca, "MAX_GRAM_GENES", most_genes)
    adata = scp.datasets.simulate(5000, 300, n_groups=4, depth=100, depth_spread=0.2, rng=4)
    adata.X = dense(adata.X)
    adata.X[:, 0] = adata.obs["size_factor"] == adata.obs["size_factor"].max()
    scp.pp.fit_nb(adata, method="glm", depth_model="regression", size_factors="size_factor", phi=0)
    assert check(adata).variance[0] == pytest.approx(2.158, abs=1e-3)
    assert "nonzero_corrections" in route


@pytest.mark.parametrize("shape", [(60, 500), (1100, 4200), (1100, 30)], ids=str)
@pytest.mark.parametrize("regress_out", [None, "~ batch + age", ["batch", "age"]], ids=str)
def test_shapes_and_regression(shape, regress_out):
    adata = example(*shape)
    scp.pp.fit_nb(adata)
    design = pd.get_dummies(adata.obs[["batch", "age"]]) if regress_out else None
    check(adata, design=design, regress_out=regress_out, clip=5)


@pytest.mark.parametrize(("shape", "n_comps"), [((12, 200), 10), ((1100, 8), 7)], ids=str)
def test_as_many_components_as_there_can_be(shape, n_comps):
    adata = example(*shape)
    scp.pp.fit_nb(adata)
    assert check(adata, 50).scores.shape[1] == n_comps


def test_default_mask_and_other_keys(adata):
    scp.pp.fit_nb(adata)
    scp.pp.highly_variable_genes(adata, n_top_genes=30)
    scp.pp.pca(adata, n_comps=4, out="obsm.other")
    assert "X_pca" not in adata.obsm
    selected, active = adata.var["highly_variable"], adata.obs["area"] > 0
    assert_pca(
        adata.obsm["other"], adata.uns["other"]["variance"], layer(adata)[:, selected], active
    )
    np.testing.assert_array_equal(adata.varm["other"].any(axis=1), selected)


@pytest.mark.filterwarnings("ignore")
def test_scanpy_carries_on():
    adata = distinct_groups()
    scp.pp.recipe(adata, n_top_genes=80, n_comps=10)
    sc.pp.neighbors(adata)
    sc.tl.leiden(adata, flavor="igraph", resolution=0.3, n_iterations=2)
    assert pd.crosstab(adata.obs["leiden"], adata.obs["group"]).max(axis=1).sum() > 0.8 * len(adata)
    sc.pl.pca(adata, color="leiden", annotate_var_explained=True, show=False)
    sc.pl.pca_loadings(adata, show=False)
    sc.pl.pca_variance_ratio(adata, show=False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("batch", [None, "half"])
def test_scanpy_flavor(adata, batch):
    adata = adata[adata.obs["area"] > 0][:238].copy()
    adata.obs["half"] = np.tile(["a", "b"], 119)
    theirs = adata.copy()
    sc.experimental.pp.recipe_pearson_residuals(theirs, n_top_genes=40, n_comps=8, batch_key=batch)
    scp.pp.recipe(adata, flavor="scanpy", n_top_genes=40, n_comps=8, batch=batch)
    np.testing.assert_array_equal(adata.var["highly_variable"], theirs.var["highly_variable"])
    np.testing.assert_allclose(adata.uns["pca"]["variance"], theirs.uns["pca"]["variance"], 1e-4)
    assert_residuals(np.abs(adata.obsm["X_pca"]), np.abs(theirs.obsm["X_pca"]), 2e-3)


@pytest.mark.filterwarnings("ignore")
def test_scanpy_flavor_on_real_data():
    adata = real("pbmc3k")
    sc.pp.filter_genes(adata, min_cells=1)
    theirs = adata.copy()
    sc.experimental.pp.recipe_pearson_residuals(theirs)
    scp.pp.recipe(adata, flavor="scanpy")
    np.testing.assert_array_equal(adata.var["highly_variable"], theirs.var["highly_variable"])
    np.testing.assert_allclose(adata.uns["pca"]["variance"], theirs.uns["pca"]["variance"], 1e-4)


@pytest.mark.parametrize("batch", [None, "batch"])
def test_seurat_flavor(adata, batch):
    steps, active = adata.copy(), adata.obs["area"] > 0
    scp.pp.recipe(adata, flavor="seurat", batch=batch, n_top_genes=50, regress_out="age")
    scp.pp.fit_nb(steps, method="sct_v2", split_by=batch)
    if batch is None:
        scp.pp.highly_variable_genes(steps, n_top_genes=50)
        np.testing.assert_array_equal(adata.var["highly_variable"], steps.var["highly_variable"])
    samples = pd.get_dummies(adata.obs["batch"]).to_numpy() if batch else np.ones((len(adata), 1))
    design = np.hstack([samples, samples * adata.obs[["age"]].to_numpy()])
    residuals = layer(steps, clip=np.sqrt(active.sum() / 30))[:, adata.varm["PCs"].any(axis=1)]
    assert_pca(
        adata.obsm["X_pca"][:, :9], adata.uns["pca"]["variance"][:9], residuals, active, design
    )


@pytest.mark.parametrize("flavor", ["recommended", "scanpy"])
def test_batches_keep_their_differences(flavor):
    adata = distinct_groups()
    scp.pp.recipe(adata, flavor=flavor, batch="group")
    first = pd.Series(adata.obsm["X_pca"][:, 0], adata.obs_names)
    assert first.groupby(adata.obs["group"], observed=True).mean().std() > 0.8 * first.std()


@pytest.mark.parametrize("name", ["visium_dlpfc151510", "control_svensson_ercc"])
@pytest.mark.parametrize("flavor", ["recommended", "scanpy", "seurat"])
def test_small_panels(name, flavor):
    adata = real(name)
    scp.pp.recipe(adata, flavor=flavor)
    enough = adata.var["nb_total"] >= 10 * (flavor == "recommended")
    expected = enough & (adata.var["nb_status"] == "ok")
    np.testing.assert_array_equal(adata.var["highly_variable"], expected)
    assert adata.obsm["X_pca"].shape[1] == 50


def test_recipe_refuses(adata):
    with refused(adata, "'recommended', 'scanpy', 'seurat'"):
        scp.pp.recipe(adata, flavor="Seurat")
    with refused(adata, "estimates θ"):
        scp.pp.recipe(adata, flavor="seurat", theta=10)
    adata.obs["name"] = adata.obs_names
    with refused(adata, "leaves nothing"):
        scp.pp.recipe(adata, regress_out="name")
    adata.X = dense(adata.X) * 0
    with refused(adata, "nothing to fit"):
        scp.pp.recipe(adata)


def test_seurat_warns_when_a_small_batch_costs_most_genes(adata):
    with pytest.warns(UserWarning, match="5 cells of every batch"):
        scp.pp.recipe(adata, flavor="seurat", batch=np.arange(adata.n_obs) < 14, n_comps=3)
    detected = (dense(adata.X)[:14] > 0).sum(axis=0)
    np.testing.assert_array_equal(adata.var["pca_center"].notna(), detected >= 5)


@pytest.mark.posix
def test_ctrl_c_does_not_wait_for_the_eigensolver(adata, monkeypatch):
    released, finished = threading.Event(), threading.Event()

    def slow(matrix):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait(60)
        finished.set()

    monkeypatch.setattr(np.linalg, "eigh", slow)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with refused(adata, None, KeyboardInterrupt):
            scp.pp.recipe(adata)
        assert not finished.is_set()
    finally:
        released.set()
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    "counts", [np.eye(1200), np.tile(np.arange(1200) % 5, (1200, 1))], ids=["eye", "identical"]
)
def test_equal_eigenvalues(counts):
    scp.pp.recipe(adata := wrap(counts.astype(np.float32)), amplification=1)
    assert np.isfinite(adata.obsm["X_pca"]).all()
    assert adata.uns["pca"]["n_signal"] == 0
