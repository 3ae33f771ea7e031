"""Whether the files behind a matrix are still as they were opened.

HDF5 does not notice by itself: it keeps the layout that it first saw, and reads zeros beyond the
end of a file. All checks run in the calling process, since inodes differ between machines.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from .files import REOPEN_ADVICE

_overwritten: set[int] = set()  # HDF5 ids. The evidence goes once such a file is read.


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


def _is_stale(handle: h5py.h5f.FileID) -> bool:
    """Whether the file has been written since it was opened, of which nothing records the time.

    But HDF5 remembers its size. And opening reads it, so it must have been read since it was last
    written, which shows if reading it now moves its access time past that write.
    """
    descriptor = handle.get_vfd_handle()
    status = os.fstat(descriptor)
    if status.st_atime_ns < status.st_mtime_ns and hasattr(os, "pread"):
        os.pread(descriptor, 1, 0)
        if os.fstat(descriptor).st_atime_ns >= status.st_mtime_ns:
            _overwritten.add(handle.id)
    return handle.id in _overwritten or handle.get_filesize() != status.st_size


class FileStamp:
    """A file or zarr folder as it is now. It is read by its `path`, or through a `handle`."""

    def __init__(self, path: Path, handle: h5py.h5f.FileID | None = None) -> None:
        self.path, self.file = path, path if handle is None else handle.get_vfd_handle()
        self.stamp = _stamp(self.file)
        if handle is not None and _is_stale(handle):
            raise _changed(path)

    def check(self, *, by_path: bool) -> None:
        if _stamp(self.path if by_path else self.file) != self.stamp:
            raise _changed(self.path)


def visit(value: Any, skips: Callable[[Any], bool]) -> None:
    """Show `skips` all that `value` refers to, and go into whatever it does not skip.

    Dask has no way to ask which files an array reads. But pickling visits all that it holds.
    """
    from cloudpickle import Pickler

    class Visitor(Pickler):
        def persistent_id(self, each: Any) -> bool | None:
            return skips(each) or None

    Visitor(BytesIO()).dump(value)


def _paths_in(graph: Any) -> set[Path]:
    paths = set()

    def skips(each: Any) -> bool:
        if isinstance(each, Path):
            paths.add(each)
        return isinstance(each, np.ndarray | h5py.HLObject)

    with suppress(Exception):  # Whatever cannot be pickled is no reason to refuse the array.
        visit(graph, skips)
    return paths


def _open_files() -> Iterator[tuple[Path, tuple[int, ...], bool]]:
    """The name and stamp of each HDF5 file that is open here, and whether it is stale."""
    for handle in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        with suppress(ValueError, OSError, RuntimeError):  # Another thread has just closed it.
            if _is_watched(handle):
                stamp = _stamp(handle.get_vfd_handle())
                yield Path(os.fsdecode(handle.name)), stamp, _is_stale(handle)


def _stamps_of_graph(graph: Any) -> list[FileStamp]:
    """For the files that a Dask graph names. `read_lazy` keeps them open, but reads by path."""
    paths = [path for path in _paths_in(graph) if path.suffix in (".h5ad", ".zarr")]
    opened = list(_open_files())
    for path in paths:
        if any(name == path for name, *_ in opened) and (path, _stamp(path), False) not in opened:
            raise _changed(path)
    return [FileStamp(path) for path in paths]


def stamps_of(source: Any) -> list[FileStamp]:
    """For the files behind any container."""
    if hasattr(source, "__dask_graph__"):
        return _stamps_of_graph(source.__dask_graph__())
    element = getattr(source, "group", source)
    if isinstance(element, h5py.HLObject) and _is_watched(element.file.id):
        return [FileStamp(Path(element.file.filename).absolute(), element.file.id)]
    return []
