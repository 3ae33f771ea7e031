"""Whether the files behind a matrix are still as they were opened.

HDF5 does not notice by itself: it keeps the layout that it first saw, and reads zeros beyond the
end of a file. All checks run in the calling process, since inodes differ between machines.
"""

import os
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from .files import REOPEN_ADVICE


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
    from cloudpickle import Pickler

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
