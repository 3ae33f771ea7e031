"""Passes as Dask graphs, for whichever scheduler is active."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any
from uuid import uuid4

import dask
import dask.array
import numpy as np
from dask.base import get_scheduler
from dask.delayed import Delayed
from scipy import sparse

from .._settings import settings
from .matrices import CSC_ADVICE, Matrix, open_matrix
from .parts import Block, Part
from .passes import EntryError, Pass, iterate_blocks
from .resources import progress_bar, require_memory, serial_blas
from .summary import Summary

_BLOCKS_PER_TASK = 16
_TREE_WIDTH = 4
_TYPICAL_NON_ZEROS = 1500  # per cell: a Dask array does not tell how full its chunks are

Band = tuple[slice, list[tuple[Any, int]]]  # rows, and the window of each matrix that holds them


class DaskMatrix(Matrix):
    """A Dask array, as bands: the chunks that share a range of rows."""

    in_memory = False

    def __init__(self, source: dask.array.Array, place: str) -> None:
        super().__init__(source, place)
        self.edges = np.cumsum((0, *source.chunks[0]))
        self.bands = source.to_delayed()
        self.row_bytes = self.shape[1] * self.itemsize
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


def _constant(value: Any) -> Delayed:
    """One node that all tasks share. Naming it spares Dask the hashing of its content."""
    return dask.delayed(value, name=f"scpearson-{uuid4().hex}", traverse=False)


def _bands(matrices: Sequence[Matrix], edges: Sequence[int]) -> list[list[Band]]:
    """For each range between `edges`, its pieces that lie within one band of every matrix."""
    whole = {id(each): _constant(each) for each in matrices if not isinstance(each, DaskMatrix)}
    joined: dict[tuple[int, int], Delayed] = {}

    def window(matrix: Matrix, start: int) -> tuple[Delayed, int]:
        if not isinstance(matrix, DaskMatrix):
            return whole[id(matrix)], 0
        band = int(np.searchsorted(matrix.edges, start, side="right")) - 1
        if (id(matrix), band) not in joined:
            joined[id(matrix), band] = dask.delayed(_join)(matrix.place, *matrix.bands[band])
        return joined[id(matrix), band], int(matrix.edges[band])

    cuts = np.unique(np.concatenate([edges, *_chunk_edges(matrices)])).tolist()
    ranges: list[list[Band]] = [[] for _ in edges[1:]]
    for start, stop in pairwise(cuts):
        windows = [window(matrix, start) for matrix in matrices]
        ranges[np.searchsorted(edges, start, side="right") - 1].append(
            (slice(start, stop), windows)
        )
    return ranges


def _chunk_edges(matrices: Sequence[Matrix]) -> list[Any]:
    return [matrix.edges for matrix in matrices if isinstance(matrix, DaskMatrix)]


def _summarise(job: Pass, bands: list[Band]) -> Summary | EntryError:
    summary = Summary(slice(bands[0][0].start, bands[-1][0].stop))
    try:
        for rows, windows in bands:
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
    return use(_succeeded(summary), item)


def _done(_: Any) -> None:
    """Marks the end of a task without keeping its result alive."""


def _compute(label: str, results: list[Delayed], watched: list[Delayed]) -> list[Any]:
    client = getattr(get_scheduler(collections=results), "__self__", None)
    with progress_bar(label, len(watched), "tasks") as bar:
        if not hasattr(client, "gather"):
            keys = {task.key for task in watched}
            after_task = (None, None, None, lambda key, *_: bar.update(key in keys), None)
            with serial_blas():
                return list(dask.compute(*results, callbacks=[after_task]))
        from distributed import as_completed

        marks = [dask.delayed(_done)(task) for task in watched]
        futures = client.compute([*results, *marks])  # type: ignore[union-attr]
        try:
            for finished in as_completed(futures[len(results) :]):
                finished.result()
                bar.update()
            return [future.result() for future in futures[: len(results)]]
        finally:
            client.cancel(futures)  # type: ignore[union-attr]


def run_on_dask(
    job: Pass, matrices: Sequence[Matrix], use: Callable[[Summary, Any], Any], items: Sequence[Any]
) -> list[Any]:
    """Small chunks are summarised together, since a summary can be larger than a chunk."""
    row_bytes = sum(each.row_bytes for each in matrices if isinstance(each, DaskMatrix))
    rows_per_task = _BLOCKS_PER_TASK * settings.block_bytes // row_bytes + 1
    edges = [0]
    for previous, edge in pairwise(np.unique(np.concatenate(_chunk_edges(matrices))).tolist()):
        if edge - edges[-1] > rows_per_task and previous > edges[-1]:
            edges.append(previous)
    shared, shared_use = _constant(job), _constant(use)
    ranges = _bands(matrices, [*edges, matrices[0].shape[0]])
    level = leaves = [dask.delayed(_summarise)(shared, bands) for bands in ranges]
    while len(level) > 1:
        starts = range(0, len(level), _TREE_WIDTH)
        level = [dask.delayed(_merge)(*level[start : start + _TREE_WIDTH]) for start in starts]
    results = [dask.delayed(_finish)(shared_use, level[0], item) for item in items]
    return _compute(job.label, results, leaves + results)


def _keep_result(make: Callable[[Block], Any], block: Block, summary: Summary) -> None:
    summary.keep("chunk", block.rows, make(block))


def _make_chunk(job: Pass, bands: list[Band]) -> Any:
    pieces = [piece for _, piece in _succeeded(_summarise(job, bands)).pieces("chunk")]
    if len(pieces) == 1:
        return pieces[0]
    return sparse.vstack(pieces) if sparse.issparse(pieces[0]) else np.concatenate(pieces)


def stack_lazily(
    make: Callable[[Block], Any], matrices: Sequence[Matrix], meta: Any
) -> dask.array.Array:
    n_rows, n_columns = matrices[0].shape[0], meta.shape[1]
    step = _BLOCKS_PER_TASK * settings.block_bytes // (n_columns * meta.dtype.itemsize) + 1
    edges = [*range(0, n_rows, step), n_rows]
    shared = _constant(Pass("", partial(_keep_result, make), row_bytes=8 * n_columns))
    chunks = [
        dask.array.from_delayed(
            dask.delayed(_make_chunk)(shared, bands), (length, n_columns), meta=meta
        )
        for bands, length in zip(_bands(matrices, edges), np.diff(edges).tolist(), strict=True)
    ]
    return dask.array.concatenate(chunks)
