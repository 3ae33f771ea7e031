"""Slow input is read once, HDF5's odd layouts are read right, and changed files are refused."""

import os
import pickle
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from itertools import combinations_with_replacement

import anndata
import dask.array
import h5py
import numpy as np
import psutil
import pytest
import sparse as pydata
from anndata.experimental import read_lazy
from scipy import sparse
from support import assert_residuals, dense, example, save

import scpearson as scp
from scpearson._anndata.guards import public
from scpearson._blocks import files, matrices, passes, store
from scpearson._blocks.parts import as_dense


def write(adata, path, **options):
    with anndata.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(path, **options)
    return path


def backed(path):
    return anndata.read_h5ad(path, backed="r")


def read_all(matrix):
    job = passes.storing("", lambda block: as_dense(block.parts[0]), matrix.shape[1])
    return passes.run(job, [matrix], 2)["matrix"]


@public
def in_passes(adata, between=lambda: None):
    """Two passes over the counts, as one public call."""
    matrix = matrices.open_matrix(adata.X, "X").cached()
    read_all(matrix)
    between()
    return read_all(matrix)


def scores(adata, **keywords):
    scp.pp.recipe(adata, n_top_genes=50, n_comps=3, **keywords)
    return adata.obsm["X_pca"]


@pytest.fixture
def spilling(small_blocks, tmp_path, monkeypatch):
    """A part of each copy goes to disk. This lists the open files that it takes there."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(scp.settings, "cache_bytes", 10_000)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    opened = []

    def open_file(**options):
        opened.append(tempfile.TemporaryFile(**options))  # noqa: SIM115
        return opened[-1]

    monkeypatch.setattr(store, "TemporaryFile", open_file)
    return opened


def filtered_atlas(adata, folder):
    extended = anndata.concat([adata, adata[:60]], index_unique="-")
    order = np.argsort(np.r_[np.arange(240), np.arange(60) * 4], kind="stable")
    paths = [
        save(extended[rows].copy(), folder / f"{index}.{'zarr' if index else 'h5ad'}")
        for index, rows in enumerate(np.array_split(order, 3))
    ]
    return anndata.concat([read_lazy(path) for path in paths])[order < 240]


def stored_as(convert, read=backed, **options):
    def load(adata, folder):
        adata.X = convert(adata.X)
        return read(write(adata, folder / "a.h5ad", **options))

    return load


SLOW = {
    "gzip": stored_as(sparse.csr_matrix, compression="gzip"),
    "lzf": stored_as(sparse.csr_matrix, compression="lzf"),
    "dense gzip": stored_as(dense, compression="gzip"),
    "CSC": stored_as(sparse.csc_matrix),
    "CSC gzip": stored_as(sparse.csc_matrix, compression="gzip"),
    "lazy": stored_as(sparse.csr_matrix, read_lazy),
    "filtered atlas": filtered_atlas,
}


@pytest.mark.parametrize("kind", SLOW)
def test_copy_is_exact_private_and_short_lived(kind, adata, tmp_path, spilling):
    adata.X = adata.X.astype(np.float64)
    adata.X.data[[0, 5, 999, -1]] = 256, 2**40 + 1, 0.5, 255

    def look():
        assert sum(not file.closed for file in spilling) == 1
        if os.name == "posix":
            assert not list((tmp_path / "temporary").iterdir())

    expected = dense(adata.X)
    np.testing.assert_array_equal(in_passes(SLOW[kind](adata, tmp_path), look), expected)
    assert all(file.closed for file in spilling)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_copy_ends_with_a_failed_call(adata, tmp_path, spilling, error):
    def fail():
        raise error

    with pytest.raises(error):
        in_passes(SLOW["gzip"](adata, tmp_path), fail)
    assert [file.closed for file in spilling] == [True]


@pytest.mark.parametrize("kind", SLOW)
def test_full_disk_means_reading_again(kind, adata, tmp_path, spilling, monkeypatch):
    class Small(BytesIO):
        def write(self, data):
            if self.tell() > 3000:
                raise OSError(28, "No space left on device")
            return super().write(data)

    monkeypatch.setattr(store, "TemporaryFile", lambda **_: Small())
    expected = dense(adata.X)
    np.testing.assert_array_equal(in_passes(SLOW[kind](adata, tmp_path)), expected)


@pytest.mark.parametrize("kind", ["gzip", "CSC", "raw"])
def test_recipe_reads_a_slow_file_once(kind, adata, tmp_path, spilling, monkeypatch):
    expected, n_entries, entries = scores(example()), adata.X.nnz, []
    adata.raw = adata.copy()
    opened, read = SLOW.get(kind, SLOW["gzip"])(adata, tmp_path), files.FileArray.__getitem__

    def counting(array, rows):
        entries.append((array.name, rows.stop - rows.start))
        return read(array, rows)

    monkeypatch.setattr(files.FileArray, "__getitem__", counting)
    assert_residuals(scores(opened, use="raw" if kind == "raw" else "X"), expected, 1e-4)
    data = "/raw/X/data" if kind == "raw" else "/X/data"
    assert sum(length for name, length in entries if name == data) == n_entries


def test_recipe_computes_each_dask_chunk_once(adata, spilling):
    expected, seen = scores(example()), []

    def watch(chunk, block_id=None):
        seen.append(block_id)
        return chunk

    chunks = dask.array.from_array(dense(adata.X), (60, -1))
    adata.X = chunks.map_blocks(watch, meta=np.empty((0, 0)), name="watched")
    assert_residuals(scores(adata), expected, 1e-4)
    assert sorted(seen) == [(index, 0) for index in range(4)]


def test_lazy_layer_needs_no_copy(adata, tmp_path, spilling):
    options = {"mean": 2, "phi": 0, "rank": 0, "out": True}
    expected = scp.pp.pearson_residuals(adata, **options).residuals
    lazy = scp.pp.pearson_residuals(SLOW["CSC"](adata, tmp_path), **options).residuals
    assert {file.closed for file in spilling} == {True}
    assert_residuals(lazy, expected, 1e-6)


def test_counts_take_three_bytes():
    counts = example(2000).X.astype(np.float32)
    counts.data[::1000] = 1000
    assert store.compact(matrices.open_matrix(counts, "X")).__sizeof__() < 3.2 * counts.nnz


@pytest.mark.parametrize("values", [[-1, np.nan, np.inf, 1e30], np.linspace(0.1, 9, 70_000)])
def test_copy_holds_any_values_and_width(values):
    original = np.ones((2, 70_000), np.float32)
    original[1, -len(values) :] = values
    copy = store.compact(matrices.open_matrix(original, "X"))
    np.testing.assert_array_equal(read_all(copy), original)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("dtype", ["<f4", ">i2"])
def test_gzip_chunks(tmp_path, shuffle, dtype, small_blocks):
    values = dense(example().X)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"chunks": (7, 50), "compression": "gzip", "shuffle": shuffle, "dtype": dtype}
        matrix = matrices.open_matrix(file.create_dataset("X", data=values, **options), "X")
        np.testing.assert_array_equal(read_all(matrix), values)


def test_threads_read_one_gzip_dataset_at_once(tmp_path):
    values = np.arange(200_000)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=values, chunks=(50,), compression="gzip")
    with h5py.File(tmp_path / "a.h5") as file, ThreadPoolExecutor(4) as pool:
        for read in pool.map(files.FileArray(file["a"]).__getitem__, [slice(0, len(values))] * 8):
            np.testing.assert_array_equal(read, values)


@pytest.mark.parametrize("userblock_size", [0, 512])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_any_range_of_scattered_chunks(tmp_path, compression, userblock_size):
    values = np.arange(1, 48, dtype=np.int32)
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=userblock_size) as file:
        dataset = file.create_dataset("a", (47,), "i4", chunks=(5,), compression=compression)
        for start, stop in (20, 35), (0, 10), (35, 47), (10, 20):
            dataset[start:stop] = values[start:stop]
            file.flush()
    with h5py.File(tmp_path / "a.h5") as file:
        array = files.FileArray(file["a"])
        for start, stop in combinations_with_replacement(range(48), 2):
            np.testing.assert_array_equal(array[start:stop], values[start:stop])


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_unwritten_chunks_hold_the_fill_value(tmp_path, compression):
    layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    layout.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"chunks": (4, 5), "compression": compression, "dcpl": layout}
        dataset = file.create_dataset("X", (12, 5), "f4", **options)
        dataset[4:8] = 3
        np.full((12, 5), 9, "f4")  # Its memory is the next to be handed out.
        values = matrices.open_matrix(dataset, "X").read(slice(0, 12))
    assert values[:, 0].tolist() == [0] * 4 + [3] * 4 + [0] * 4


@pytest.mark.parametrize("driver", ["fileobj", "core"])
def test_files_with_no_descriptor(adata, tmp_path, driver):
    path = write(adata, tmp_path / "a.h5ad", compression="gzip")
    with h5py.File(BytesIO(path.read_bytes()) if driver == "fileobj" else path, driver=driver) as f:
        opened = anndata.AnnData(anndata.io.sparse_dataset(f["X"]))
        np.testing.assert_array_equal(in_passes(opened), dense(adata.X))


def test_missing_filter_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("X", (4, 4), "f4", compression=300, allow_unknown_filter=True)
        with pytest.raises(OSError, match="Install hdf5plugin"):
            read_all(matrices.open_matrix(dataset, "X"))


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite(path):
    path.write_bytes(write(example(400), path.with_stem("other")).read_bytes())


def overwrite_with_same_size(path):
    path.write_bytes(write(example()[::-1].copy(), path.with_stem("other")).read_bytes())


def replace(path):
    write(example()[::-1].copy(), path.with_stem("other")).replace(path)


CHANGES = [(read, change) for read in (backed, read_lazy) for change in (truncate, overwrite)]
posix = pytest.mark.skipif(psutil.WINDOWS, reason="Windows lets nobody change an open file")


@posix
@pytest.mark.parametrize(("read", "change"), [*CHANGES, (read_lazy, replace)])
def test_file_changed_after_opening(adata, tmp_path, read, change):
    opened = read(path := write(adata, tmp_path / "a.h5ad"))
    change(path)
    with pytest.raises(OSError, match=r"a\.h5ad was truncated or overwritten"):
        scores(opened)


@posix
@pytest.mark.parametrize("ahead", [0, 2])
@pytest.mark.parametrize("read", [backed, read_lazy])
def test_a_touched_file_is_read(adata, tmp_path, read, ahead):
    opened = read(path := write(adata, tmp_path / "a.h5ad"))
    os.utime(path, (time.time() - 10, time.time() + ahead))
    assert_residuals(scores(opened), scores(adata), 1e-4)


@posix
def test_a_truncated_file_among_several(adata, tmp_path):
    paths = [write(adata, tmp_path / f"{name}.h5ad") for name in "ab"]
    atlas = anndata.concat([read_lazy(path) for path in paths], index_unique="-")
    truncate(paths[1])
    with pytest.raises(OSError, match="truncated"):
        scores(atlas)


@posix
@pytest.mark.parametrize("change", [truncate, overwrite, overwrite_with_same_size])
@pytest.mark.parametrize("read", [backed, read_lazy])
def test_file_changed_between_passes(adata, tmp_path, read, change):
    opened = read(path := write(adata, tmp_path / "a.h5ad"))
    with pytest.raises(OSError, match=r"a\.h5ad was truncated or overwritten"):
        in_passes(opened, lambda: change(path))


def test_zarr_store_overwritten_between_passes(adata, tmp_path):
    opened = read_lazy(path := save(adata, tmp_path / "a.zarr"))
    with pytest.raises(OSError, match=r"a\.zarr was truncated or overwritten"):
        in_passes(opened, lambda: save(adata[::-1].copy(), path))


def test_long_double_csc(adata):
    matrix = matrices.open_matrix(sparse.csc_matrix(adata.X, dtype=np.longdouble), "X")
    np.testing.assert_array_equal(read_all(matrix), dense(adata.X))


@pytest.mark.parametrize("chunks", [(100, -1), (100, 50)])
def test_pydata_chunks(adata, chunks):
    expected = dense(adata.X)
    array = dask.array.from_array(expected, chunks).map_blocks(pydata.COO)
    np.testing.assert_array_equal(read_all(matrices.open_matrix(array, "X")), expected)
    np.testing.assert_array_equal(read_all(matrices.open_matrix(array, "X").cached()), expected)


def test_a_file_is_reopened_with_its_locking(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = np.arange(5)
    with h5py.File(tmp_path / "a.h5", locking=False) as file:  # HDF5 refuses other flags beside it.
        copy = pickle.loads(pickle.dumps(files.FileArray(file["a"])))
        assert copy[1:3].tolist() == [1, 2]


def test_the_plain_driver_of_windows(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = np.arange(5)
        monkeypatch.setattr(h5py.File, "driver", "windows")
        array = files.FileArray(file["a"])
    assert array[1:3].tolist() == [1, 2]


def test_chunks_that_do_not_inflate_are_left_to_hdf5(tmp_path, monkeypatch):
    """h5py cannot write unfiltered edge chunks, so here it is the inflating that fails."""

    def fail(*_):
        raise files.deflate.DeflateError

    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", data=np.arange(7), chunks=(5,), compression="gzip")
        monkeypatch.setattr(files.deflate, "zlib_decompress", fail)
        assert files.FileArray(dataset)[3:7].tolist() == [3, 4, 5, 6]
        dataset.id.write_direct_chunk((0,), b"not gzip")
    with h5py.File(tmp_path / "a.h5") as file, pytest.raises(OSError, match="is damaged"):
        files.FileArray(file["a"])[0:7]
