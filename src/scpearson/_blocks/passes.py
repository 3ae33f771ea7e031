"""Running a pass: on threads or on Dask, at once or as a lazy layer, by rows or by columns."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from threading import Event, Lock
from typing import Any

import numpy as np

from .._kernels import sparse as kernels
from .._kernels.compilation import Array
from .._kernels.products import add_product
from .._settings import settings
from .files import load_filters
from .iteration import Pass, Summary, Window, iterate_blocks, stored_sizes
from .matrices import DaskMatrix, Matrix, cut
from .parts import Block, as_sparse, frozen, take, transposed
from .resources import active_client, map_threads, map_with_bar, progress_bar, require_dask
from .store import local_copy

_SUMMARY_BUDGET = 2**30  # Threads are left idle rather than let their summaries exceed this.
_LEAST_BYTES_PER_THREAD = 2**20
# The store grows with the cells, as per-cell results do. That keeps the number of passes fixed.
_STORE_BLOCKS, _STORE_BYTES_PER_ROW = 16, 400
_LEAST_TASKS = 16


# The compact copies of slow matrices, and what ends them.
_copies: ContextVar[tuple[dict[Matrix, Matrix], ExitStack]] = ContextVar("copies")


@contextmanager
def keeping_copies() -> Iterator[tuple[dict[Matrix, Matrix], ExitStack]]:
    """The passes within share their copies of slow matrices, until the outermost `with` ends."""
    with ExitStack() as stack:
        if _copies.get(None) is None:
            stack.callback(_copies.reset, _copies.set(({}, stack)))
        yield _copies.get()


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
        if matrix not in copies and client and matrix.is_reused:
            from .cluster import cluster_copy

            copies[matrix] = stack.enter_context(cluster_copy(matrix, client))
        if matrix not in copies and not client and (matrix.is_reused or matrix.by_column):
            copies[matrix] = stack.enter_context(local_copy(matrix, n_threads))
        return copies.get(matrix, matrix)

    with keeping_copies() as (copies, stack):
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


def _fingerprints(block: Block) -> Array:
    """A number for each row of each part, which changes when a value changes or moves."""
    prints = np.zeros((len(block.parts), block.n_rows, 1))
    for part, own in zip(map(as_sparse, block.parts), prints, strict=True):
        if not (finite := np.isfinite(part.data)).all():
            part = part._replace(data=frozen(np.where(finite, part.data, -np.pi)))
        weights = np.random.default_rng(0).integers(1, 2**20, (part.n_columns, 1))
        add_product(part, weights.astype(float), own)
    return prints[..., 0].T


def add_fingerprints(block: Block, summary: Summary) -> None:
    summary.rows("fingerprints", block.rows, (len(block.parts),))[:] = _fingerprints(block)


def _if_unchanged(
    make: Callable[[Block], Any], places: list[str], prints: Array, block: Block
) -> Any:
    same = np.isclose(_fingerprints(block), prints[block.rows], rtol=1e-13, atol=0).all(axis=0)
    if not same.all():
        raise ValueError(
            f"The values in {places[same.argmin()]} have changed since this lazy layer was made. "
            "Fit the model and make the layer again."
        )
    return make(block)


def guarded_rows(
    make: Callable[[Block], Any], matrices: Sequence[Matrix], meta: Any, seen: Summary
) -> Any:
    """As `lazy_rows`, but it raises unless the matrices are as `add_fingerprints` has `seen`."""
    places = [matrix.place for matrix in matrices]
    return lazy_rows(partial(_if_unchanged, make, places, seen["fingerprints"]), matrices, meta)


def _gather(columns: Sequence[Array], block: Block, summary: Summary) -> None:
    for index, part in enumerate(block.parts):
        summary.keep(index, block.rows, transposed(take(part, columns[index])))


def _apply(
    function: Callable[..., Any],
    stored: Array,
    n_matrices: int,
    n_rows: int,
    store: Summary,
    run: range,
) -> Any:
    chosen, first = stored[run.start : run.stop], run.start
    arrays = np.zeros((n_matrices, len(chosen), n_rows))
    for index, array in enumerate(arrays):
        for start, piece in store.pieces(index):
            if isinstance(piece, kernels.SparseRows):
                kernels.expand(piece, first, array[:, start : start + piece.n_columns])
            else:
                array[:, start : start + piece.shape[1]] = piece[first : first + len(chosen)]
    return function(chosen, *arrays)


def map_columns(
    label: str,
    function: Callable[..., Any],
    sources: Sequence[tuple[Matrix, Array]],
    n_threads: int,
    entries: Array | None = None,
    n_parts: int = 1,
) -> list[Any]:
    """Call `function(positions, *arrays)` on runs of columns, each array columns × rows.

    `sources` pairs each matrix with the columns wanted from it, and `positions` index those.
    `entries` is the number of stored values in each column, where that is known. If `function`
    works on `n_parts` sets of rows in turn, runs get longer, so that each turn is worth its call.
    """
    matrices = [matrix for matrix, _ in sources]
    n_rows, n_columns = matrices[0].shape[0], len(sources[0][1])
    sizes = np.full(n_columns, n_rows) if entries is None else entries
    sizes = np.cumsum(sizes * sum(4 + matrix.itemsize for matrix in matrices))
    budget = max(_STORE_BLOCKS * settings.block_bytes, _STORE_BYTES_PER_ROW * n_rows)
    run_bytes = settings.block_bytes * (n_parts + 3) // 16
    step = min(run_bytes // (8 * n_rows), max(n_columns // _LEAST_TASKS, 64)) + 1
    results = []
    with progress_bar(label, n_columns, "genes") as bar:
        for stored in np.split(np.arange(n_columns), np.flatnonzero(np.diff(sizes // budget)) + 1):
            job = Pass(label, partial(_gather, [columns[stored] for _, columns in sources]))
            use = partial(_apply, function, stored, len(matrices), n_rows)
            runs = [range(at, at + step) for at in range(0, len(stored), step)]
            results += run_then(job, matrices, n_threads, use, runs)
            bar.update(len(stored))
    return results
