"""A pass: summarise each block of rows, and add the summaries."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from threading import Event, Lock
from typing import Any

import numpy as np

from .._kernels.compilation import Array
from .._settings import settings
from .matrices import Matrix
from .parts import Block, slice_rows
from .resources import active_client, map_threads, progress_bar
from .summary import Summary

_SUMMARY_BUDGET = 2**30  # Threads are left idle rather than let their summaries exceed this.
_LEAST_BYTES_PER_THREAD = 2**20

Window = tuple[Matrix, int]  # a matrix, and the row of the whole at which it starts


class EntryError(ValueError):
    """A bad entry, known by position. `template` has {place}, {cell} and {gene} to fill in."""

    def __init__(self, template: str, place: str, row: int, column: int) -> None:
        super().__init__(template, place, row, column)
        self.template, self.place, self.row, self.column = template, place, row, column


@dataclass(frozen=True)
class Pass:
    """`summarise` must be picklable by reference, since it may run in another process."""

    label: str
    summarise: Callable[[Block, Summary], None]
    row_bytes: int = 0  # the dense work space that one row needs
    summary_bytes: int = 0
    block_bytes: int = field(default_factory=lambda: settings.block_bytes)


def _cut(sizes: Array, n_pieces: int, first: int) -> list[slice]:
    """Ranges of about equal size, given the cumulative `sizes` of the rows from `first` on."""
    inner = np.searchsorted(sizes, np.linspace(sizes[0], sizes[-1], n_pieces + 1)[1:-1])
    edges = sorted({0, *inner.tolist(), len(sizes) - 1})
    return [slice(first + start, first + stop) for start, stop in pairwise(edges)]


def _shifted(rows: slice, by: int) -> slice:
    return slice(rows.start - by, rows.stop - by)


def _stored_sizes(windows: Sequence[Window], rows: slice) -> Array:
    return np.sum([matrix.bytes_before(_shifted(rows, at)) for matrix, at in windows], axis=0)


def iterate_blocks(windows: Sequence[Window], rows: slice, job: Pass) -> Iterator[Block]:
    """Read `rows` in stretches of the block size, and cut those where work space demands it."""
    sizes = _stored_sizes(windows, rows)
    for stretch in _cut(sizes, int(sizes[-1] - sizes[0]) // job.block_bytes + 1, rows.start):
        parts = [matrix.read(_shifted(stretch, at)) for matrix, at in windows]
        length = stretch.stop - stretch.start
        n_blocks = min(length * job.row_bytes // job.block_bytes + 1, length)
        for start, stop in pairwise(length * index // n_blocks for index in range(n_blocks + 1)):
            block = tuple(slice_rows(part, slice(start, stop)) for part in parts)
            yield Block(slice(stretch.start + start, stretch.start + stop), block)


def on_dask(matrices: Sequence[Matrix]) -> bool:
    """Dask arrays always are. Files are if there is a cluster, whose workers then open them."""
    if all(matrix.in_memory for matrix in matrices):
        return False
    return any(hasattr(matrix, "bands") for matrix in matrices) or active_client() is not None


def _run_on_threads(job: Pass, matrices: Sequence[Matrix], n_threads: int) -> Summary:
    """Each thread takes one range of rows, so that the order of every sum is reproducible."""
    everything = slice(0, matrices[0].shape[0])
    windows = [(matrix, 0) for matrix in matrices]
    costs = _stored_sizes(windows, everything) + np.arange(everything.stop + 1) * job.row_bytes
    n_threads = min(
        n_threads,
        int(costs[-1]) // min(job.block_bytes, _LEAST_BYTES_PER_THREAD) + 1,
        _SUMMARY_BUDGET // max(job.summary_bytes, 1) + 1,
    )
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
        summaries = map_threads(summarise_range, _cut(costs, n_threads, 0), n_threads, stopped.set)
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
    if on_dask(matrices):
        from .cluster import run_then_on_dask

        return run_then_on_dask(job, matrices, n_threads, use, items)
    summary = _run_on_threads(job, matrices, n_threads)

    def apply(item: Any) -> Any:
        result = use(summary, item)
        bar.update()
        return result

    with progress_bar(job.label, len(items), "blocks") as bar:
        return map_threads(apply, items, n_threads)


def run(job: Pass, matrices: Sequence[Matrix], n_threads: int) -> Summary:
    """Summarise matrices that have the same rows."""
    if on_dask(matrices):
        from .cluster import run_on_dask

        return run_on_dask(job, matrices, n_threads)
    return _run_on_threads(job, matrices, n_threads)


def _store(make: Callable[[Block], Array], block: Block, summary: Summary) -> None:
    values = make(block)
    summary.rows("matrix", block.rows, values.shape[1:], values.dtype)[:] = values


def storing(label: str, make: Callable[[Block], Array], width: int) -> Pass:
    """A pass whose summary's "matrix" is `make(block)` for all rows."""
    return Pass(label, partial(_store, make), row_bytes=32 * width)


def choose_lazy(lazy: bool | None, in_memory: bool) -> bool:
    """Whether to return a Dask array: by default, if the input is not in memory."""
    lazy = not in_memory if lazy is None else lazy
    if lazy and find_spec("dask") is None:
        raise ImportError(
            "A lazy layer needs Dask: install scpearson with its `dask` extra, or pass lazy=False."
        )
    return lazy


def lazy_rows(make: Callable[[Block], Any], matrices: Sequence[Matrix], meta: Any) -> Any:
    """A Dask array of `make(block)`, in equal chunks, with the type and width of `meta`."""
    from .cluster import stack_lazily

    return stack_lazily(make, matrices, meta)
