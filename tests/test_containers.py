"""Files and Dask arrays give what memory gives."""

import hashlib
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import anndata
import dask.array
import numpy as np
import pytest
from distributed import Client, LocalCluster, get_task_stream
from scipy import sparse
from support import METHODS, analytic_means, assert_residuals, dense, example, refused, save

import scpearson as scp
from scpearson._blocks import files, matrices

UNEVEN = (1, 0, 100, 3, 136)


def in_chunks(chunks, kind=None):
    def convert(matrix):
        array = dask.array.from_array(dense(matrix).astype(np.float32), chunks)
        return array if kind is None else array.map_blocks(kind, meta=kind((0, 0), dtype="f4"))

    def load(adata, _):
        adata.X, adata.layers["mu"] = convert(adata.X), convert(adata.layers["mu"])
        return adata

    return load


def from_file(name, read, convert=lambda matrix: matrix):
    def load(adata, folder):
        adata.X = convert(adata.X)
        return read(save(adata, folder / name))

    return load


def backed(path):
    return anndata.read_h5ad(path, backed="r")


def gzipped(convert=lambda matrix: matrix):
    def load(adata, folder):
        adata.X = convert(adata.X)
        with anndata.settings.override(allow_write_nullable_strings=True):
            adata.write_h5ad(folder / "a.h5ad", compression="gzip")
        return backed(folder / "a.h5ad")

    return load


CONTAINERS = {
    "backed gzip": gzipped(),
    "backed CSC": from_file("a.h5ad", backed, sparse.csc_matrix),
    "backed": from_file("a.h5ad", backed),
    "backed dense": from_file("a.h5ad", backed, dense),
    "lazy h5ad": from_file("a.h5ad", anndata.experimental.read_lazy),
    "lazy zarr": from_file("a.zarr", anndata.experimental.read_lazy),
    "lazy dense zarr": from_file("a.zarr", anndata.experimental.read_lazy, dense),
    "lazy CSC": from_file("a.h5ad", anndata.experimental.read_lazy, sparse.csc_matrix),
    "Dask dense": in_chunks((UNEVEN, -1)),
    "Dask CSR": in_chunks((UNEVEN, -1), sparse.csr_matrix),
    "Dask CSC, split columns": in_chunks((70, 50), sparse.csc_matrix),
    "Dask dense, split columns": in_chunks((-1, (60, 0, 60))),
}


def in_var(adata, *names):
    """var may still be lazy."""
    return np.column_stack([adata.var[name].to_numpy() for name in names])


def count_model(**fit):
    def work(adata):
        scp.pp.fit_nb(adata, means_out="fitted", **fit)
        scp.pp.pearson_residuals(adata)
        scp.pp.corrected_counts(adata)
        scp.pp.highly_variable_genes(adata, n_top_genes=40, batch="batch")
        scp.pp.pca(adata, n_comps=3, regress_out="age")
        return [
            *(adata.layers[key] for key in ("fitted", "pearson_residuals", "corrected_counts")),
            in_var(adata, "pearson_residuals_variance", "pearson_residuals_df", "highly_variable"),
            adata.obsm["X_pca"],
            scp.get.residuals(adata, ["gene_8", "gene_1"], kind="deviance"),
            scp.get.fitted_means(adata, "gene_8"),
        ]

    return work


def recipes(adata):
    results = []
    for flavor in ("recommended", "scanpy", "seurat"):
        scp.pp.recipe(adata, flavor=flavor, n_top_genes=50, n_comps=3)
        results += [adata.obsm["X_pca"], scp.tl.project(adata, adata, out=True)]
    return results


def integration(adata):
    scp.pp.recipe(adata, batch="batch", integrate=True, n_comps=3)
    return [adata.obsm["X_pca"], adata.varm["nb_factors"]]


def supplied_model(adata):
    scp.pp.pearson_residuals(adata, mean="mu", theta=5, design="~ group")
    variance = in_var(adata, "pearson_residuals_variance", "pearson_residuals_df")
    return [adata.layers["pearson_residuals"], variance, scp.get.residuals(adata, "gene_2")]


def linear_model(adata):
    scp.tl.residual_variance(adata, design="~ group + age", residuals_out="e")
    weighted = scp.tl.residual_variance(adata, design="~ group", weights="mu", out=True)
    return [adata.layers["e"], in_var(adata, "lm_variance", "lm_df"), weighted]


WORK = {
    **{method: count_model(method=method) for method in METHODS},
    "split glm": count_model(method="glm", design="~ age", split_by="group"),
    "recipes": recipes,
    "integration": integration,
    "supplied": supplied_model,
    "linear": linear_model,
}


def with_means(n_cells=240):
    adata = example(n_cells)
    counts = dense(adata.X)
    counts[adata.obs["group"] == "group_0", 2] = 0
    mu = analytic_means(counts)
    mu[adata.obs["group"] == "group_0", 2] = 0
    adata.X, adata.layers["mu"] = sparse.csr_matrix(counts.astype("f4")), mu.astype("f4")
    return adata


@cache
def in_memory(work, n_cells=240):
    return WORK[work](with_means(n_cells))


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_residuals(ours, dense(theirs), 1e-4)


def digests(folder):
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return [hashlib.md5(path.read_bytes()).digest() for path in paths]


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("container", CONTAINERS)
def test_same_as_in_memory(container, work, tmp_path, monkeypatch):
    expected = in_memory(work)
    adata = CONTAINERS[container](with_means(), tmp_path)
    before = digests(tmp_path)
    monkeypatch.setattr(scp.settings, "block_bytes", 40_000)
    assert_same(WORK[work](adata), expected)
    assert digests(tmp_path) == before


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("n_cells", [199, 200, 201])
@pytest.mark.parametrize("load", [CONTAINERS["backed dense"], in_chunks((200, -1))])
def test_around_the_block_size(load, n_cells, work, tmp_path, monkeypatch):
    expected = in_memory(work, n_cells)
    monkeypatch.setattr(scp.settings, "block_bytes", 200 * 120 * 8)
    assert_same(WORK[work](load(with_means(n_cells), tmp_path)), expected)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize("container", ["backed", "lazy h5ad", "lazy zarr", "Dask CSR"])
def test_lazy_layers_are_written(container, suffix, tmp_path):
    adata = CONTAINERS[container](with_means(), tmp_path)
    expected = WORK["analytic"](adata)
    assert isinstance(adata.layers["pearson_residuals"], dask.array.Array)
    scp.io.write(adata, path := tmp_path / f"new.{suffix}")
    loaded = (anndata.read_h5ad if suffix == "h5ad" else anndata.read_zarr)(path)
    assert_same(
        [loaded.layers["pearson_residuals"], loaded.layers["corrected_counts"]], expected[1:3]
    )
    assert_same([scp.pp.pearson_residuals(loaded, out=True).residuals], expected[1:2])


def test_lazy_layer_notices_changed_counts(adata):
    scp.pp.fit_nb(adata)
    scp.pp.pearson_residuals(adata, lazy=True)
    adata.X.data[:2] += [1, -1]
    with pytest.raises(ValueError, match="have changed"):
        adata.layers["pearson_residuals"].compute()


@pytest.mark.parametrize("work", ["supplied", "linear"])
def test_lazy_layer_notices_other_changed_input(work):
    adata = with_means()
    if work == "linear":
        adata.layers["mu"][3, 0] = np.nan
        scp.tl.residual_variance(adata, use="mu", residuals_out="e", lazy=True)
    else:
        scp.pp.pearson_residuals(adata, mean="mu", phi=0, rank=0, out="e", lazy=True)
    adata.layers["e"].compute()
    adata.layers["mu"][3, 3] += 1
    with pytest.raises(ValueError, match=r"layers\.mu have changed"):
        adata.layers["e"].compute()


def test_another_file_at_the_same_path_is_never_read(adata, tmp_path):
    expected = scp.pp.pearson_residuals(adata, mean=2, phi=0, rank=0, out=True).residuals
    opened = backed(save(adata, tmp_path / "a.h5ad"))
    save(adata[::-1].copy(), tmp_path / "b.h5ad").replace(tmp_path / "a.h5ad")
    lazy = scp.pp.pearson_residuals(opened, mean=2, phi=0, rank=0, out=True).residuals
    assert_same([lazy], [expected])
    opened.file.close()
    with pytest.raises(ValueError, match="have changed"):
        lazy.compute()


def test_bad_count_in_a_dask_array(tmp_path):
    adata = with_means()
    adata.X = dense(adata.X)
    adata.X[[102, 200], 3] = -1
    with pytest.raises(ValueError, match="cell 'cell_102', gene 'gene_3'"):
        scp.pp.fit_nb(CONTAINERS["Dask CSR"](adata, tmp_path))


@pytest.mark.parametrize(
    ("flavor", "batch", "passes"),
    [
        ("recommended", None, 4),
        ("recommended", "batch", 5),
        ("scanpy", None, 5),
        ("scanpy", "batch", 6),
        ("seurat", None, 5),
        ("seurat", "batch", 5),
    ],
)
def test_recipe_reads_the_counts_a_few_times(tmp_path, monkeypatch, flavor, passes, batch):
    adata, entries = backed(save(example(1200), tmp_path / "a.h5ad")), []
    read = files.FileArray.__getitem__

    def counting(array, rows):
        if array.name == "/X/data":
            entries.append(rows.stop - rows.start)
        return read(array, rows)

    monkeypatch.setattr(files.FileArray, "__getitem__", counting)
    scp.pp.recipe(adata, flavor=flavor, batch=batch, n_top_genes=50)
    assert 0 < sum(entries) <= passes * example(1200).X.nnz


@pytest.fixture
def interruptible():
    """A process that was started in the background ignores Ctrl-C."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_interrupt_stops_promptly_and_writes_nothing(
    adata, small_blocks, interruptible, monkeypatch
):
    read, calls = matrices.RowMajorMatrix.read, []

    def slow(matrix, rows):
        calls.append(rows)
        if len(calls) == 4:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)
        return read(matrix, rows)

    monkeypatch.setattr(matrices.RowMajorMatrix, "read", slow)
    with refused(adata, None, KeyboardInterrupt):
        scp.pp.recipe(adata, n_jobs=2)
    assert len(calls) < adata.X.nnz * 8 / scp.settings.block_bytes / 2


def embed(adata):
    scp.pp.recipe(adata, flavor="seurat", n_comps=3, n_jobs=2)
    return adata.obsm["X_pca"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forks(small_blocks):
    expected = embed(example())
    with ThreadPoolExecutor(4) as threads:
        assert_same(threads.map(embed, [example() for _ in range(4)]), [expected] * 4)
    with multiprocessing.get_context("fork").Pool(2) as processes:
        assert_same(processes.map_async(embed, [example(), example()]).get(100), [expected] * 2)


def die_once(chunk, marker, block_id=None):
    if block_id[0] == 2 and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return chunk


@pytest.mark.filterwarnings("ignore")
def test_cluster_with_a_dying_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(scp.settings, "block_bytes", 3000)
    jobs = [WORK[name] for name in ("recipes", "split glm", "supplied", "linear", "integration")]
    expected = [work(with_means()) for work in jobs]
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        for name in ("lazy h5ad", "backed gzip", "backed"):
            (tmp_path / name).mkdir()
            with get_task_stream() as stream:
                assert_same(
                    recipes(on_disk := CONTAINERS[name](with_means(), tmp_path / name)), expected[0]
                )
            assert any("summarise" in str(task["key"]) for task in stream.data)
            assert_same(supplied_model(on_disk), expected[2])
        paths = [tmp_path / "backed" / "a.h5ad"] * 2
        in_tasks = client.map(lambda path: embed(backed(path)), paths, pure=False)
        assert_same([task.result(100) for task in in_tasks], [embed(with_means())] * 2)
        persisted = CONTAINERS["Dask CSR"](with_means(), None)
        persisted.X = persisted.X.persist()
        assert_same(recipes(persisted), expected[0])
        adata, marker = (
            in_chunks((60, -1), sparse.csr_matrix)(with_means(), None),
            tmp_path / "died",
        )
        adata.X = adata.X.map_blocks(die_once, marker, meta=sparse.csr_matrix((0, 0), dtype="f4"))
        for work, results in zip(jobs, expected, strict=True):
            assert_same(work(adata), results)
        assert marker.exists()
