"""A model whose means come as a matrix, beside the counts."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .._blocks.parts import Block, as_dense
from .._blocks.passes import EntryError
from .._blocks.summary import Summary
from .._kernels.compilation import Array
from .._kernels.counts import LARGEST
from .._kernels.means import inspect_means
from .._kernels.residuals import BlockParameters
from .model import Model, Status


def phi_of(values: Array, kind: str) -> Array:
    """φ from values of `kind` "phi" or "theta"; NaN where they are out of range."""
    with np.errstate(divide="ignore", over="ignore"):
        phi = values if kind == "phi" else 1 / values.astype(np.float64)
    return np.where((phi >= 0) & (phi <= LARGEST) & ((kind == "phi") | (values > 0)), phi, np.nan)


def dispersion_range(kind: str) -> str:
    if kind == "phi":
        return "phi must be finite and at least 0 (0 is Poisson)"
    return "theta must be above 0 (inf is Poisson)"


@dataclass(frozen=True, kw_only=True)
class Supplied(Model):
    """Blocks hold the counts, the means and, if it differs from cell to cell, the dispersion."""

    genes: Array  # their positions in those matrices, to name a bad entry
    mean_place: str
    dispersion_place: str = ""
    kind: str = "phi"

    def select(self, genes: Array) -> Self:
        return replace(super().select(genes), genes=self.genes[genes])

    def _error(self, marked: Array, message: str, place: str, block: Block) -> EntryError:
        row, column = np.argwhere(marked)[0]
        return EntryError(message, place, block.rows.start + row, self.genes[column])

    def expected(self, block: Block, summary: Summary | None = None) -> BlockParameters:
        counts, means, *dispersion = block.parts
        summary = summary or Summary(block.rows)
        totals = summary.rows("mean totals", block.rows)
        zeros = summary.sums("zero means", (self.n_genes,), np.uint32)
        if inspect_means(counts, means, totals, zeros):
            marked = ~((means >= 0) & (means <= np.float32(LARGEST)))
            fault = (
                f"is {means[marked][0]:g}, but means must lie between 0 and {LARGEST:g}"
                if marked.any()
                else ""
            )
            if not fault:
                marked, fault = (means == 0) & (as_dense(counts) > 0), "is 0, but the count is not"
            message = (
                f"The mean in {{place}} at cell {{cell}}, gene {{gene}} {fault}. Supply means on "
                "the scale of the counts, and leave out genes that have no fit with `mask=`."
            )
            raise self._error(marked, message, self.mean_place, block)
        phi = phi_of(dispersion[0], self.kind) if dispersion else None
        if phi is not None and np.isnan(phi).any():
            message = (
                f"{dispersion_range(self.kind)}: see {{place}} at cell {{cell}}, gene {{gene}}."
            )
            raise self._error(np.isnan(phi), message, self.dispersion_place, block)
        cells = np.arange(block.n_rows)
        return self._expected(self.split[block.rows], np.ones(block.n_rows), means, cells, phi)

    def informed(self, summary: Summary) -> Self:
        """With the empty cells and the all-zero genes that a pass has found."""
        size = summary["mean totals"]
        status = np.where(summary["zero means"] == len(size), Status.all_zero, Status.ok)
        return replace(self, size_factors=size, status=status[None].astype(np.int8))
