import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata import AnnData
from scipy import special
from scipy.spatial.distance import cdist
from support import ZERO_GENE, analytic_means, dense, real, refused, wrap

import scpearson as scp


def select(adata, **keywords):
    return scp.pp.highly_variable_genes(adata, out=True, **keywords)


def assert_equals_scanpy(adata, n_top_genes, batch):
    theirs = adata.copy()
    sc.experimental.pp.highly_variable_genes(
        theirs, n_top_genes=n_top_genes, batch_key=batch, clip=12
    )
    scp.pp.fit_nb(adata, clip=12)
    scp.pp.highly_variable_genes(adata, n_top_genes=n_top_genes, batch=batch)
    for column in set(theirs.var) - set(adata.var) | {"residual_variances", "means", "variances"}:
        np.testing.assert_allclose(adata.var[column], theirs.var[column], rtol=1e-5)
    ours, theirs = adata.var, theirs.var
    keys = ["highly_variable_rank", *(["highly_variable_nbatches"] if batch else [])]
    # Ranks of genes whose variances agree to float32's precision may be swapped.
    np.testing.assert_allclose(ours[keys], theirs[keys].astype(float), atol=1)
    tied_at_the_cut = ours[ours["highly_variable"] != theirs["highly_variable"]]
    assert len(tied_at_the_cut.drop_duplicates(keys)) <= 1


@pytest.mark.parametrize("batch", [None, "batch"])
def test_equals_scanpy(adata, batch):
    adata = adata[adata.obs["area"] > 0].copy()
    adata.X = dense(adata.X)
    adata.X[adata.obs["batch"] == "a", :3] = 0
    assert_equals_scanpy(adata, 30, batch)


@pytest.mark.parametrize("batch", [None, "condition"])
def test_equals_scanpy_on_real_data(batch):
    assert_equals_scanpy(real("kang_ifnb")[::4].copy(), 2000, batch)


def test_batch_leaves_the_stored_model(adata):
    scp.pp.fit_nb(adata, method="sct_v2", clip=10)
    fit_id = adata.uns["nb"]["fit_id"]
    scp.pp.highly_variable_genes(adata, batch="batch", n_top_genes=20)
    assert adata.uns["nb"]["fit_id"] == fit_id
    variances = []
    for batch in "ab":
        part = adata[adata.obs["batch"] == batch].copy()
        scp.pp.fit_nb(part, method="sct_v2", clip=10)
        variances.append(select(part)["residual_variances"])
    np.testing.assert_allclose(adata.var["residual_variances"], np.mean(variances, axis=0))
    scp.pp.highly_variable_genes(adata)
    assert "highly_variable_nbatches" not in adata.var


def test_mask_threshold_and_limit(adata):
    scp.pp.fit_nb(adata)
    everything = select(adata)
    variance = everything["residual_variances"]
    assert np.flatnonzero(~everything["highly_variable"]).tolist() == [ZERO_GENE]
    masked = select(adata, n_top_genes=10, mask=~adata.var["marker"])
    np.testing.assert_array_equal(masked["residual_variances"], variance)
    expected = variance[~adata.var["marker"]].nlargest(10).index
    assert set(masked.index[masked["highly_variable"]]) == set(expected)
    above = select(adata, n_top_genes=None, min_residual_variance=1.3)
    np.testing.assert_array_equal(above["highly_variable"], variance >= 1.3)
    scp.pp.highly_variable_genes(adata, n_top_genes=3, out="var.few")
    assert adata.var["few"].sum() == 3
    assert "highly_variable" not in adata.var


@pytest.mark.parametrize("names", ["abcd", "dcba", "bdac"])
def test_ties_go_by_name(names):
    adata = wrap(np.tile(np.arange(1, 9)[:, None], 4))
    adata.var_names = list(names)
    scp.pp.fit_nb(adata, size_factors=np.ones(8))
    table = select(adata, n_top_genes=2)
    assert set(table.index[table["highly_variable"]]) == {"a", "b"}


def test_own_dispersions_are_refused(adata):
    scp.pp.fit_nb(adata, method="glm", dispersion="gene")
    with refused(adata, "dispersion='trend'"):
        scp.pp.highly_variable_genes(adata)


def binomial_deviance(y, size):
    share, size = y.sum(axis=0) / size.sum(), size[:, None]
    half = special.rel_entr(y, size * share)
    return 2 * (half + special.rel_entr(size - y, size * (1 - share))).sum(0)


@pytest.mark.parametrize("size_factors", [None, "area"])
@pytest.mark.parametrize("batch", [None, "batch"])
def test_deviance(adata, small_blocks, batch, size_factors):
    adata.X = y = dense(adata.X)
    y[adata.obs["batch"] == "a", 0] = 0
    scp.pp.fit_nb(adata, size_factors=size_factors)
    scp.pp.highly_variable_genes(adata, statistic="deviance", batch=batch, n_top_genes=20)
    size = adata.obs["nb_size_factor"].to_numpy()
    groups = [(adata.obs["batch"] == name).to_numpy() for name in "ab"] if batch else [size >= 0]
    expected = sum(
        binomial_deviance(y[cells], size[cells])
        if size_factors is None
        else 2 * special.rel_entr(y[cells], analytic_means(y[cells], size[cells])).sum(axis=0)
        for cells in groups
    )
    np.testing.assert_allclose(adata.var["deviance"], expected, rtol=1e-8)
    assert set(np.flatnonzero(adata.var["highly_variable"])) == set(np.argsort(-expected)[:20])
    scp.pp.highly_variable_genes(adata)
    assert "deviance" not in adata.var


def test_deviance_cannot_follow_a_design(adata):
    scp.pp.fit_nb(adata, method="glm", design="~ group", phi=0)
    with refused(adata, "cannot follow a design"):
        scp.pp.highly_variable_genes(adata, statistic="deviance")


def test_batches_from_several_columns_and_masks_by_name(adata):
    joined = adata.obs["batch"].astype(str) + adata.obs["group"].astype(str)
    results = []
    for labels, mask in (
        (["batch", "group"], ["gene_9", "gene_2"]),
        (joined, adata.var_names.isin(["gene_2", "gene_9"])),
    ):
        scp.pp.fit_nb(adata, split_by=labels)
        results.append(select(adata, batch=labels, mask=mask))
    pd.testing.assert_frame_equal(*results)
    assert np.flatnonzero(results[0]["highly_variable"]).tolist() == [2, 9]
    with refused(adata, "'gene_x' is not in", KeyError):
        select(adata, mask=["gene_x"])


def selected(counts, **keywords):
    scp.pp.recipe(adata := AnnData(counts.astype(np.float32)), **keywords)
    return adata.var["highly_variable"].to_numpy()


@pytest.mark.parametrize("amplification", [1, 20])
def test_only_the_default_flavor_skips_genes_with_few_molecules(amplification):
    molecules = np.random.default_rng(0).poisson(np.geomspace(0.02, 2, 400), (100, 400))
    counts, totals = amplification * molecules, molecules.sum(axis=0)
    np.testing.assert_array_equal(selected(counts, amplification=amplification), totals >= 10)
    assert selected(counts, flavor="scanpy", amplification=amplification)[totals > 0].all()


@pytest.mark.filterwarnings("ignore:.*(empty|no counts)")
@pytest.mark.parametrize("n_abundant", [0, 1])
def test_a_tiny_data_set_keeps_its_genes(n_abundant):
    counts = np.random.default_rng(0).poisson(0.3, (10, 30))
    counts[:, :n_abundant] += 5
    assert (counts.sum(axis=0) >= 10).sum() == n_abundant
    np.testing.assert_array_equal(selected(counts), counts.any(axis=0))


@pytest.mark.parametrize("n_cells", [300, 3000])
def test_markers_of_five_cells_are_selected(n_cells):
    counts = np.random.default_rng(0).poisson(np.geomspace(0.002, 1, 3000), (n_cells, 3000))
    counts[:, :10] = 0
    counts[:5, :10] = 3
    assert selected(counts, n_top_genes=300)[:10].all()


@pytest.mark.parametrize("batch", [None, "batch"])
def test_binarised_counts_get_a_useful_selection(batch):
    adata = scp.datasets.simulate(400, 10_000, n_groups=4, marker_fraction=0.1, rng=0)
    adata.X.data[:], adata.obs["batch"] = 1, ["a", "b"] * 200
    scp.pp.recipe(adata, n_top_genes=1000, batch=batch)
    points, groups = adata.obsm["X_pca"], adata.obs["group"].cat.codes.to_numpy()
    nearest = cdist(points, points).argsort(axis=1)[:, 1:16]
    assert (groups[nearest] == groups[:, None]).mean() > 0.9


def test_shallow_counts_are_still_ranked_by_their_residuals():
    counts = np.random.default_rng(0).poisson(np.geomspace(0.02, 0.1, 2000), (1000, 2000))
    counts[:, :10] = 0
    counts[:10, :10] = 3
    assert (counts == 1).sum() > 0.95 * (counts > 0).sum()
    assert selected(counts, n_top_genes=100)[:10].all()
