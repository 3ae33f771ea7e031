"""What a pass is: the blocks in which it sees a range of rows, and the summary that it leaves."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from math import prod
from typing import Any, Self

import numpy as np

from .._kernels.compilation import Array
from .._settings import settings
from .matrices import Matrix, cut
from .parts import Block, slice_rows

Window = tuple[Matrix, int]  # a matrix, and the row of the whole at which it starts


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Starting on a cache line, so that no short row straddles two."""
    size = prod(shape) * dtype.itemsize
    buffer = np.zeros(size + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


class Summary:
    """Named sums and maxima over blocks, and named per-row results.

    A function that summarises a block asks for its arrays and adds to them in place. They are
    made on first use, so a worker pays only for the splits that it meets. A *piece* is the share of
    a per-row result that covers one range of rows.
    """

    def __init__(self, span: slice, lock: AbstractContextManager[Any] | None = None) -> None:
        self._span, self._lock = span, lock or nullcontext()
        self._sums: dict[Hashable, Array] = {}
        self._peaks: dict[Hashable, Array] = {}
        self._pieces: dict[Hashable, dict[int, Any]] = {}

    def fork(self) -> "Summary":
        """A summary for another thread: with sums of its own, and our per-row results."""
        other = Summary(self._span, self._lock)
        other._pieces = self._pieces
        return other

    def sums_and_rows(self) -> tuple["Summary", "Summary"]:
        """All but the per-row results, and those alone."""
        sums = Summary(self._span)
        sums._sums, sums._peaks = self._sums, self._peaks
        return sums, self.fork()

    def sums(self, key: Hashable, shape: tuple[int, ...] = (), dtype: Any = np.float64) -> Array:
        if key not in self._sums:
            self._sums[key] = _aligned_zeros(shape, np.dtype(dtype))
        return self._sums[key]

    def pop(self, key: Hashable, shape: tuple[int, ...]) -> Array:
        """Hand a sum over, so that its memory is freed once it has been used."""
        return self._sums.pop(key) if key in self._sums else np.zeros(shape)

    def peaks(self, key: Hashable, shape: tuple[int, ...]) -> Array:
        if key not in self._peaks:
            self._peaks[key] = np.full(shape, -np.inf)
        return self._peaks[key]

    def rows(
        self, key: Hashable, rows: slice, shape: tuple[int, ...] = (), dtype: Any = np.float64
    ) -> Array:
        """The `rows` of a per-row result, to be filled."""
        first, pieces = self._span.start, self._pieces.setdefault(key, {})
        if first not in pieces:
            with self._lock:
                if first not in pieces:
                    pieces[first] = np.empty((self._span.stop - first, *shape), dtype)
        return pieces[first][rows.start - first : rows.stop - first]

    def keep(self, key: Hashable, rows: slice, piece: Any) -> None:
        """Keep a per-row result whose size is not known beforehand."""
        self._pieces.setdefault(key, {})[rows.start] = piece

    def pieces(self, key: Hashable) -> list[tuple[int, Any]]:
        """The first row and the value of each piece, in order."""
        return sorted(self._pieces[key].items())

    def _joined(self, pieces: dict[int, Array]) -> Array:
        """Each piece is freed once it is copied, so that a layer is never held twice."""
        first = min(pieces)
        if len(pieces) > 1:
            shape = sum(map(len, pieces.values())), *pieces[first].shape[1:]
            whole = np.empty(shape, pieces[first].dtype)
            for start in list(pieces):
                piece = pieces.pop(start)
                whole[start - first :][: len(piece)] = piece
            pieces[first] = whole
        return pieces[first]

    def __getitem__(self, key: Hashable) -> Array:
        if key in self._pieces:
            return self._joined(self._pieces[key])
        return self._sums[key] if key in self._sums else self._peaks[key]

    def absorb(self, other: "Summary", *, reuse: bool) -> Self:
        """Add `other`. With `reuse` its arrays may be taken over and changed."""
        for ours, theirs, combine in (
            (self._sums, other._sums, np.add),
            (self._peaks, other._peaks, np.maximum),
        ):
            for key, array in theirs.items():
                if key in ours:
                    combine(ours[key], array, out=ours[key])
                else:
                    ours[key] = array if reuse else array.copy()
        for key, pieces in other._pieces.items():
            self._pieces.setdefault(key, {}).update(pieces)
        return self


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


def _shifted(rows: slice, by: int) -> slice:
    return slice(rows.start - by, rows.stop - by)


def stored_sizes(windows: Sequence[Window], rows: slice) -> Array:
    return np.sum([matrix.bytes_before(_shifted(rows, at)) for matrix, at in windows], axis=0)


def reads(windows: Sequence[Window], rows: slice, size: int) -> list[slice]:
    sizes, multiple = stored_sizes(windows, rows), max(each.rows_per_read for each, _ in windows)
    return cut(sizes, int(sizes[-1] - sizes[0]) // size + 1, rows.start, multiple)


def iterate_blocks(windows: Sequence[Window], rows: slice, job: Pass) -> Iterator[Block]:
    """Read about a block's size at a time, and cut that further where work space demands it."""
    for read in reads(windows, rows, job.block_bytes):
        parts = [matrix.read(_shifted(read, at)) for matrix, at in windows]
        sizes = stored_sizes(windows, read)
        length, size = read.stop - read.start, int(sizes[-1] - sizes[0])
        n_blocks = min(max(length * job.row_bytes, size // 2) // job.block_bytes + 1, length)
        for start, stop in pairwise(length * index // n_blocks for index in range(n_blocks + 1)):
            block = tuple(slice_rows(part, slice(start, stop)) for part in parts)
            yield Block(slice(read.start + start, read.start + stop), block)
