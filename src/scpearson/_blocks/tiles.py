"""Sparse rows in about three bytes a non-zero, in memory up to a budget and on disk beyond it."""

from bisect import bisect_left, bisect_right
from contextlib import ExitStack
from functools import cached_property
from tempfile import TemporaryFile
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from .._kernels.compilation import Array
from .._kernels.sparse import SparseRows
from .parts import sparse_rows


class NoRoomError(Exception):
    """The temporary folder is full, or cannot be written."""


class Spool(ExitStack):
    """Keeps arrays. Its file is private and has no name, so not even a kill leaves it behind."""

    def __init__(self, budget: float) -> None:
        super().__init__()
        self.budget, self.lock = budget, Lock()

    @cached_property
    def file(self) -> Any:
        return self.enter_context(TemporaryFile(buffering=0, prefix="scpearson-"))

    def keep(self, array: Array) -> "Array | _Spilled":
        """Either result can be sliced."""
        with self.lock:
            if array.nbytes <= self.budget:
                self.budget -= array.nbytes
                return array
            try:
                offset, rest = self.file.seek(0, 2), array.view(np.uint8)
                while len(rest):
                    rest = rest[self.file.write(rest) :]
            except OSError as error:
                raise NoRoomError from error
        return _Spilled(self, offset, len(array), array.dtype)


class _Spilled:
    def __init__(self, spool: Spool, offset: int, length: int, dtype: np.dtype) -> None:
        self.spool, self.offset, self.length, self.dtype = spool, offset, length, dtype

    def __getitem__(self, entries: slice) -> Array:
        start, stop, _ = entries.indices(self.length)
        values = np.empty(stop - start, self.dtype)
        with self.spool.lock:
            self.spool.file.seek(self.offset + start * self.dtype.itemsize)
            if self.spool.file.readinto(values) != values.nbytes:
                raise OSError(
                    "The temporary copy of the counts is cut short. Set TMPDIR elsewhere."
                )
        return values


class Tile(NamedTuple):
    """Consecutive rows, from `first` on. The few values that fit no byte are kept apart."""

    first: int
    indptr: Array
    indices: Any
    values: Any
    outlier_entries: Any
    outliers: Any

    @classmethod
    def pack(cls, first: int, rows: SparseRows, spool: Spool) -> "Tile":
        with np.errstate(invalid="ignore"):
            values = rows.data.astype(np.uint8)
        outlying = np.flatnonzero(values != rows.data)
        if len(outlying) > len(values) // 4:
            values, outlying = rows.data.copy(), outlying[:0].copy()
        indices = rows.indices.astype(np.uint16 if rows.n_columns <= 2**16 else np.uint32)
        arrays = indices, values, outlying, rows.data[outlying]
        return cls(first, rows.indptr, *map(spool.keep, arrays))

    def unpack(self, entries: slice, indices: Array, data: Array) -> None:
        indices[:], data[:] = self.indices[entries], self.values[entries]
        outlying = self.outlier_entries[:]
        within = slice(*np.searchsorted(outlying, (entries.start, entries.stop)))
        data[outlying[within] - entries.start] = self.outliers[within]


class Stack:
    """Tiles that together hold consecutive rows from 0 on."""

    def __init__(self, tiles: list[Tile], n_columns: int) -> None:
        tiles.sort(key=lambda tile: tile.first)
        self.tiles, self.n_columns = tiles, n_columns
        self.firsts = [tile.first for tile in self.tiles]
        self.dtype = np.result_type(np.float32, *{tile.outliers.dtype for tile in tiles})
        self.indptr = np.cumsum(np.concatenate([[0], *(np.diff(t.indptr) for t in self.tiles)]))

    def read(self, rows: slice) -> SparseRows:
        start, stop = self.indptr[rows.start], self.indptr[rows.stop]
        indices, data = np.empty(stop - start, np.uint32), np.empty(stop - start, self.dtype)
        overlapping = bisect_right(self.firsts, rows.start) - 1, bisect_left(self.firsts, rows.stop)
        for tile in self.tiles[slice(*overlapping)]:
            offset = self.indptr[tile.first]
            low, high = max(start, offset), min(stop, offset + tile.indptr[-1])
            out = slice(low - start, high - start)
            tile.unpack(slice(low - offset, high - offset), indices[out], data[out])
        indptr = self.indptr[rows.start : rows.stop + 1] - start
        return sparse_rows(indptr, indices, data, self.n_columns)
