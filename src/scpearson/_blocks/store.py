"""Reading slow input once: a compact copy by rows, which the passes of a call then read."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any

import numpy as np

from .._kernels.compilation import Array
from .._settings import settings
from .matrices import ColumnMajorFile, DaskMatrix, Matrix, cut, open_matrix
from .parts import Part, as_sparse, transposed
from .resources import available_memory, compute_here, map_with_bar
from .tiles import NoRoomError, Spool, Stack, Tile

_BLOCKS_PER_BAND, _BLOCKS_PER_STRIP = 2, 4
_MOST_STRIPS = 256  # Turning columns into rows takes a tile for each strip and band.
_LABEL = "Reading the matrix"


class StoredMatrix(Matrix):
    def __init__(self, tiles: list[Tile], n_columns: int) -> None:
        self.stack = Stack(tiles, n_columns)
        self.shape = len(self.stack.indptr) - 1, n_columns

    def bytes_before(self, rows: slice) -> Array:
        return self.stack.indptr[rows.start : rows.stop + 1] * (4 + self.stack.dtype.itemsize)

    def read(self, rows: slice) -> Part:
        return self.stack.read(rows)

    def __sizeof__(self) -> int:
        """Dask decides by this when to spill."""
        return sum(array.nbytes for tile in self.stack.tiles for array in tile[1:])


def row_bands(matrix: Matrix, rows: slice | None = None) -> list[slice]:
    """The ranges of rows that make one tile each."""
    rows, size = rows or slice(0, matrix.shape[0]), _BLOCKS_PER_BAND * settings.block_bytes
    sizes = matrix.bytes_before(rows)
    return cut(sizes, int(sizes[-1] - sizes[0]) // size + 1, rows.start, matrix.rows_per_read)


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
        columns = Stack(bands.pop(band), n_rows).read(slice(0, matrix.shape[1]))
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
