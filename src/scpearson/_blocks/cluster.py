"""Passes as Dask graphs, for whichever scheduler is active."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle
import dask
import dask.array
import numpy as np
from dask.delayed import Delayed
from scipy import sparse

from .._settings import settings
from .chunks import Segment, Share, as_segments, band_edges, constant
from .iteration import EntryError, Pass, iterate_blocks
from .matrices import DaskMatrix, Matrix
from .parts import Block
from .resources import compute_here, progress_bar, serial_blas
from .summary import Summary

_BLOCKS_PER_TASK = 16
_INPUT_PER_SUMMARY = 32  # A task's summary is sent and added up, so it should be worth that.
_TREE_WIDTH = 4
_LARGEST_IN_GRAPH = 2**21  # bytes
_ATTEMPTS = 3

Graph = tuple[list[Delayed], list[Delayed]]  # the results, and the tasks that show progress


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


def _shared(client: Any, value: Any) -> Any:
    """A model has some numbers for each cell, which can be too many to pass the scheduler."""
    if len(cloudpickle.dumps(value)) <= _LARGEST_IN_GRAPH:
        return constant(value)
    return client.scatter([value], hash=False)[0]


def _compute_on(client: Any, label: str, results: list[Delayed], watched: list[Delayed]) -> Any:
    from distributed import as_completed

    futures = client.compute([*results, *map(dask.delayed(_done), watched)])
    try:
        with progress_bar(label, len(watched), "tasks") as bar:
            for finished in as_completed(futures[len(results) :]):
                finished.result()
                bar.update()
        return [future.result() for future in futures[: len(results)]]
    finally:
        client.cancel(futures)


def _compute(label: str, build: Callable[[Share], Graph], client: Any, n_threads: int) -> list[Any]:
    if client is None:
        return compute_here(label, *build(constant), n_threads)
    from distributed.comm import CommClosedError

    for _ in range(_ATTEMPTS - 1):
        # Scattering fails, or its data is lost, if the worker that was to hold it dies.
        with suppress(CancelledError, CommClosedError):
            return _compute_on(client, label, *build(partial(_shared, client)))
        time.sleep(1)  # for the scheduler to notice
    return _compute_on(client, label, *build(partial(_shared, client)))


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


def _leaves(job: Pass, matrices: Sequence[Matrix], edges: list[int], share: Share) -> list[Delayed]:
    shared = share(job)
    return [dask.delayed(_summarise)(shared, each) for each in as_segments(matrices, edges, share)]


def _tree(level: list[Delayed]) -> Delayed:
    while len(level) > 1:
        starts = range(0, len(level), _TREE_WIDTH)
        level = [dask.delayed(_merge)(*level[start : start + _TREE_WIDTH]) for start in starts]
    return level[0]


def _half(summary: Summary | EntryError, per_row: bool) -> Summary | EntryError:
    return summary if isinstance(summary, EntryError) else summary.share(per_row=per_row)


def run_on_dask(job: Pass, matrices: Sequence[Matrix], client: Any, n_threads: int) -> Summary:
    """Sums are added as a tree. Per-row results would only grow in it, so they come directly."""

    def build(share: Share) -> Graph:
        leaves = _leaves(job, matrices, _task_edges(job, matrices, client, n_threads), share)
        sums, rows = (
            [dask.delayed(_half)(leaf, each) for leaf in leaves] for each in (False, True)
        )
        return [_tree(sums), *rows], leaves

    return _succeeded(_merge(*_compute(job.label, build, client, n_threads)))


def run_then_on_dask(
    job: Pass,
    matrices: Sequence[Matrix],
    client: Any,
    n_threads: int,
    use: Callable[[Summary, Any], Any],
    items: Sequence[Any],
) -> list[Any]:
    def build(share: Share) -> Graph:
        leaves = _leaves(job, matrices, _task_edges(job, matrices, client, n_threads), share)
        shared, summary = share(use), _tree(leaves)
        results = [dask.delayed(_finish)(shared, summary, item) for item in items]
        return results, leaves + results

    return _compute(job.label, build, client, n_threads)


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
        for segments, length in zip(as_segments(matrices, edges, constant), lengths, strict=True)
    ]
    return dask.array.concatenate(chunks)
