import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import special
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
