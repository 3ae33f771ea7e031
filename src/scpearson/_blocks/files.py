"""HDF5 datasets that can be read after a fork, and in another process."""

import os
from typing import Any

import h5py
import numpy as np

from .._kernels.compilation import Array


def _identity(file: h5py.h5f.FileID) -> int:
    return os.fstat(file.get_vfd_handle()).st_ino


class FileArray:
    """Reads through the user's own handle while that is open here, and otherwise by path."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self.path, self.name = os.path.abspath(dataset.file.filename), dataset.name
        self.handle, self.process = dataset.file.id, os.getpid()
        self.identity = _identity(self.handle)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "handle": None}

    def _file(self) -> h5py.h5f.FileID:
        if self.handle and self.process == os.getpid():
            return self.handle
        advice = (
            'Open it again, by its absolute path and with backed="r". A cluster\'s workers must '
            "see the same file there."
        )
        try:
            file = h5py.h5f.open(os.fsencode(self.path), h5py.h5f.ACC_RDONLY)
        except OSError as error:
            raise OSError(f"Cannot reopen {self.path}. {advice}") from error
        if _identity(file) != self.identity:
            raise OSError(f"{self.path} is no longer the file that was opened. {advice}")
        return file

    def __getitem__(self, rows: slice) -> Array:
        """HDF5 reads on one thread at a time, so this skips its chunk cache and h5py's zeroing."""
        uncached = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        uncached.set_chunk_cache(0, 0, 0)
        dataset = h5py.h5d.open(self._file(), self.name.encode(), uncached)
        values = np.empty((rows.stop - rows.start, *dataset.shape[1:]), dataset.dtype)
        stored = dataset.get_space()
        stored.select_hyperslab((rows.start, 0)[: values.ndim], values.shape)
        dataset.read(h5py.h5s.create_simple(values.shape), stored, values)
        return values


def portable(array: Any) -> Any:
    return FileArray(array) if isinstance(array, h5py.Dataset) else array
