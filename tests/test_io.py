"""Saving never loses data, and PyDESeq2's fits are read as they were made."""

import anndata
import dask.array
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata.experimental import read_lazy
from scipy import sparse
from support import assert_residuals, assert_same_anndata, dense, layer, pearson, real, save

import scpearson as scp

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
SUFFIXES = ".h5ad", ".zarr"
DERIVED = {
    "itself": lambda adata: adata,
    "view": lambda adata: adata[10:, :100],
    "copy": lambda adata: adata[10:].copy(),
    "concatenation": lambda adata: anndata.concat([adata, adata], index_unique="-"),
}


def read(path):
    return (anndata.read_h5ad if path.suffix == ".h5ad" else anndata.read_zarr)(path)


def open_backed(path):
    return anndata.read_h5ad(path, backed="r")


def analyse(adata):
    scp.pp.fit_nb(adata)
    scp.pp.pearson_residuals(adata, dtype="float64")
    return adata


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_lazy_data_is_not_written_over_its_source(adata, tmp_path, suffix, derive):
    source = save(adata, tmp_path / f"counts{suffix}")
    parent = read_lazy(source)
    lazy = analyse(derive(parent))
    assert lazy is parent or "nb_total" not in parent.obs.columns
    for each in (lazy, lazy[5:], lazy.copy()):
        with pytest.raises(NotImplementedError, match="Dataset2D"):
            save(each, source)
        with pytest.raises(ValueError, match="still reads its data from"):
            scp.io.write(each, source)
    assert_same_anndata(read(source), adata)

    scp.io.write(lazy, tmp_path / f"results{suffix}")
    saved = read(tmp_path / f"results{suffix}")
    assert_residuals(saved.layers["pearson_residuals"], layer(analyse(derive(adata).copy())))
    assert_residuals(saved.layers["pearson_residuals"], layer(saved))


def test_results_bring_the_names_that_were_left_on_disk(adata, tmp_path):
    lazy = read_lazy(save(adata, tmp_path / "counts.zarr"), load_annotation_index=False)
    scp.pp.fit_nb(lazy)
    assert list(lazy.var_names) == list(adata.var_names)
    assert list(lazy.obs_names) == list(adata.obs_names)
    scp.io.write(lazy, tmp_path / "results.h5ad")
    assert list(read(tmp_path / "results.h5ad").var_names) == list(adata.var_names)


@pytest.mark.posix
@pytest.mark.parametrize(
    ("opener", "suffix"), [(read_lazy, ".h5ad"), (read_lazy, ".zarr"), (open_backed, ".h5ad")]
)
def test_the_source_is_known_under_any_name(adata, tmp_path, monkeypatch, opener, suffix):
    monkeypatch.chdir(tmp_path)
    source = save(adata, tmp_path / f"counts{suffix}")
    (tmp_path / f"link{suffix}").symlink_to(source)
    (tmp_path / "folder").mkdir()
    opened = analyse(opener(source.name))
    # Here only the lazy layer still reads the file.
    adata.layers["lazy"] = opened.layers["pearson_residuals"]
    for name in (source, source.name, f"folder/../{source.name}", f"link{suffix}"):
        for each in (opened, adata):
            with pytest.raises(ValueError, match="still reads its data from"):
                scp.io.write(each, name)
    scp.io.write(opened.to_memory(), source)
    assert_residuals(read(source).layers["pearson_residuals"], layer(analyse(adata)))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("container", [sparse.csr_matrix, sparse.csc_matrix, np.asarray])
@pytest.mark.parametrize("opener", [read, open_backed, read_lazy])
def test_write_keeps_everything(adata, tmp_path, small_blocks, opener, container, suffix):
    adata.X = container(adata.X.toarray())
    adata.raw = adata.copy()
    adata = adata[:, :50].copy()
    adata.layers["spliced"], adata.obsm["table"] = adata.X.copy(), adata.obs[["age"]].copy()
    adata.obsp["graph"] = sparse.csr_matrix(np.eye(adata.n_obs))
    adata.uns["nested"] = {"numbers": np.arange(3), "words": np.array(["a", "b"], object)}
    source, target = save(adata, tmp_path / "counts.h5ad"), tmp_path / f"results{suffix}"
    scp.io.write(adata[:5], target)  # an earlier result, to be replaced
    scp.io.write(opener(source), target)
    saved, expected = read(target), read(source)
    assert_same_anndata(saved, expected)
    assert type(saved.X) is type(expected.X)
    np.testing.assert_array_equal(dense(saved.obsp["graph"]), np.eye(adata.n_obs))
    np.testing.assert_array_equal(dense(saved.raw.X), dense(adata.raw.X))
    pd.testing.assert_frame_equal(saved.raw.var, expected.raw.var)
    np.testing.assert_array_equal(dense(read_lazy(target).X), dense(adata.X))
    assert set(tmp_path.iterdir()) == {source, target}


def test_write_takes_sparse_chunks_of_any_shape(adata, tmp_path):
    counts = dense(adata.X)
    adata.X = dask.array.from_array(counts, (100, 50)).map_blocks(sparse.csr_matrix)
    scp.io.write(adata, tmp_path / "results.h5ad")
    np.testing.assert_array_equal(dense(read(tmp_path / "results.h5ad").X), counts)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failed_write_leaves_the_target(adata, tmp_path, suffix):
    def unreadable(block):
        raise OSError("The disk is gone")

    target, broken = save(adata, tmp_path / f"results{suffix}"), adata.copy()
    broken.X = dask.array.zeros(adata.shape).map_blocks(unreadable, meta=np.zeros((0, 0)))
    with pytest.raises(OSError, match="The disk is gone"):
        scp.io.write(broken, target)
    assert_same_anndata(read(target), adata)
    assert list(tmp_path.iterdir()) == [target]


def test_targets_that_are_refused(adata, tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.h5ad or \.zarr"):
        scp.io.write(adata, tmp_path / "results.csv")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        scp.io.write(adata, tmp_path / "absent" / "results.h5ad")
    (tmp_path / "mine.zarr" / "notes").mkdir(parents=True)
    with pytest.raises(FileExistsError, match="not a zarr store"):
        scp.io.write(adata, tmp_path / "mine.zarr")


@pytest.mark.filterwarnings("ignore")
def test_scanpy_goes_on_with_a_lazily_opened_file(adata, tmp_path):
    lazy = read_lazy(save(adata, tmp_path / "counts.zarr"))
    scp.pp.recipe(lazy, n_comps=5)
    sc.pp.neighbors(lazy)
    sc.tl.leiden(lazy, flavor="igraph")
    sc.pl.pca(lazy, color=["leiden", "group"], show=False)
    scp.io.write(lazy, tmp_path / "results.h5ad")
    assert list(read(tmp_path / "results.h5ad").obs["leiden"]) == list(lazy.obs["leiden"])


def deseq(counts, obs, design, **options):
    from pydeseq2.dds import DeseqDataSet

    options |= {"design": design, "fit_type": "mean", "n_cpus": 1, "quiet": True}
    return DeseqDataSet(counts=counts.astype(int), metadata=obs.copy(), **options)


def assert_deseq_residuals(dds, counts, df_resid):
    result = scp.pp.pearson_residuals(scp.io.from_pydeseq2(dds), dtype="float64", out=True)
    eta = dds.obsm["design_matrix"].to_numpy() @ dds.varm["LFC"].to_numpy().T
    mu = dds.obs[["size_factors"]].to_numpy() * np.exp(eta) * counts.any(axis=0)
    assert_residuals(result.residuals, pearson(counts, mu, dds.var["dispersions"].to_numpy()))
    np.testing.assert_array_equal(result.df, np.where(counts.any(axis=0), df_resid, 0))
    return result


@pytest.mark.filterwarnings("ignore")
def test_from_pydeseq2_on_real_data():
    bulk = real("bulk_airway")[:, :600]
    dds = deseq(bulk.to_df(), bulk.obs, "~ cell_line + dex")
    dds.deseq2()
    assert_deseq_residuals(dds, dense(bulk.X), 3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("refit", [True, False])
def test_from_pydeseq2_follows_the_outlier_refit(refit):
    rng = np.random.default_rng(0)
    counts = rng.negative_binomial(20, 20 / (20 + rng.uniform(50, 500, 60)), (16, 60))
    counts[:, 1:3] = 0
    counts[3, :2] = 100_000  # Without it, gene 1 is all zero.
    obs = pd.DataFrame({"group": list("ab" * 8)}, index=[f"s{each}" for each in range(16)])
    dds = deseq(pd.DataFrame(counts, obs.index).add_prefix("g"), obs, "~ group", refit_cooks=refit)
    with pytest.raises(ValueError, match=r"has not been fitted.*dds\.deseq2"):
        scp.io.from_pydeseq2(dds)
    dds.deseq2()
    adata, fitted = scp.io.from_pydeseq2(dds), counts.copy()
    if refit:
        size = dds.obs["size_factors"].to_numpy()
        fitted[3, :2] = np.sort(counts[:, 0] / size)[3:-3].mean() * size[3], 0
        np.testing.assert_array_equal(adata.layers["original_counts"], counts)
        with pytest.raises(ValueError, match="replaced counts are lost"):
            scp.io.from_pydeseq2(dds[:, :10])
    np.testing.assert_array_equal(adata.X, fitted)
    np.testing.assert_array_equal(dds.X, counts)
    assert assert_deseq_residuals(dds, fitted, 14).variance.max() < 10


def test_from_pydeseq2_names_the_version_needed(adata):
    adata.obsm["size_factors"] = np.ones(adata.n_obs)
    with pytest.raises(ValueError, match=r"pydeseq2>=0\.5\.2"):
        scp.io.from_pydeseq2(adata)


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_write_files_of_mixed_formats(adata, tmp_path, suffix):
    parts = [anndata.AnnData(counts, var=adata.var) for counts in (adata.X, adata.X.tocsc())]
    lazy = [read_lazy(save(a, tmp_path / f"{a.X.format}.h5ad")) for a in parts]
    scp.io.write(anndata.concat(lazy, index_unique="-"), path := tmp_path / f"both.{suffix}")
    written = (anndata.read_h5ad if suffix == "h5ad" else anndata.read_zarr)(path)
    np.testing.assert_array_equal(written.X.toarray(), np.vstack([adata.X.toarray()] * 2))


def test_a_lazy_column_serves_as_a_mask(adata, tmp_path):
    lazy = read_lazy(save(adata, tmp_path / "a.h5ad"))
    for each in (adata, lazy):
        scp.pp.recipe(each, n_top_genes=9, n_comps=2)
    fetched = (scp.get.residuals(each, each.var["highly_variable"]) for each in (adata, lazy))
    np.testing.assert_array_equal(*fetched)
