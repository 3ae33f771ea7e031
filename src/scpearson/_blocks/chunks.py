"""Dask arrays as matrices, and the chunks that a task needs for its rows."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any
from uuid import uuid4

import dask
import dask.array
import numpy as np
from dask.delayed import Delayed
from dask.task_spec import Task
from scipy import sparse

from .matrices import CSC_ADVICE, Matrix, open_matrix
from .parts import Part
from .passes import Window
from .resources import require_memory

_TYPICAL_NON_ZEROS = 1500  # per cell: a Dask array does not tell how full its chunks are

Band = tuple[slice, list[tuple[Any, int]]]  # rows, and the window of each matrix that holds them


class DaskMatrix(Matrix):
    """A Dask array, as bands: the chunks that share a range of rows."""

    in_memory = False

    def __init__(self, source: dask.array.Array, place: str) -> None:
        super().__init__(source, place)
        self.edges = np.cumsum((0, *source.chunks[0]))
        self.bands = source.to_delayed()
        graph = dict(self.bands[0, 0].dask)
        self.loaders = [[graph.get(chunk.key) for chunk in band] for band in self.bands]
        self.loads_alone = all(
            isinstance(node, Task) and not node.dependencies for node in chain(*self.loaders)
        )
        self.is_sparse = sparse.issparse(dask.array.utils.meta_from_array(source))
        if self.is_sparse:
            self.row_bytes = min(self.shape[1], _TYPICAL_NON_ZEROS) * (4 + self.itemsize)
        if len(source.chunks[1]) > 1:
            require_memory(
                2 * max(source.chunks[0]) * self.row_bytes,
                f"Joining the column chunks of {place}",
                f"Give it shorter row chunks. If it is a CSC file: {CSC_ADVICE}",
            )

    def read(self, rows: slice) -> Part:
        raise TypeError("The rows of a Dask array are read by its scheduler's tasks.")


def _join(place: str, *chunks: Any) -> Matrix:
    if len(chunks) > 1 and any(map(sparse.issparse, chunks)):
        return open_matrix(sparse.hstack([sparse.csr_array(chunk) for chunk in chunks]), place)
    return open_matrix(chunks[0] if len(chunks) == 1 else np.hstack(chunks), place)


class _Unloaded:
    """A band that its task loads when it gets there, so that it is never sent and never waits."""

    def __init__(self, place: str, loaders: list[Any]) -> None:
        self.place, self.loaders = place, loaders

    def load(self) -> Matrix:
        return _join(self.place, *(loader() for loader in self.loaders))


def constant(value: Any) -> Delayed:
    """One node that all tasks share. Naming it spares Dask the hashing of its content."""
    return dask.delayed(value, name=f"scpearson-{uuid4().hex}", traverse=False)


def as_bands(matrices: Sequence[Matrix], edges: Sequence[int]) -> list[list[Band]]:
    """For each range between `edges`, its pieces that lie within one band of every matrix."""
    whole = {id(each): constant(each) for each in matrices if not isinstance(each, DaskMatrix)}
    joined: dict[tuple[int, int], Delayed] = {}

    def window(matrix: Matrix, start: int, stop: int) -> tuple[Any, int]:
        if not isinstance(matrix, DaskMatrix):
            return whole[id(matrix)], 0
        band = int(np.searchsorted(matrix.edges, start, side="right")) - 1
        if matrix.loads_alone and (start, stop) == tuple(matrix.edges[band : band + 2]):
            return _Unloaded(matrix.place, matrix.loaders[band]), start
        if (id(matrix), band) not in joined:
            joined[id(matrix), band] = dask.delayed(_join)(matrix.place, *matrix.bands[band])
        return joined[id(matrix), band], int(matrix.edges[band])

    cuts = np.unique(np.concatenate([edges, *chunk_edges(matrices)])).tolist()
    ranges: list[list[Band]] = [[] for _ in edges[1:]]
    for start, stop in pairwise(cuts):
        windows = [window(matrix, start, stop) for matrix in matrices]
        ranges[np.searchsorted(edges, start, side="right") - 1].append(
            (slice(start, stop), windows)
        )
    return ranges


def chunk_edges(matrices: Sequence[Matrix]) -> list[Any]:
    return [matrix.edges for matrix in matrices if isinstance(matrix, DaskMatrix)]


def loaded(windows: list[tuple[Any, int]]) -> list[Window]:
    return [(each.load() if isinstance(each, _Unloaded) else each, at) for each, at in windows]
