"""Matrices as nodes of a Dask graph, and the nodes that a task needs for its rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any
from uuid import uuid4

import dask
import numpy as np
from dask.delayed import Delayed
from scipy import sparse

from .._kernels.compilation import Array
from .matrices import DaskMatrix, Matrix, open_matrix
from .parts import Part, as_sparse, to_scipy
from .resources import require_memory
from .store import compact, row_bands

Segment = tuple[slice, list[tuple[Any, int]]]  # rows, and the window of each matrix that holds them
Share = Callable[[Any], Any]  # makes a value available to all tasks


def constant(value: Any) -> Delayed:
    """One node that all tasks share. Naming it spares Dask the hashing of its content."""
    return dask.delayed(value, name=f"scpearson-{uuid4().hex}", traverse=False)


def _join(place: str, *chunks: Any) -> Matrix:
    if len(chunks) == 1:
        return open_matrix(chunks[0], place)
    if all(isinstance(chunk, np.ndarray) for chunk in chunks):
        return open_matrix(np.hstack(chunks), place)
    parts = (open_matrix(chunk, place).read(slice(0, chunk.shape[0])) for chunk in chunks)
    return open_matrix(sparse.hstack([to_scipy(as_sparse(part)) for part in parts]), place)


class _PersistedMatrix(Matrix):
    """Compact bands on a cluster. Dask spills them to disk, and remakes any that it loses."""

    def __init__(self, original: Matrix, edges: Array, bands: list[Delayed]) -> None:
        self.shape, self.original, self.edges, self.bands = original.shape, original, edges, bands

    def bytes_before(self, rows: slice) -> Array:
        return self.original.bytes_before(rows)

    def read(self, rows: slice) -> Part:
        raise TypeError("The rows of a persisted matrix are read by the cluster's tasks.")


def _bands(matrix: DaskMatrix | _PersistedMatrix) -> list[Delayed]:
    """A node for each range between the matrix's edges, which computes to a `Matrix`."""
    if isinstance(matrix, _PersistedMatrix):
        return matrix.bands
    if matrix.chunks.shape[1] > 1:
        require_memory(
            2 * np.diff(matrix.edges).max() * matrix.row_bytes,
            f"Joining the column chunks of {matrix.place}",
            'Give it shorter row chunks. If it is a CSC file, open it with backed="r".',
        )
    return [dask.delayed(_join)(matrix.place, *band) for band in matrix.chunks]


@contextmanager
def cluster_copy(matrix: Matrix, client: Any) -> Iterator[Matrix]:
    """Have the workers read `matrix` once, and keep it compactly."""
    if isinstance(matrix, DaskMatrix):
        edges, tasks = matrix.edges, map(dask.delayed(compact), _bands(matrix))
    else:
        shared, ranges = constant(matrix), row_bands(matrix)
        edges = np.array([0, *(rows.stop for rows in ranges)])
        tasks = map(dask.delayed(compact), [shared] * len(ranges), ranges)
    bands = client.persist(list(tasks))
    try:
        yield _PersistedMatrix(matrix, edges, bands)
    finally:
        client.cancel(bands)


def band_edges(matrices: Sequence[Matrix]) -> list[Array]:
    return [each.edges for each in matrices if isinstance(each, DaskMatrix | _PersistedMatrix)]


def as_segments(
    matrices: Sequence[Matrix], edges: Sequence[int], share: Share
) -> list[list[Segment]]:
    """Cut each range between `edges` into segments, which lie within one band of every matrix."""
    banded = [
        (each.edges, _bands(each))
        if isinstance(each, DaskMatrix | _PersistedMatrix)
        else (np.zeros(1, int), [share(each)])
        for each in matrices
    ]
    ranges: list[list[Segment]] = [[] for _ in edges[1:]]
    for start, stop in pairwise(np.unique(np.concatenate([edges, *band_edges(matrices)])).tolist()):
        windows = []
        for starts, bands in banded:
            index = np.searchsorted(starts, start, side="right") - 1
            windows.append((bands[index], int(starts[index])))
        ranges[np.searchsorted(edges, start, side="right") - 1].append(
            (slice(start, stop), windows)
        )
    return ranges
