"""The exception to row blocks: work that needs all the cells of a gene at once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._kernels import sparse as kernels
from .._kernels.compilation import Array
from .._settings import settings
from .matrices import Matrix
from .parts import Block, take, transposed
from .passes import Pass, run_then
from .resources import progress_bar
from .summary import Summary

# The store grows with the cells, as per-cell results do. That keeps the number of passes fixed.
_STORE_BLOCKS, _STORE_BYTES_PER_ROW = 16, 400
_LEAST_TASKS = 16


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
