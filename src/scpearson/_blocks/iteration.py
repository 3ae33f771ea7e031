"""What a pass is, and the blocks in which it sees a range of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from .._kernels.compilation import Array
from .._settings import settings
from .matrices import Matrix, cut
from .parts import Block, slice_rows
from .summary import Summary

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


def _shifted(rows: slice, by: int) -> slice:
    return slice(rows.start - by, rows.stop - by)


def stored_sizes(windows: Sequence[Window], rows: slice) -> Array:
    return np.sum([matrix.bytes_before(_shifted(rows, at)) for matrix, at in windows], axis=0)


def _reads(windows: Sequence[Window], rows: slice, size: int) -> list[slice]:
    sizes, multiple = stored_sizes(windows, rows), max(each.rows_per_read for each, _ in windows)
    return cut(sizes, int(sizes[-1] - sizes[0]) // size + 1, rows.start, multiple)


def iterate_blocks(windows: Sequence[Window], rows: slice, job: Pass) -> Iterator[Block]:
    """Read about a block's size at a time, and cut that further where work space demands it."""
    for read in _reads(windows, rows, job.block_bytes):
        parts = [matrix.read(_shifted(read, at)) for matrix, at in windows]
        sizes = stored_sizes(windows, read)
        length, size = read.stop - read.start, int(sizes[-1] - sizes[0])
        n_blocks = min(max(length * job.row_bytes, size // 2) // job.block_bytes + 1, length)
        for start, stop in pairwise(length * index // n_blocks for index in range(n_blocks + 1)):
            block = tuple(slice_rows(part, slice(start, stop)) for part in parts)
            yield Block(slice(read.start + start, read.start + stop), block)
