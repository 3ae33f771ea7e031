"""A pass: summarise each block of rows, and add the summaries."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from threading import Event, Lock
from typing import Any

import numpy as np

from .._kernels.compilation import Array
from .files import load_filters
from .iteration import EntryError, Pass, Window, iterate_blocks, stored_sizes
from .matrices import DaskMatrix, Matrix, cut
from .parts import Block
from .resources import active_client, map_threads, map_with_bar, progress_bar, require_dask
from .store import local_copy
from .summary import Summary

__all__ = [
    "EntryError",
    "Pass",
    "choose_lazy",
    "keeping_copies",
    "lazy_rows",
    "run",
    "run_then",
    "storing",
]

_SUMMARY_BUDGET = 2**30  # Threads are left idle rather than let their summaries exceed this.
_LEAST_BYTES_PER_THREAD = 2**20


class _Copies(ExitStack):
    """The compact copies of slow matrices. No matrix refers to its copy, so none outlives this."""

    def __init__(self) -> None:
        super().__init__()
        self.made: dict[Matrix, Matrix] = {}

    def of(self, matrix: Matrix, make: Callable[[Matrix], AbstractContextManager[Any]]) -> Matrix:
        if matrix not in self.made:
            self.made[matrix] = self.enter_context(make(matrix))
        return self.made[matrix]


_copies: ContextVar[_Copies] = ContextVar("copies")


@contextmanager
def keeping_copies() -> Iterator[_Copies]:
    """The passes within share their copies of slow matrices, until the outermost `with` ends."""
    if (outer := _copies.get(None)) is not None:
        yield outer
        return
    with _Copies() as copies:
        copies.callback(_copies.reset, _copies.set(copies))
        yield copies


@contextmanager
def _readable(matrices: Sequence[Matrix], n_threads: int) -> Iterator[tuple[list[Matrix], Any]]:
    """What a pass should read for each matrix, and the client of the cluster that should run it."""
    outside = [matrix for matrix in matrices if not matrix.in_memory]
    client = active_client() if outside and all(each.is_portable for each in outside) else None
    if client and "hdf5plugin" in sys.modules:
        client.run(load_filters)

    def check_files() -> None:
        for matrix in outside:
            for stamp in matrix.stamps:
                stamp.check(by_path=client is not None)

    def source(matrix: Matrix) -> Matrix:
        if client and matrix.is_reused:
            from .chunks import cluster_copy

            return copies.of(matrix, partial(cluster_copy, client=client))
        if not client and (matrix.is_reused or matrix.by_column):
            return copies.of(matrix, partial(local_copy, n_threads=n_threads))
        return matrix

    with keeping_copies() as copies:
        check_files()
        try:
            yield [source(matrix) for matrix in matrices], client
        finally:  # A changed file is also the true cause of whatever else went wrong.
            check_files()


def _has_dask_array(matrices: Sequence[Matrix]) -> bool:
    return any(isinstance(matrix, DaskMatrix) for matrix in matrices)


def _thread_ranges(job: Pass, windows: list[Window], rows: slice, n_threads: int) -> list[slice]:
    costs = stored_sizes(windows, rows) + np.arange(rows.stop + 1) * job.row_bytes
    n_threads = min(
        n_threads,
        int(costs[-1]) // min(job.block_bytes, _LEAST_BYTES_PER_THREAD) + 1,
        _SUMMARY_BUDGET // max(job.summary_bytes, 1) + 1,
    )
    return cut(costs, n_threads)


def _run_on_threads(job: Pass, matrices: Sequence[Matrix], n_threads: int) -> Summary:
    """Each thread takes one range of rows, so that the order of every sum is reproducible."""
    everything = slice(0, matrices[0].shape[0])
    windows = [(matrix, 0) for matrix in matrices]
    ranges = _thread_ranges(job, windows, everything, n_threads)
    total, stopped = Summary(everything, Lock()), Event()

    def summarise_range(rows: slice) -> Summary:
        summary = total.fork()
        for block in iterate_blocks(windows, rows, job):
            if stopped.is_set():
                break
            job.summarise(block, summary)
            bar.update(block.n_rows)
        return summary

    with progress_bar(job.label, everything.stop) as bar:
        summaries = map_threads(summarise_range, ranges, len(ranges), stopped.set)
    while summaries:
        total.absorb(summaries.pop(), reuse=True)
    return total


def run_then(
    job: Pass,
    matrices: Sequence[Matrix],
    n_threads: int,
    use: Callable[[Summary, Any], Any],
    items: Sequence[Any],
) -> list[Any]:
    """Run a pass, then call `use(summary, item)` for each item, where the summary lies."""
    with _readable(matrices, n_threads) as (sources, client):
        if client or _has_dask_array(sources):
            from .cluster import run_then_on_dask

            return run_then_on_dask(job, sources, client, n_threads, use, items)
        summary = _run_on_threads(job, sources, n_threads)
    return map_with_bar(job.label, partial(use, summary), items, n_threads)


def run(job: Pass, matrices: Sequence[Matrix], n_threads: int) -> Summary:
    """Summarise matrices that have the same rows."""
    with _readable(matrices, n_threads) as (sources, client):
        if client or _has_dask_array(sources):
            from .cluster import run_on_dask

            return run_on_dask(job, sources, client, n_threads)
        return _run_on_threads(job, sources, n_threads)


def _store(make: Callable[[Block], Array], block: Block, summary: Summary) -> None:
    values = make(block)
    summary.rows("matrix", block.rows, values.shape[1:], values.dtype)[:] = values


def storing(label: str, make: Callable[[Block], Array], width: int) -> Pass:
    """A pass whose summary's "matrix" is `make(block)` for all rows."""
    return Pass(label, partial(_store, make), row_bytes=32 * width)


def choose_lazy(lazy: bool | None, in_memory: bool) -> bool:
    """Whether to return a Dask array: by default, if the input is not in memory."""
    lazy = not in_memory if lazy is None else lazy
    if lazy:
        require_dask()
    return lazy


def lazy_rows(make: Callable[[Block], Any], matrices: Sequence[Matrix], meta: Any) -> Any:
    """A Dask array of `make(block)`, in equal chunks, with the type and width of `meta`."""
    from .cluster import stack_lazily

    return stack_lazily(make, matrices, meta)
