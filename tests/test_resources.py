"""Threads, BLAS and memory limits, and what every public call checks first."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import anndata
import dask
import pytest
import scipy.linalg  # noqa: F401  (Its BLAS counts too.)
from support import refused
from threadpoolctl import threadpool_info

import scpearson as scp
from scpearson._anndata.guards import public
from scpearson._blocks import resources


def blas_threads():
    return [each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"]


@public
def call(adata, work, *, n_jobs=None):
    return work()


def test_blas_is_serial_for_the_whole_call(adata):
    before = blas_threads()
    assert set(call(adata, blas_threads, n_jobs=1)) == {1}
    assert blas_threads() == before


def test_blas_is_restored_when_the_first_caller_leaves_first(adata):
    before = blas_threads()
    entered, released = [Event(), Event()], [Event(), Event()]

    def hold(index):
        entered[index].set()
        released[index].wait(60)
        return blas_threads()

    with ThreadPoolExecutor(2) as pool:
        calls = []
        for index in range(2):
            calls.append(pool.submit(call, adata, lambda index=index: hold(index), n_jobs=1))
            entered[index].wait(60)
        for index in range(2):
            released[index].set()
            assert set(calls[index].result()) == {1}
        assert blas_threads() == before


def test_no_more_threads_than_cores():
    assert resources.count_threads(10_000) == resources.count_threads(None)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage", "prefix"),
    [
        ("0::/job:7/step", "job:7", "memory.max", "memory.current", ""),
        (
            "4:cpu,memory:/job:7/step\n0::/",
            "memory/job:7",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_",
        ),
    ],
)
def test_memory_left_in_a_cgroup(tmp_path, line, folder, limit, usage, prefix):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(line + "\n")
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    (group / limit).write_text("1000\n")
    (group / usage).write_text("900\n")
    (group / "memory.stat").write_text(f"{prefix}active_file 20\n{prefix}inactive_file 30\n")
    assert resources.available_memory(tmp_path) == 150


def test_old_dask_is_named(adata, monkeypatch):
    scp.pp.fit_nb(adata)
    monkeypatch.setattr(dask, "__version__", "2024.8.0")
    with refused(adata, r"2025\.10 or later, not 2024\.8\.0", ImportError):
        scp.pp.pearson_residuals(adata, lazy=True)


@pytest.mark.parametrize(
    ("function", "keyword", "advice"),
    [
        ("recipe", "layer", "`use=`"),
        ("recipe", "batch_key", "`batch=`"),
        ("fit_nb", "batch_key", "`split_by=`"),
        ("pca", "mask_var", "`mask=`"),
        ("pca", "key_added", "`out=`"),
        ("highly_variable_genes", "inplace", "`out=True`"),
        ("recipe", "copy", r"`adata\.copy\(\)`"),
    ],
)
def test_scanpy_keywords_name_ours(adata, function, keyword, advice):
    with refused(adata, f"no `{keyword}=`.*{advice}", TypeError):
        getattr(scp.pp, function)(adata, **{keyword: "a"})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("collect", [list, anndata.experimental.AnnCollection])
def test_several_objects_get_advice(adata, collect):
    with pytest.raises(TypeError, match=r"anndata\.concat.*read_lazy"):
        scp.pp.recipe(collect([adata[:100].copy(), adata[100:].copy()]))
