"""Counts as the statistics see them: sparse blocks of chosen genes, checked on the first pass."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from .._kernels import counts as kernels
from .._kernels.compilation import Array
from .._kernels.sparse import SparseRows
from .fingerprints import add_fingerprints, guarded_rows
from .matrices import Matrix
from .parts import Block, as_dense, as_sparse, frozen, take
from .passes import EntryError, Pass, run
from .summary import Summary


class CountError(EntryError):
    """The layer above knows where real counts might be, and adds that."""


def first_entry(rows: SparseRows, marked: Array) -> tuple[int, int, float]:
    """The row, column and value of the first of the marked entries."""
    index = int(np.searchsorted(rows.indptr, marked.argmax(), side="right")) - 1
    entries = np.arange(rows.indptr[index], rows.indptr[index + 1])
    entry = min(entries[marked[entries]], key=lambda each: rows.indices[each])
    return index, int(rows.indices[entry]), float(rows.data[entry])


@dataclass(frozen=True)
class _Reader:
    """The part of `Counts` that travels to workers."""

    place: str
    allow_fractional: bool
    advice: str
    columns: Array | None = None  # of the genes in the matrix, which may hold more
    genes: Array | None = None  # of the genes in the parameter_matrices

    def check(self, counts: SparseRows, first_row: int) -> None:
        invalid, fractional = kernels.count_faults(counts.data)
        if invalid:
            sound = (counts.data >= 0) & (counts.data <= np.float32(kernels.LARGEST))
            row, column, value = first_entry(counts, ~sound)
            message = (
                f"{{place}} holds {value:g} at cell {{cell}}, gene {{gene}}, but counts must lie "
                f"between 0 and {kernels.LARGEST:g}. "
            ) + (self.advice or "Point `use=` at raw counts, or mend the entry.")
            raise CountError(message, self.place, first_row + row, column)
        if fractional and not self.allow_fractional:
            row, column, value = first_entry(counts, counts.data != np.floor(counts.data))
            advice = self.advice or (
                "Point `use=` at raw counts, or pass allow_fractional=True if these are estimated "
                "counts, not normalised values."
            )
            entry = f"{{place}} holds {value:.8g} at cell {{cell}}, gene {{gene}}"
            message = f"{entry}, which is not a count. {advice}"
            raise CountError(message, self.place, first_row + row, column)

    def narrow(self, counts: SparseRows, block: Block) -> Block:
        parameter_matrices = (as_dense(take(part, self.genes)) for part in block.parts[1:])
        return Block(block.rows, (take(counts, self.columns), *parameter_matrices))

    def summarise(
        self,
        inner: Callable[[Block, Summary], None],
        totals_by: tuple[Array, int] | None,
        fingerprint: bool,
        block: Block,
        summary: Summary,
    ) -> None:
        counts = as_sparse(block.parts[0])
        if totals_by is not None:
            split, n_splits = totals_by
            self.check(counts, block.rows.start)
            gene_totals = summary.sums("gene totals", (n_splits, counts.n_columns))
            cell_totals = summary.rows("cell totals", block.rows)
            kernels.add_totals(
                counts, frozen(split[block.rows], np.int32), cell_totals, gene_totals
            )
        if fingerprint:
            add_fingerprints(Block(block.rows, (counts, *block.parts[1:])), summary)
        inner(self.narrow(counts, block), summary)

    def make(self, inner: Callable[[Block], Any], block: Block) -> Any:
        return inner(self.narrow(as_sparse(block.parts[0]), block))


def _nothing(block: Block, summary: Summary) -> None:
    """For a pass that only checks and totals."""


@dataclass
class _Audit:
    verify: Callable[[Array, Array], None] | None
    done: bool = False


@dataclass(frozen=True)
class Counts:
    """A count matrix, with any `parameter_matrices` of the same shape, such as supplied means.

    The first pass over it, or over a selection from it, checks every entry, and hands the totals
    of all its rows and columns to `verify`.
    """

    matrix: Matrix
    n_threads: int
    _reader: _Reader
    parameter_matrices: tuple[Matrix, ...] = ()
    _audit: _Audit = field(default_factory=lambda: _Audit(None))

    @classmethod
    def of(
        cls,
        matrix: Matrix,
        n_threads: int,
        *,
        allow_fractional: bool,
        columns: Array | None = None,
        parameter_matrices: tuple[Matrix, ...] = (),
        verify: Callable[[Array, Array], None] | None = None,
        advice: str = "",
    ) -> "Counts":
        """`advice` replaces the usual way out in the errors about bad entries."""
        reader = _Reader(matrix.place, allow_fractional, advice, columns)
        return cls(matrix, n_threads, reader, parameter_matrices, _Audit(verify))

    @property
    def allows_fractional(self) -> bool:
        return bool(self._reader.allow_fractional)

    @property
    def n_cells(self) -> int:
        return self.matrix.shape[0]

    @property
    def columns(self) -> Array:
        """Where the genes are in `matrix`."""
        chosen = self._reader.columns
        return np.arange(self.matrix.shape[1]) if chosen is None else chosen

    @property
    def genes(self) -> Array:
        """Where the genes are among those before any selection, and so in the other matrices."""
        return np.arange(len(self.columns)) if self._reader.genes is None else self._reader.genes

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.matrix, *self.parameter_matrices

    @property
    def in_memory(self) -> bool:
        return all(matrix.in_memory for matrix in self.matrices)

    def select(self, genes: Array) -> "Counts":
        if np.array_equal(genes, np.arange(len(self.columns))):
            return self
        reader = replace(self._reader, columns=self.columns[genes], genes=self.genes[genes])
        return replace(self, _reader=reader)

    def run(
        self, job: Pass | None = None, *, split: Array | None = None, fingerprint: bool = False
    ) -> Summary:
        """Run `job` on blocks of (counts, *parameter_matrices).

        With `split` the summary has "cell totals" and, by split, "gene totals". With
        `fingerprint` it has what `lazy` needs.
        """
        job = job or Pass("Checking counts", _nothing)
        if split is None and not self._audit.done:
            split = np.zeros(self.n_cells, np.int32)
        totals_by = None if split is None else (split, int(split.max()) + 1)
        summarise = partial(self._reader.summarise, job.summarise, totals_by, fingerprint)
        summary = run(replace(job, summarise=summarise), self.matrices, self.n_threads)
        if not self._audit.done and self._audit.verify is not None:
            self._audit.verify(summary["cell totals"], summary["gene totals"].sum(axis=0))
        self._audit.done = True
        return summary

    def lazy(self, make: Callable[[Block], Any], checked: Summary, meta: Any) -> Any:
        """A Dask array of `make(block)` that raises if the counts are no longer those `checked`."""
        return guarded_rows(partial(self._reader.make, make), self.matrices, meta, checked)
