"""Passes as Dask graphs, for whichever scheduler is active."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any
from uuid import uuid4

import dask
import dask.array
import numpy as np
from dask.delayed import Delayed
from scipy import sparse

from .._kernels.compilation import Array
from .._settings import settings
from .iteration import EntryError, Pass, Summary, iterate_blocks
from .matrices import DaskMatrix, Matrix, open_matrix
from .parts import Block, Part, as_sparse, to_scipy
from .resources import compute_here, progress_bar, require_memory, serial_blas
from .store import compact, row_bands

Segment = tuple[slice, list[tuple[Any, int]]]  # rows, and the window of each matrix that holds them
_BLOCKS_PER_TASK = 16
_INPUT_PER_SUMMARY = 32  # A task's summary is sent and added up, so it should be worth that.
_TREE_WIDTH = 4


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


def as_segments(matrices: Sequence[Matrix], edges: Sequence[int]) -> list[list[Segment]]:
    """Cut each range between `edges` into segments, which lie within one band of every matrix."""
    banded = [
        (each.edges, _bands(each))
        if isinstance(each, DaskMatrix | _PersistedMatrix)
        else (np.zeros(1, int), [constant(each)])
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


def _summarise(job: Pass, segments: list[Segment]) -> Summary | EntryError:
    summary = Summary(slice(segments[0][0].start, segments[-1][0].stop))
    try:
        with serial_blas():
            for rows, windows in segments:
                for block in iterate_blocks(windows, rows, job):
                    job.summarise(block, summary)
    except EntryError as error:  # Returned, so that the first in row order is the one reported.
        return error
    return summary


def _merge(*summaries: Summary | EntryError) -> Summary | EntryError:
    total = Summary(slice(0, 0))
    for summary in summaries:
        if isinstance(summary, EntryError):
            return summary
        total.absorb(summary, reuse=False)  # A task that is run again needs its inputs unchanged.
    return total


def _succeeded(summary: Summary | EntryError) -> Summary:
    if isinstance(summary, EntryError):
        raise summary
    return summary


def _finish(use: Callable[[Summary, Any], Any], summary: Summary | EntryError, item: Any) -> Any:
    with serial_blas():
        return use(_succeeded(summary), item)


def _done(_: Any) -> None:
    """Marks the end of a task without keeping its result alive."""


def _compute(
    label: str, results: list[Delayed], watched: list[Delayed], client: Any, n_threads: int
) -> list[Any]:
    """Each of the `watched` tasks moves the progress bar."""
    if client is None:
        return compute_here(label, results, watched, n_threads)
    from distributed import as_completed

    # The graph holds the model, with some numbers for each cell, so that Dask can redo any task.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "100GB"}):
        futures = client.compute([*results, *map(dask.delayed(_done), watched)])
    try:
        with progress_bar(label, len(watched), "tasks") as bar:
            for finished in as_completed(futures[len(results) :]):
                finished.result()
                bar.update()
        return [future.result() for future in futures[: len(results)]]
    finally:
        client.cancel(futures)


def _task_edges(job: Pass, matrices: Sequence[Matrix], client: Any, n_threads: int) -> list[int]:
    """Small chunks are summarised together, since a summary can be larger than a chunk."""
    n_rows = matrices[0].shape[0]
    size = sum(int(matrix.bytes_before(slice(0, n_rows))[-1]) for matrix in matrices)
    task_bytes = _BLOCKS_PER_TASK * job.block_bytes
    if not any(isinstance(each, DaskMatrix) for each in matrices):  # A task holds all its chunks.
        task_bytes = max(task_bytes, _INPUT_PER_SUMMARY * job.summary_bytes)
    if client:
        n_threads = sum(client.nthreads().values()) or 1
    n_tasks = (size // (task_bytes * n_threads) + 1) * n_threads
    edges = np.linspace(0, n_rows, min(n_tasks, size // job.block_bytes + 1) + 1).astype(int)
    if cuts := band_edges(matrices):
        allowed = np.unique(np.concatenate(cuts))
        edges = allowed[np.searchsorted(allowed, edges)]
    return np.unique(edges).tolist()


def _leaves(job: Pass, matrices: Sequence[Matrix], client: Any, n_threads: int) -> list[Delayed]:
    shared, edges = constant(job), _task_edges(job, matrices, client, n_threads)
    return [dask.delayed(_summarise)(shared, each) for each in as_segments(matrices, edges)]


def _tree(level: list[Delayed]) -> Delayed:
    while len(level) > 1:
        starts = range(0, len(level), _TREE_WIDTH)
        level = [dask.delayed(_merge)(*level[start : start + _TREE_WIDTH]) for start in starts]
    return level[0]


def _halves(summary: Summary | EntryError) -> tuple[Summary | EntryError, ...]:
    return (summary, summary) if isinstance(summary, EntryError) else summary.sums_and_rows()


def run_on_dask(job: Pass, matrices: Sequence[Matrix], client: Any, n_threads: int) -> Summary:
    """Sums are added as a tree. Per-row results would only grow in it, so they come directly."""
    leaves = _leaves(job, matrices, client, n_threads)
    sums, rows = zip(*map(dask.delayed(_halves, nout=2), leaves), strict=True)
    return _succeeded(
        _merge(*_compute(job.label, [_tree(list(sums)), *rows], leaves, client, n_threads))
    )


def run_then_on_dask(
    job: Pass,
    matrices: Sequence[Matrix],
    client: Any,
    n_threads: int,
    use: Callable[[Summary, Any], Any],
    items: Sequence[Any],
) -> list[Any]:
    leaves = _leaves(job, matrices, client, n_threads)
    shared, summary = constant(use), _tree(leaves)
    results = [dask.delayed(_finish)(shared, summary, item) for item in items]
    return _compute(job.label, results, leaves + results, client, n_threads)


def _keep_result(make: Callable[[Block], Any], block: Block, summary: Summary) -> None:
    summary.keep("chunk", block.rows, make(block))


def _make_chunk(job: Pass, segments: list[Segment]) -> Any:
    pieces = [piece for _, piece in _succeeded(_summarise(job, segments)).pieces("chunk")]
    if len(pieces) == 1:
        return pieces[0]
    return sparse.vstack(pieces) if sparse.issparse(pieces[0]) else np.concatenate(pieces)


def stack_lazily(
    make: Callable[[Block], Any], matrices: Sequence[Matrix], meta: Any
) -> dask.array.Array:
    n_rows, n_columns = matrices[0].shape[0], meta.shape[1]
    step = _BLOCKS_PER_TASK * settings.block_bytes // (n_columns * meta.dtype.itemsize) + 1
    edges = [*range(0, n_rows, step), n_rows]
    lengths = np.diff(edges).tolist()
    shared = constant(Pass("", partial(_keep_result, make), row_bytes=8 * n_columns))
    chunks = [
        dask.array.from_delayed(
            dask.delayed(_make_chunk)(shared, segments), (length, n_columns), meta=meta
        )
        for segments, length in zip(as_segments(matrices, edges), lengths, strict=True)
    ]
    return dask.array.concatenate(chunks)
