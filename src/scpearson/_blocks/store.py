"""Reading slow input once: a compact copy by rows, which the passes of a call then read.

It takes about three bytes a non-zero, in memory up to a budget and on disk beyond it.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from math import inf
from tempfile import TemporaryFile
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from .._kernels.compilation import Array
from .._kernels.sparse import SparseRows
from .._settings import settings
from .iteration import reads
from .matrices import ColumnMajorFile, DaskMatrix, Matrix, open_matrix
from .parts import as_sparse, sparse_rows, transposed
from .resources import available_memory, compute_here, map_with_bar

_BLOCKS_PER_BAND, _BLOCKS_PER_STRIP = 2, 4
_MOST_STRIPS = 256  # Turning columns into rows takes a tile for each strip and band.
_LABEL = "Reading the matrix"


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


class StoredMatrix(Matrix):
    """Tiles that together hold consecutive rows from 0 on."""

    def __init__(self, tiles: list[Tile], n_columns: int) -> None:
        tiles.sort(key=lambda tile: tile.first)
        self.tiles = tiles
        self.firsts = [tile.first for tile in self.tiles]
        self.dtype = np.result_type(np.float32, *{tile.outliers.dtype for tile in tiles})
        self.indptr = np.cumsum(np.concatenate([[0], *(np.diff(t.indptr) for t in self.tiles)]))
        self.shape = len(self.indptr) - 1, n_columns

    def __sizeof__(self) -> int:
        """Dask decides by this when to spill."""
        return sum(array.nbytes for tile in self.tiles for array in tile[1:])

    def bytes_before(self, rows: slice) -> Array:
        return self.indptr[rows.start : rows.stop + 1] * (4 + self.dtype.itemsize)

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
        return sparse_rows(indptr, indices, data, self.shape[1])


def row_bands(matrix: Matrix, rows: slice | None = None) -> list[slice]:
    """The ranges of rows that make one tile each."""
    rows = rows or slice(0, matrix.shape[0])
    return reads([(matrix, 0)], rows, _BLOCKS_PER_BAND * settings.block_bytes)


def _tiles(matrix: Matrix, rows: slice | None, shift: int, spool: Spool) -> list[Tile]:
    return [
        Tile.pack(band.start + shift, as_sparse(matrix.read(band)), spool)
        for band in row_bands(matrix, rows)
    ]


def compact(matrix: Matrix, rows: slice | None = None) -> Matrix:
    """A copy of `rows`, all in memory."""
    tiles = _tiles(matrix, rows, -rows.start if rows else 0, Spool(inf))
    return StoredMatrix(tiles, matrix.shape[1])


def _for_each_chunk(
    matrix: DaskMatrix, use: Callable[[Matrix, int, int], None], n_threads: int
) -> None:
    """Call `use(chunk, its first row, its first column)`. Dask holds only a few at a time."""
    import dask

    def open_chunk(chunk: Any, row: int, column: int) -> None:
        if 0 not in chunk.shape:
            use(open_matrix(chunk, matrix.place), row, column)

    task, columns = dask.delayed(open_chunk, pure=False), np.cumsum((0, *matrix.array.chunks[1]))
    tasks = [
        task(chunk, int(matrix.edges[band]), int(columns[index]))
        for (band, index), chunk in np.ndenumerate(matrix.chunks)
    ]
    compute_here(_LABEL, tasks, tasks, n_threads)


def _copy_by_rows(matrix: Matrix, spool: Spool, tiles: list[Tile], n_threads: int) -> None:
    def add(source: Matrix, first_row: int, _: int) -> None:
        tiles.extend(_tiles(source, None, first_row, spool))

    if isinstance(matrix, DaskMatrix):
        _for_each_chunk(matrix, add, n_threads)
    else:
        bands = row_bands(matrix)
        map_with_bar(
            _LABEL, lambda rows: tiles.extend(_tiles(matrix, rows, 0, spool)), bands, n_threads
        )


def _copy_by_columns(matrix: Matrix, spool: Spool, tiles: list[Tile], n_threads: int) -> None:
    """Cut each strip of columns into bands of rows. Then join and transpose each band's tiles."""
    size = max(
        _BLOCKS_PER_STRIP * settings.block_bytes, matrix.row_bytes * matrix.shape[0] // _MOST_STRIPS
    )
    height = size // matrix.row_bytes + 1
    bands: dict[tuple[int, int], list[Tile]] = defaultdict(list)

    def add(strip: Matrix, first_row: int, first_column: int) -> None:
        for start in range(0, strip.shape[0], height):
            stop = min(start + height, strip.shape[0])
            columns = transposed(as_sparse(strip.read(slice(start, stop))))
            tile = Tile.pack(first_column, columns, scratch)
            bands[first_row + start, stop - start].append(tile)

    def join(band: tuple[int, int]) -> None:
        first_row, n_rows = band
        columns = StoredMatrix(bands.pop(band), n_rows).read(slice(0, matrix.shape[1]))
        tiles.append(Tile.pack(first_row, transposed(columns), spool))

    with Spool(spool.budget) as scratch:
        if isinstance(matrix, ColumnMajorFile):
            strips, read = matrix.strips(size), matrix.read_strip
            map_with_bar(
                _LABEL, lambda columns: add(read(columns), 0, columns.start), strips, n_threads
            )
        elif isinstance(matrix, DaskMatrix):
            _for_each_chunk(matrix, add, n_threads)
        map_with_bar(_LABEL, join, list(bands), n_threads)


@contextmanager
def local_copy(matrix: Matrix, n_threads: int) -> Iterator[Matrix]:
    """A compact copy of `matrix`, or `matrix` itself if there is no room for one."""
    is_split = matrix.chunks.shape[1] > 1 if isinstance(matrix, DaskMatrix) else matrix.by_column
    tiles: list[Tile] = []
    with Spool(min(settings.cache_bytes, available_memory() // 4)) as spool:
        spool.callback(tiles.clear)  # Also after an error, whose traceback would keep them.
        try:
            (_copy_by_columns if is_split else _copy_by_rows)(matrix, spool, tiles, n_threads)
        except NoRoomError:
            spool.close()
        yield StoredMatrix(tiles, matrix.shape[1]) if tiles else matrix
