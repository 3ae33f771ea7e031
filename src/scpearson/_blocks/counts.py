"""Counts as the statistics see them: sparse blocks of chosen genes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from .._kernels import counts as checks
from .._kernels.compilation import Array
from .._kernels.products import add_product
from .._kernels.sparse import SparseRows
from .iteration import EntryError, Pass, Summary
from .matrices import Matrix, open_matrix
from .parts import Block, as_dense, as_sparse, frozen, sparse_rows, take, to_scipy
from .passes import add_fingerprints, guarded_rows, run


class CountError(EntryError):
    """The layer above knows where real counts might be, and adds that."""


def _first_entry(rows: SparseRows, marked: Array) -> tuple[int, int, float]:
    """The row, column and value of the first of the marked entries."""
    index = int(np.searchsorted(rows.indptr, marked.argmax(), side="right")) - 1
    entries = np.arange(rows.indptr[index], rows.indptr[index + 1])
    entry = min(entries[marked[entries]], key=lambda each: rows.indices[each])
    return index, int(rows.indices[entry]), float(rows.data[entry])


@dataclass(frozen=True)
class Reader:
    """The part of `Counts` that travels to workers."""

    place: str
    allow_fractional: bool
    advice: str = ""  # replaces the usual way out in the errors about bad entries
    columns: Array | None = None  # of the genes in the matrix, which may hold more
    genes: Array | None = None  # of the genes in the parameter matrices
    ignored: Array | None = None  # marks the cells that are read as empty

    def check(
        self, counts: SparseRows, split: Array, n_splits: int, rows: slice, summary: Summary
    ) -> None:
        split, by_gene = split[rows], summary.sums("gene totals", (n_splits, counts.n_columns))
        by_cell = np.empty((len(split), 3))
        invalid, fractional = checks.add_totals(counts, frozen(split, np.int32), by_cell, by_gene)
        summary.rows("cell totals", rows)[:] = by_cell[:, 0]
        summary.rows("non-zeros and ones", rows, (2,), np.int32)[:] = by_cell[:, 1:]
        if invalid:
            marked, advice = ~checks.in_range(counts.data), "or fix the value."
            if np.isnan(counts.data).any():
                advice += " An outer `concat` of dense files needs `fill_value=0`."
            fault = f"but counts must lie between 0 and {checks.LARGEST:g}"
        elif fractional and not self.allow_fractional:
            marked, fault = counts.data != np.floor(counts.data), "which is not a count"
            advice = (
                "or pass allow_fractional=True if these are estimated counts, not normalised "
                "values."
            )
        else:
            return
        row, column, value = _first_entry(counts, marked)
        advice = self.advice.replace("{", "{{").replace("}", "}}") or (
            f"Point `use=` at raw counts, {advice}"
        )
        message = f"{{place}} holds {value:.8g} at cell {{cell}}, gene {{gene}}, {fault}. {advice}"
        raise CountError(message, self.place, rows.start + row, column)

    def counts_of(self, block: Block) -> SparseRows:
        counts = as_sparse(block.parts[0])
        if self.ignored is None or not (ignored := self.ignored[block.rows]).any():
            return counts
        lengths = np.diff(counts.indptr)
        kept, indptr = np.repeat(~ignored, lengths), np.r_[0, np.cumsum(lengths * ~ignored)]
        return sparse_rows(indptr, counts.indices[kept], counts.data[kept], counts.n_columns)

    def narrow(self, counts: SparseRows, block: Block) -> Block:
        parameters = (as_dense(take(part, self.genes)) for part in block.parts[1:])
        return Block(block.rows, (take(counts, self.columns), *parameters))

    def summarise(
        self,
        inner: Callable[[Block, Summary], None],
        totals_by: tuple[Array, int] | None,
        fingerprint: bool,
        block: Block,
        summary: Summary,
    ) -> None:
        counts = self.counts_of(block)
        if totals_by is not None:
            self.check(counts, *totals_by, block.rows, summary)
        if fingerprint:
            add_fingerprints(block, summary)
        inner(self.narrow(counts, block), summary)

    def make(self, inner: Callable[[Block], Any], block: Block) -> Any:
        return inner(self.narrow(self.counts_of(block), block))


def _nothing(block: Block, summary: Summary) -> None:
    """For a pass that only checks and totals."""


def _add_depths(block: Block, summary: Summary) -> None:
    counts, depths = block.parts[0], summary.rows("depths", block.rows, (1,))
    depths[:] = 0
    add_product(counts, np.ones((counts.n_columns, 1)), depths)


def _keep_cells(cells: Array, block: Block, summary: Summary) -> None:
    counts, own = (
        block.parts[0],
        cells[slice(*np.searchsorted(cells, (block.rows.start, block.rows.stop)))],
    )
    rows = take(counts, np.arange(counts.n_columns), own - block.rows.start)
    summary.keep("cells", block.rows, to_scipy(rows))


@dataclass(frozen=True)
class Counts:
    """A count matrix, with any `parameter_matrices` of the same shape, such as supplied means.

    If there is a `verify`, each pass checks every entry, and hands it the totals of all rows and
    columns. A step of several passes goes on `without_checks` after its first.
    """

    matrix: Matrix
    n_threads: int
    reader: Reader
    parameter_matrices: tuple[Matrix, ...] = ()
    verify: Callable[[Array, Array], None] | None = None

    @property
    def n_cells(self) -> int:
        return self.matrix.shape[0]

    @property
    def columns(self) -> Array:
        """Where the genes are in `matrix`."""
        chosen = self.reader.columns
        return np.arange(self.matrix.shape[1]) if chosen is None else chosen

    @property
    def genes(self) -> Array:
        """Where the genes are among those before any selection, and so in the other matrices."""
        return np.arange(len(self.columns)) if self.reader.genes is None else self.reader.genes

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.matrix, *self.parameter_matrices

    @property
    def in_memory(self) -> bool:
        return all(matrix.in_memory for matrix in self.matrices)

    def select(self, genes: Array) -> "Counts":
        if np.array_equal(genes, np.arange(len(self.columns))):
            return self
        reader = replace(self.reader, columns=self.columns[genes], genes=self.genes[genes])
        return replace(self, reader=reader)

    def ignoring(self, cells: Array) -> "Counts":
        """With the marked cells read as empty."""
        return replace(self, reader=replace(self.reader, ignored=cells)) if cells.any() else self

    def without_checks(self) -> "Counts":
        return replace(self, verify=None)

    def cached(self) -> "Counts":
        """For a step of several passes."""
        return replace(self, matrix=self.matrix.cached())

    def run(
        self, job: Pass | None = None, *, split: Array | None = None, fingerprint: bool = False
    ) -> Summary:
        """Run `job` on blocks of (counts, *parameter matrices).

        With `split`, or with no job, the entries are checked, and the summary has "cell totals"
        and, by split, "gene totals". With `fingerprint` it has what `lazy` needs.
        """
        if split is None and (job is None or self.verify is not None):
            split = np.zeros(self.n_cells, np.int32)
        job = job or Pass("Checking counts", _nothing)
        totals_by = None if split is None else (split, int(split.max()) + 1)
        summarise = partial(self.reader.summarise, job.summarise, totals_by, fingerprint)
        summary = run(replace(job, summarise=summarise), self.matrices, self.n_threads)
        if self.verify is not None:
            self.verify(summary["cell totals"], summary["gene totals"].sum(axis=0))
        return summary

    def depths(self, columns: Array) -> tuple[Array, Summary]:
        """Each cell's total over some columns of the matrix, and the summary of all columns."""
        some = replace(self, reader=replace(self.reader, columns=columns))
        summary = some.run(
            Pass("Reading counts", _add_depths), split=np.zeros(self.n_cells, np.int32)
        )
        return summary["depths"][:, 0], summary

    def of_cells(self, cells: Array) -> "Counts":
        """A copy in memory of some cells, which are in ascending order."""
        pieces = self.run(Pass("Reading counts", partial(_keep_cells, cells))).pieces("cells")
        matrix = open_matrix(sparse.vstack([piece for _, piece in pieces]), self.matrix.place)
        return Counts(matrix, self.n_threads, Reader(matrix.place, allow_fractional=True))

    def lazy(self, make: Callable[[Block], Any], checked: Summary, meta: Any) -> Any:
        """A Dask array of `make(block)` that raises if the counts are no longer those `checked`."""
        return guarded_rows(partial(self.reader.make, make), self.matrices, meta, checked)
