"""Counts and arguments as users really pass them."""

from types import SimpleNamespace

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support import (
    EMPTY_CELL,
    METHODS,
    ZERO_GENE,
    analytic_means,
    assert_residuals,
    dense,
    layer,
    pearson,
    refused,
    reloaded,
    wrap,
)

import scpearson as scp


def analytic(adata, **keywords):
    scp.pp.fit_nb(adata, **keywords)
    return layer(adata)


def expected(y):
    return pearson(y, analytic_means(y), 0.01, np.sqrt(np.count_nonzero(y.sum(axis=1))))


def read_only(y):
    y.flags.writeable = False
    return y


def wide_indices(kind):
    def convert(y):
        matrix = kind(y)
        matrix.indices, matrix.indptr = matrix.indices.astype("i8"), matrix.indptr.astype("i8")
        return matrix

    return convert


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "i8", "u8", "f4", "f8"])
@pytest.mark.parametrize(
    "container",
    [
        np.asarray,
        np.asfortranarray,
        read_only,
        sparse.csr_matrix,
        sparse.csr_array,
        sparse.csc_matrix,
        sparse.csc_array,
        wide_indices(sparse.csr_array),
        wide_indices(sparse.csc_array),
    ],
)
def test_dtypes_and_formats(adata, small_blocks, dtype, container):
    y = np.minimum(dense(adata.X), 255)
    assert_residuals(analytic(wrap(container(y.astype(dtype)))), expected(y))


@pytest.mark.parametrize("dtype", ["?", "f2", ">f4"])
def test_rare_dtypes(adata, dtype):
    y = np.minimum(dense(adata.X), 1)
    assert_residuals(analytic(wrap(y.astype(dtype))), expected(y))


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_matrix])
def test_stored_zeros_duplicates_and_unsorted_indices(adata, kind):
    y, rng = dense(adata.X), np.random.default_rng(0)
    lines = y if kind is sparse.csr_matrix else y.T
    indices = rng.permuted(np.tile(np.arange(lines.shape[1]), (len(lines), 1)), axis=1)
    values = np.take_along_axis(lines, indices, axis=1)
    buffers = (
        np.hstack([values // 2, values - values // 2]).ravel(),
        np.hstack([indices, indices]).ravel(),
        np.arange(len(lines) + 1) * 2 * lines.shape[1],
    )
    messy = wrap(kind(buffers, shape=y.shape, copy=True))
    assert_residuals(analytic(messy), expected(y))
    for name, before in zip(("data", "indices", "indptr"), buffers, strict=True):
        np.testing.assert_array_equal(getattr(messy.X, name), before)


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize(
    ("buffer", "value"), [("indices", 10**6), ("indices", -1), ("indptr", 10**8), ("indptr", -5)]
)
@pytest.mark.parametrize("function", [scp.pp.fit_nb, scp.tl.residual_variance])
def test_damaged_sparse_matrix(adata, kind, buffer, value, function):
    adata.X = kind(adata.X)
    getattr(adata.X, buffer)[20] = value
    with pytest.raises(ValueError, match="damaged"):
        function(adata)


def test_view_leaves_its_parent_alone(adata):
    scp.pp.fit_nb(adata)
    parent = adata.copy()
    view = adata[20:, 3:]
    assert_residuals(analytic(view), expected(dense(adata.X)[20:, 3:]))
    assert adata.uns["nb"]["fit_id"] == parent.uns["nb"]["fit_id"]
    pd.testing.assert_frame_equal(adata.obs, parent.obs)


def test_raw_with_more_genes(adata):
    y = dense(adata.X)
    adata.raw = adata.copy()
    adata = adata[:, [30, 4, 11]].copy()
    adata.X = adata.X.log1p()
    assert_residuals(analytic(adata, use="raw"), expected(y)[:, [30, 4, 11]])


def test_accessors(adata):
    accessors = pytest.importorskip("anndata.acc", reason="this anndata has no accessors")
    adata.layers["counts"] = adata.X.copy()
    by_path = analytic(adata, use="layers.counts", split_by="obs.batch")
    by_accessor = analytic(
        adata, use=accessors.A.layers["counts"], split_by=accessors.A.obs["batch"]
    )
    np.testing.assert_array_equal(by_path, by_accessor)
    assert adata.uns["nb"]["use"] == "layers.counts"


def test_large_float32_counts_are_summed_in_float64():
    y = (1e7 + np.random.default_rng(0).integers(0, 9999, (300, 9))).astype(np.float32)
    assert_residuals(analytic(wrap(y)), expected(y.astype(float)))


@pytest.mark.parametrize("method", METHODS)
def test_empty_cell_and_all_zero_gene(adata, method):
    without = adata[np.arange(adata.n_obs) != EMPTY_CELL].copy()
    for each in (adata, without):
        scp.pp.fit_nb(each, method=method)
        scp.pp.pearson_residuals(each, dtype="float64")
        scp.pp.highly_variable_genes(each, n_top_genes=1000)
        scp.pp.pca(each, n_comps=3)
    residuals = adata.layers["pearson_residuals"]
    assert not residuals[EMPTY_CELL].any()
    assert not residuals[:, ZERO_GENE].any()
    assert_residuals(np.delete(residuals, EMPTY_CELL, 0), without.layers["pearson_residuals"], 1e-7)
    assert_residuals(np.delete(adata.obsm["X_pca"], EMPTY_CELL, 0), without.obsm["X_pca"], 1e-4)
    for column in ("pearson_residuals_variance", "pearson_residuals_df", "residual_variances"):
        np.testing.assert_allclose(adata.var[column], without.var[column], rtol=1e-7)
    gene = adata.var.iloc[ZERO_GENE]
    assert (gene["pearson_residuals_df"], gene["nb_status"]) == (0, "all_zero")
    assert np.isnan(gene["pearson_residuals_variance"])
    assert not gene["highly_variable"]


def test_fractional_counts(adata):
    adata.layers["counts"], y = adata.X.copy(), dense(adata.X)
    y[3, 2] = 2.33
    adata.X = y
    with refused(adata, r"2\.33 at cell 'cell_3', gene 'gene_2'.*allow_fractional=True.*s\.counts"):
        scp.pp.fit_nb(adata)
    assert_residuals(analytic(adata, allow_fractional=True), expected(y))


@pytest.mark.parametrize("value", [-1, np.nan, np.inf])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_impossible_count(adata, small_blocks, value, container):
    y = dense(adata.X)
    y[[100, 100, 230], [40, 70, 1]] = value
    adata.layers["bad"] = container(y)
    with refused(adata, r"layers\.bad holds .* cell 'cell_100', gene 'gene_40'"):
        scp.pp.recipe(adata, use="bad", allow_fractional=True, n_jobs=2)


@pytest.mark.parametrize("names", [("b", "a"), ("1", "10"), ("10", "1"), ("a/b", "c d"), (2, 1)])
def test_batch_names_do_not_matter(adata, tmp_path, names):
    small = np.arange(adata.n_obs) < 20
    results = []
    for first, second in (("a", "b"), names):
        adata.obs["sample"] = np.where(small, first, second)
        scp.pp.fit_nb(adata, split_by="sample")
        scp.pp.highly_variable_genes(adata, batch="sample", n_top_genes=20)
        results.append((layer(adata), adata.var["highly_variable_rank"].to_numpy()))
    np.testing.assert_equal(*results)
    np.testing.assert_array_equal(layer(reloaded(adata, tmp_path / "a.h5ad")), results[0][0])


def test_missing_labels_and_covariates(adata):
    adata.obs.loc[["cell_1", "cell_2"], ["batch", "age"]] = np.nan
    with refused(adata, "batch is missing for 2 cell"):
        scp.pp.fit_nb(adata, split_by="batch")
    with refused(adata, "'age' is missing for 2 cell"):
        scp.pp.fit_nb(adata, method="glm", design="~ age")


@pytest.mark.parametrize(
    ("keywords", "match"),
    [
        ({"method": "sct"}, "'analytic', 'glm', 'sct_v2', 'sct_v1'"),
        ({"design": "~ batch"}, "does not use `design`; 'glm' does"),
        ({"dispersion": "gene"}, "does not use `dispersion`"),
        ({"method": "sct_v2", "theta": 5}, "does not use `theta`"),
        ({"method": "sct_v1", "depth_model": "offset"}, "does not use `depth_model`"),
        ({"method": "glm", "dispersion": "genes"}, "'trend', 'gene', 'common'"),
        ({"method": "glm", "dispersion": "gene", "phi": 1}, "only one"),
        ({"clip": 0}, "`clip` must be"),
        ({"variance_floor": -1}, "`variance_floor` must be"),
        ({"size_factors": np.zeros(240)}, "Only a cell without counts"),
        ({"size_factors": -np.ones(240)}, "must lie between"),
        ({"size_factors": np.ones(3)}, "one value per cell"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"means_out": "a/b"}, "without '/'"),
        ({"means_out": "X"}, "counts are never replaced"),
    ],
)
def test_bad_arguments(adata, keywords, match):
    with refused(adata, match):
        scp.pp.fit_nb(adata, **keywords)


def test_counts_are_never_overwritten(adata):
    adata.layers["counts"] = adata.X.copy()
    scp.pp.fit_nb(adata, use="counts")
    for function, keyword in (
        (scp.pp.pearson_residuals, "out"),
        (scp.pp.corrected_counts, "out"),
        (scp.pp.fit_nb, "means_out"),
        (scp.tl.residual_variance, "residuals_out"),
    ):
        with refused(adata, "would overwrite"):
            function(adata, use="counts", **{keyword: "layers.counts"})


def test_what_is_not_an_anndata(adata):
    with pytest.raises(TypeError, match="one modality"):
        scp.pp.recipe(SimpleNamespace(mod={"rna": adata}))
    with pytest.raises(TypeError, match="not a path"):
        scp.pp.recipe("counts.h5ad")
    with pytest.raises(TypeError, match=r"anndata\.concat"):
        scp.pp.recipe({"a": "a.h5ad", "b": "b.h5ad"})
    with pytest.raises(TypeError, match="Expected an AnnData"):
        scp.pp.recipe(adata.X)


def test_oversized_jobs_are_refused_at_once():
    n = 10**6
    huge = anndata.AnnData(sparse.eye_array(n, dtype=np.float32, format="csr"))
    huge.obs["barcode"] = huge.obs_names
    scp.pp.fit_nb(huge)
    with pytest.raises(MemoryError, match=r"needs 4,000.0 GB.*lazy=True"):
        scp.pp.pearson_residuals(huge)
    with pytest.raises(MemoryError, match="fewer `genes`"):
        scp.get.residuals(huge)
    with pytest.raises(MemoryError, match="fewer"):
        scp.pp.pca(huge, n_comps=200_000)
    with pytest.raises(MemoryError, match="labels samples, not cells"):
        scp.pp.fit_nb(huge, split_by=np.arange(huge.n_obs) // 2)
    with pytest.raises(ValueError, match="labels samples or batches"):
        scp.pp.fit_nb(huge, split_by="barcode")
    with pytest.raises(ValueError, match="1,000,000 columns, and the limit is 1,000"):
        scp.tl.residual_variance(huge, design="~ barcode")


def test_an_accessor_into_another_object_is_refused(adata):
    accessors = pytest.importorskip("anndata.acc", reason="this anndata has no accessors")
    if not hasattr(accessors.A.X, "scope"):
        pytest.skip("this anndata has no scopes")
    adata.uns["inner"] = adata.copy()
    with pytest.raises(ValueError, match="points into another object"):
        scp.pp.fit_nb(adata, use=accessors.A.uns["inner"].AD.X)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_raw_with_repeated_gene_names(adata):
    y, adata.var_names = dense(adata.X), ["twin", "twin", *adata.var_names[2:]]
    adata.raw = adata.copy()
    assert_residuals(analytic(adata[:, 2:].copy(), use="raw"), expected(y)[:, 2:])
    with pytest.raises(ValueError, match=r"'twin' is repeated.*raw\.to_adata"):
        scp.pp.fit_nb(adata[:, 1:].copy(), use="raw")
    adata.var_names_make_unique()
    assert_residuals(analytic(adata, use="raw"), expected(y))


def test_errors_name_the_way_out_of_other_peoples_objects(adata):
    with pytest.raises(TypeError, match=r"SpatialData.*\.tables"):
        scp.pp.recipe(SimpleNamespace(tables={"table": adata}))
    raw = adata.copy()
    raw.var["_index"], raw.var_names = raw.var_names, np.arange(raw.n_vars).astype(str)
    adata.raw = raw
    with pytest.raises(ValueError, match="column '_index'"):
        scp.pp.recipe(adata, use="raw")
    scp.pp.fit_nb(adata)
    with refused(adata, r"adata\.X = adata\.layers"):
        scp.pp.pearson_residuals(adata, out="X")
    adata.X.data[0] = np.nan
    with pytest.raises(ValueError, match="fill_value=0"):
        scp.pp.fit_nb(adata)
