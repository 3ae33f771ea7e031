"""Passes as Dask graphs, for whichever scheduler is active."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask
import dask.array
import numpy as np
from dask.delayed import Delayed
from scipy import sparse

from .._settings import settings
from .chunks import Band, DaskMatrix, as_bands, chunk_edges, constant, loaded
from .matrices import Matrix
from .parts import Block
from .passes import EntryError, Pass, iterate_blocks
from .resources import active_client, progress_bar, recycled_memory, serial_blas
from .summary import Summary

_BLOCKS_PER_TASK = 16
_INPUT_PER_SUMMARY = 32  # A task's summary is sent and added up, so it should be worth that.
_TREE_WIDTH = 4


def _summarise(job: Pass, bands: list[Band]) -> Summary | EntryError:
    summary = Summary(slice(bands[0][0].start, bands[-1][0].stop))
    try:
        with recycled_memory():
            for rows, windows in bands:
                for block in iterate_blocks(loaded(windows), rows, job):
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
    with recycled_memory():
        return use(_succeeded(summary), item)


def _done(_: Any) -> None:
    """Marks the end of a task without keeping its result alive."""


def _compute(label: str, results: list[Delayed], watched: list[Delayed]) -> list[Any]:
    with progress_bar(label, len(watched), "tasks") as bar:
        if (client := active_client()) is None:
            keys = {task.key for task in watched}
            after_task = (None, None, None, lambda key, *_: bar.update(key in keys), None)
            with serial_blas():
                return list(dask.compute(*results, callbacks=[after_task]))
        from distributed import as_completed

        marks = [dask.delayed(_done)(task) for task in watched]
        # A model has some numbers for each cell. The user could do nothing about that warning.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
            futures = client.compute([*results, *marks])
        try:
            for finished in as_completed(futures[len(results) :]):
                finished.result()
                bar.update()
            return [future.result() for future in futures[: len(results)]]
        finally:
            client.cancel(futures)


def _task_edges(job: Pass, matrices: Sequence[Matrix], n_threads: int) -> list[int]:
    """Small chunks are summarised together, since a summary can be larger than a chunk."""
    n_rows = matrices[0].shape[0]
    size = sum(int(matrix.bytes_before(slice(0, n_rows))[-1]) for matrix in matrices)
    task_bytes = _BLOCKS_PER_TASK * job.block_bytes
    if all(each.loads_alone for each in matrices if isinstance(each, DaskMatrix)):
        task_bytes = max(task_bytes, _INPUT_PER_SUMMARY * job.summary_bytes)
    if client := active_client():
        n_threads = sum(client.nthreads().values()) or 1
    n_tasks = (size // (task_bytes * n_threads) + 1) * n_threads
    edges = np.linspace(0, n_rows, min(n_tasks, size // job.block_bytes + 1) + 1).astype(int)
    if cuts := chunk_edges(matrices):
        allowed = np.unique(np.concatenate(cuts))
        edges = allowed[np.searchsorted(allowed, edges)]
    return np.unique(edges).tolist()


def _leaves(job: Pass, matrices: Sequence[Matrix], n_threads: int) -> list[Delayed]:
    shared, edges = constant(job), _task_edges(job, matrices, n_threads)
    return [dask.delayed(_summarise)(shared, bands) for bands in as_bands(matrices, edges)]


def _tree(level: list[Delayed]) -> Delayed:
    while len(level) > 1:
        starts = range(0, len(level), _TREE_WIDTH)
        level = [dask.delayed(_merge)(*level[start : start + _TREE_WIDTH]) for start in starts]
    return level[0]


def _share(summary: Summary | EntryError, per_row: bool) -> Summary | EntryError:
    return summary if isinstance(summary, EntryError) else summary.share(per_row=per_row)


def run_on_dask(job: Pass, matrices: Sequence[Matrix], n_threads: int) -> Summary:
    """Sums are added as a tree. Per-row results would only grow in it, so they come directly."""
    leaves = _leaves(job, matrices, n_threads)
    sums, rows = ([dask.delayed(_share)(leaf, each) for leaf in leaves] for each in (False, True))
    return _succeeded(_merge(*_compute(job.label, [_tree(sums), *rows], leaves)))


def run_then_on_dask(
    job: Pass,
    matrices: Sequence[Matrix],
    n_threads: int,
    use: Callable[[Summary, Any], Any],
    items: Sequence[Any],
) -> list[Any]:
    leaves = _leaves(job, matrices, n_threads)
    shared, summary = constant(use), _tree(leaves)
    results = [dask.delayed(_finish)(shared, summary, item) for item in items]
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
    shared = constant(Pass("", partial(_keep_result, make), row_bytes=8 * n_columns))
    chunks = [
        dask.array.from_delayed(
            dask.delayed(_make_chunk)(shared, bands), (length, n_columns), meta=meta
        )
        for bands, length in zip(as_bands(matrices, edges), np.diff(edges).tolist(), strict=True)
    ]
    return dask.array.concatenate(chunks)
