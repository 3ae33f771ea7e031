"""Saving never loses data, and PyDESeq2's fits are read as they were made."""

import errno
import os
import signal
import subprocess
import sys
import time

import anndata
import dask.array
import h5py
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


@pytest.mark.posix
@pytest.mark.parametrize(("suffix", "mode"), [(".h5ad", 0o600), (".h5ad", 0o664), (".zarr", 0o750)])
def test_write_keeps_the_mode(adata, tmp_path, suffix, mode):
    target, seen = save(adata, tmp_path / f"results{suffix}"), set()
    target.chmod(mode)

    def look(block):
        seen.add((tmp_path / f"results{suffix}.partial").stat().st_mode & 0o777)
        return block

    adata.X = dask.array.zeros(adata.shape).map_blocks(look, meta=np.zeros((0, 0)))
    scp.io.write(adata, target)
    assert (target.stat().st_mode & 0o777, seen) == (mode, {0o700})


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_no_thread_writes_on_after_an_interrupt(adata, tmp_path, suffix):
    def slow(block, block_id=None):
        if block_id == (2, 0):
            raise KeyboardInterrupt
        time.sleep(0.3 * block_id[0])
        return block

    ones = dask.array.ones(adata.shape, chunks=(adata.n_obs // 3 + 1, -1))
    adata.X = ones.map_blocks(slow, meta=np.zeros((0, 0)))
    with dask.config.set(num_workers=3), pytest.raises(KeyboardInterrupt):
        scp.io.write(adata, tmp_path / f"results{suffix}")
    time.sleep(0.5)
    assert not list(tmp_path.iterdir())


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


FULL_DISK = """
import resource, sys, numpy as np, scpearson as scp
adata = scp.datasets.simulate(n_cells=2000, n_genes=300, rng=0)
adata.layers["dense"] = np.random.default_rng(0).random(adata.shape)
for path in sys.argv[1:]:
    for limit in (100, 3000, 20_000, 100_000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        try:
            scp.io.write(adata, path)
        except OSError as error:
            print(error.errno, error.strerror)
"""


@pytest.mark.posix
def test_a_full_disk_is_a_plain_error(adata, tmp_path):
    targets = [save(adata, tmp_path / f"results{suffix}") for suffix in SUFFIXES]
    result = run_python(FULL_DISK, *targets)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout.splitlines() == [f"{errno.EFBIG} {os.strerror(errno.EFBIG)}"] * 8
    assert set(tmp_path.iterdir()) == set(targets)
    for target in targets:
        assert_same_anndata(read(target), adata)


KILLED_BETWEEN_RENAMES = """
import os, shutil, signal, sys, scpearson as scp
shutil.copymode = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
scp.io.write(scp.datasets.simulate(n_cells=20, n_genes=10, rng=0), sys.argv[1])
"""


@pytest.mark.posix
def test_a_kill_between_the_renames_loses_nothing(adata, tmp_path, monkeypatch):
    target, partial = save(adata, tmp_path / "results.zarr"), tmp_path / "results.zarr.partial"
    assert run_python(KILLED_BETWEEN_RENAMES, target).returncode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == [partial]
    assert anndata.read_zarr(partial / "unfinished").shape == (20, 10)
    with pytest.raises(ValueError, match=r"still reads its data from .*partial"):
        scp.io.write(read_lazy(partial / "previous"), target)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("shutil.copymode", interrupt)
    with pytest.raises(KeyboardInterrupt):
        scp.io.write(adata[:5], target)
    assert list(tmp_path.iterdir()) == [target]
    assert_same_anndata(read(target), adata)


def test_only_our_own_partial_folder_is_replaced(adata, tmp_path):
    target, partial = tmp_path / "results.h5ad", tmp_path / "results.h5ad.partial"
    partial.mkdir()
    (partial / "notes").write_text("mine")
    with pytest.raises(FileExistsError, match="no earlier write left it"):
        scp.io.write(adata, target)
    (partial / "notes").rename(partial / "unfinished")
    scp.io.write(adata, target)
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_takes_a_lazy_uns(adata, tmp_path, suffix):
    arrays = {
        "numbers": pd.array([1, None], "Int64"),
        "flags": pd.array([True, None], "boolean"),
        "words": pd.array(["a", None], "string"),
        "levels": pd.Categorical(["a", "b"]),
    }
    adata.uns["nested"] = arrays
    source = save(adata, tmp_path / f"counts{suffix}")
    scp.io.write(read_lazy(source), target := tmp_path / f"results{suffix}")
    for name, values in read(source).uns["nested"].items():
        pd.testing.assert_extension_array_equal(read(target).uns["nested"][name], values)


@pytest.mark.filterwarnings("ignore:Forward slashes")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_a_name_with_a_slash(adata, tmp_path, suffix):
    adata.obs["CD4/CD8"], target = adata.obs["age"], tmp_path / f"results{suffix}"
    if hasattr(anndata, "WriteCompat"):
        adata.layers["a/b"] = dask.array.from_array(dense(adata.X))
    elif suffix == ".zarr":
        with pytest.raises(ValueError, match=r"'CD4/CD8' of `adata.obs`.*'CD4_CD8'"):
            scp.io.write(adata, target)
        assert not list(tmp_path.iterdir())
        adata.obs = adata.obs.rename(columns={"CD4/CD8": "CD4_CD8"})
    scp.io.write(adata, target)
    saved = read(target)
    pd.testing.assert_series_equal(saved.obs.iloc[:, -1], adata.obs.iloc[:, -1])
    assert set(saved.layers) == set(adata.layers)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_layer_on_disk_is_streamed(adata, tmp_path, small_blocks, monkeypatch, suffix):
    source, target = save(adata, tmp_path / "counts.h5ad"), tmp_path / f"results{suffix}"
    with h5py.File(source) as file:
        adata.layers["on_disk"] = on_disk = anndata.io.sparse_dataset(file["X"])
        get_rows, heights = type(on_disk).__getitem__, []

        def counting(self, rows):
            heights.append((block := get_rows(self, rows)).shape[0])
            return block

        monkeypatch.setattr(type(on_disk), "__getitem__", counting)
        scp.io.write(adata, target)
        with pytest.raises(ValueError, match="still reads its data from"):
            scp.io.write(adata, source)
    assert max(heights) < sum(heights) == adata.n_obs
    np.testing.assert_array_equal(dense(read(target).layers["on_disk"]), dense(adata.X))


@pytest.mark.filterwarnings("error")
def test_writing_zarr_does_not_warn(adata, tmp_path):
    scp.io.write(adata, tmp_path / "results.zarr")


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
