"""Arrays in HDF5 files, read on any thread or in any process, and files that change meanwhile.

HDF5 does not notice a change by itself: it keeps the layout that it first saw, and reads zeros
beyond the end of a file. Checks run in the calling process, since inodes differ between machines.
"""

import os
from contextlib import suppress
from importlib import import_module
from io import BytesIO
from itertools import product
from math import prod
from operator import add
from pathlib import Path
from typing import Any

import deflate
import h5py
import numpy as np
import pandas as pd
from cloudpickle import Pickler

from .._kernels.compilation import Array

_GZIP, _SHUFFLE = h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE
REOPEN_ADVICE = (
    "Close it (`adata.file.close()`) and open it again, read-only and by its absolute path. A "
    "cluster's workers must see the same file there."
)


def load_filters() -> None:
    """Importing hdf5plugin teaches HDF5 its filters, such as zstd, in this process."""
    with suppress(ImportError):
        import_module("hdf5plugin")


class FileArray:
    """Reads through the user's own handle while that is open here, and otherwise by path."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self.name, self.shape, self.dtype = dataset.name, dataset.shape, dataset.dtype
        self.file, self.process = dataset.file, os.getpid()
        is_plain = self.file.driver in ("sec2", "windows")
        self.path = os.path.abspath(self.file.filename) if is_plain else None
        self.locking = self.file.id.get_access_plist().get_file_locking()
        self.chunks, self.fill_value = dataset.chunks, dataset.fillvalue
        layout = dataset.id.get_create_plist()
        self.filters = [layout.get_filter(index)[0] for index in range(layout.get_nfilters())]
        if self.chunks:
            n_chunks = np.ceil(np.divide(self.shape, self.chunks)).prod()
            self.has_gaps = dataset.id.get_num_chunks() < n_chunks
        else:
            self.has_gaps = not dataset.is_virtual and dataset.id.get_storage_size() == 0
        self.handle: h5py.h5d.DatasetID | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "file": None, "handle": None}

    def _open(self) -> h5py.h5d.DatasetID:
        if not all(map(h5py.h5z.filter_avail, self.filters)):
            load_filters()
        if not all(map(h5py.h5z.filter_avail, self.filters)):
            raise OSError(
                f"{self.name} is compressed with an HDF5 filter that this process lacks. Install "
                "hdf5plugin, also on a cluster's workers."
            )
        uncached = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)  # The chunk cache only adds a copy.
        uncached.set_chunk_cache(0, 0, 0)
        if self.file and (self.process == os.getpid() or self.path is None):
            self.handle = self.handle or h5py.h5d.open(self.file.id, self.name.encode(), uncached)
            return self.handle
        if self.path is None:
            raise OSError(f"The file that holds {self.name} is not open here. {REOPEN_ADVICE}")
        try:
            (access := h5py.h5p.create(h5py.h5p.FILE_ACCESS)).set_file_locking(*self.locking)
            file = h5py.h5f.open(os.fsencode(self.path), h5py.h5f.ACC_RDONLY, access)
            dataset = h5py.h5d.open(file, self.name.encode(), uncached)
        except (OSError, KeyError) as error:
            raise OSError(f"Cannot reopen {self.path}. {REOPEN_ADVICE}") from error
        if (dataset.shape, dataset.dtype) != (self.shape, self.dtype):
            raise OSError(f"{self.path} is no longer the file that was opened. {REOPEN_ADVICE}")
        return dataset

    def _inflate(self, dataset: h5py.h5d.DatasetID, corner: tuple[int, ...]) -> Array:
        skipped, stored = dataset.read_direct_chunk(corner)
        applied = [each for index, each in enumerate(self.filters) if not skipped >> index & 1]
        if _GZIP in applied:
            stored = deflate.zlib_decompress(stored, prod(self.chunks) * self.dtype.itemsize)
        values = np.frombuffer(stored, np.uint8)
        if _SHUFFLE in applied:  # All first bytes come first, then all second bytes, and so on.
            values = np.stack(list(values.reshape(self.dtype.itemsize, -1)), axis=1)
        return values.view(self.dtype).reshape(self.chunks)

    def _read_compressed(self, dataset: h5py.h5d.DatasetID, first: int, out: Array) -> None:
        height, *widths = self.chunks
        tops = range(first - first % height, first + len(out), height)
        for top, *left in product(tops, *(range(0, out.shape[1], width) for width in widths)):
            chunk = self._inflate(dataset, (top, *left))[max(first - top, 0) :]
            corner = max(top - first, 0), *left
            target = out[tuple(map(slice, corner, map(add, corner, chunk.shape)))]
            target[:] = chunk[tuple(map(slice, target.shape))]

    def __getitem__(self, rows: slice) -> Array:
        """HDF5 works on one thread at a time, so gzip is inflated outside it."""
        dataset, shape = self._open(), (rows.stop - rows.start, *self.shape[1:])
        values = np.empty(shape, self.dtype)
        if self.filters in ([_GZIP], [_SHUFFLE, _GZIP]) and not self.has_gaps:
            with suppress(deflate.DeflateError):  # A valid file may leave its edges unfiltered.
                self._read_compressed(dataset, rows.start, values)
                return values
        if self.has_gaps:  # HDF5 may leave the places of unwritten chunks untouched.
            values.fill(self.fill_value)
        stored = dataset.get_space()
        stored.select_hyperslab((rows.start, 0)[: values.ndim], shape)
        try:
            dataset.read(h5py.h5s.create_simple(shape), stored, values)
        except OSError as error:
            advice = "Copy or download the file again."
            raise OSError(f"{self.name} in {self.path} is damaged ({error}). {advice}") from None
        return values


def portable(array: Any) -> Any:
    return FileArray(array) if isinstance(array, h5py.Dataset) else array


def _stamp(file: Path | int) -> tuple[int, ...]:
    with suppress(OSError):
        status = os.stat(file)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return ()


def _changed(path: Path) -> OSError:
    return OSError(f"{path} was truncated or overwritten after it was opened. {REOPEN_ADVICE}")


def _is_watched(handle: h5py.h5f.FileID) -> bool:
    """A file that is open for writing changes whenever HDF5 flushes."""
    is_plain = handle.get_access_plist().get_driver() == h5py.h5fd.SEC2
    return is_plain and handle.get_intent() == h5py.h5f.ACC_RDONLY


class FileStamp:
    """A file or zarr folder as it is now. It is read by its `path`, or through a `handle`."""

    def __init__(self, path: Path, handle: h5py.h5f.FileID | None = None) -> None:
        self.path, self.file = path, path if handle is None else handle.get_vfd_handle()
        self.stamp = _stamp(self.file)
        if handle is not None and handle.get_filesize() != os.stat(self.file).st_size:
            raise _changed(path)

    def check(self, *, by_path: bool) -> None:
        if _stamp(self.path if by_path else self.file) != self.stamp:
            raise _changed(self.path)


def paths_in(value: Any) -> set[Path]:
    """The files that lazy arrays may read. Dask cannot be asked, but pickling visits them all."""
    paths = set()

    class Visitor(Pickler):
        def persistent_id(self, each: Any) -> bool | None:
            if isinstance(each, h5py.HLObject):
                paths.add(Path(each.file.filename))
            elif isinstance(each, Path) or (isinstance(each, str) and os.path.isabs(each)):
                paths.add(Path(each))
            return isinstance(each, np.ndarray | pd.Index | h5py.HLObject | Path) or None

    with suppress(Exception):  # Whatever cannot be pickled is no reason to refuse the array.
        Visitor(BytesIO()).dump(value)
    return paths


def _stamp_by_path(path: Path) -> FileStamp:
    """`read_lazy` reads by path, but keeps its file open, and so HDF5 remembers the size."""
    stamp, opened = FileStamp(path), []
    for handle in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        with suppress(ValueError, OSError, RuntimeError):  # Another thread has just closed it.
            if Path(os.fsdecode(handle.name)) == path and _is_watched(handle):
                opened.append((os.stat(handle.get_vfd_handle()).st_ino, handle.get_filesize()))
    if opened and stamp.stamp[:2] not in opened:
        raise _changed(path)
    return stamp


def stamps_of(source: Any) -> list[FileStamp]:
    """For the files behind any container."""
    if hasattr(source, "__dask_graph__"):
        paths = paths_in(source.__dask_graph__())
        return [_stamp_by_path(path) for path in paths if path.suffix in (".h5ad", ".zarr")]
    element = getattr(source, "group", source)
    if isinstance(element, h5py.HLObject) and _is_watched(element.file.id):
        return [FileStamp(Path(element.file.filename).absolute(), element.file.id)]
    return []
