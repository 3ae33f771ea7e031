"""A model whose means come as a matrix, beside the counts."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._blocks.counts import Counts
from .._blocks.iteration import EntryError, Pass, Summary
from .._blocks.parts import Block, as_dense, frozen
from .._blocks.passes import map_columns
from .._kernels.compilation import Array
from .._kernels.counts import LARGEST, in_range, inspect_means
from .._kernels.residuals import BlockParameters
from .design import Design, LeastSquares
from .model import Model, Status


def phi_of(values: Array, kind: str) -> Array:
    """φ from values of `kind` "phi" or "theta"; NaN where they are out of range."""
    with np.errstate(divide="ignore", over="ignore"):
        phi = values if kind == "phi" else 1 / values.astype(np.float64)
    return np.where(in_range(phi) & ((kind == "phi") | (values > 0)), phi, np.nan)


def dispersion_range(kind: str) -> str:
    if kind == "phi":
        return "phi must be finite and at least 0 (0 is Poisson)"
    return "theta must be above 0 (inf is Poisson)"


class Inspection(NamedTuple):
    count_totals: tuple[Array, Array]  # of cells, and of genes
    size_factors: Array  # each cell's total of means
    mean_totals: Array  # per gene
    status: Array  # 1 × genes
    n_observed: Array  # per gene: the cells whose mean is above 0


def _inspect(places: list[str], genes: Array, kind: str, block: Block, summary: Summary) -> None:
    counts, means, *dispersion = block.parts

    def refuse(marked: Array, message: str, place: str) -> NoReturn:
        row, column = np.argwhere(marked)[0]
        raise EntryError(message, place, block.rows.start + row, genes[column])

    totals = summary.rows(("mean", 0), block.rows), summary.sums(("mean", 1), genes.shape)
    if inspect_means(counts, means, *totals, summary.sums("zero means", genes.shape, np.uint32)):
        if (marked := ~in_range(means)).any():
            fault = f"is {means[marked][0]:g}, but means must lie between 0 and {LARGEST:g}"
        else:
            marked, fault = (means == 0) & (as_dense(counts) > 0), "is 0, but the count is not"
        message = (
            f"The mean in {{place}} at cell {{cell}}, gene {{gene}} {fault}. Supply means on the "
            "scale of the counts, and leave out genes that have no fit with `mask=`."
        )
        refuse(marked, message, places[0])
    if dispersion and (marked := np.isnan(phi_of(dispersion[0], kind))).any():
        where = "see {place} at cell {cell}, gene {gene}."
        refuse(marked, f"{dispersion_range(kind)}: {where}", places[1])


def inspect_parameters(counts: Counts, genes: Array, kind: str) -> Inspection:
    """Check and total the counts, and the parameter matrices of `genes`. Other genes get 0."""
    places = [matrix.place for matrix in counts.parameter_matrices]
    job = Pass("Checking means", partial(_inspect, places, genes, kind), row_bytes=4 * len(genes))
    summary = counts.select(genes).run(job, split=np.zeros(counts.n_cells, np.int32))
    mean_totals, n_observed = (
        np.bincount(genes, values, len(counts.columns))
        for values in (summary["mean", 1], counts.n_cells - summary["zero means"])
    )
    status = np.full((1, len(n_observed)), Status.not_fitted, np.int8)
    status[0, genes] = np.where(n_observed[genes] > 0, Status.ok, Status.all_zero)
    count_totals = summary["cell totals"], summary["gene totals"][0, counts.columns]
    return Inspection(count_totals, summary["mean", 0], mean_totals, status, n_observed.astype(int))


def _rank_where_positive(design: Design, _: Array, means: Array) -> Array:
    return design.fit_each(means > 0)[0]


@dataclass(frozen=True, kw_only=True)
class Supplied(Model):
    """Blocks hold the counts, the means and, if it differs from cell to cell, the dispersion.

    A cell's size factor is the total of its means.
    """

    n_observed: Array  # per gene
    mean_totals: Array  # per gene
    kind: str  # of a dispersion per entry: "phi" or "theta"

    PER_GENE = "phi", "status", "n_observed", "mean_totals"

    def stored_arrays(self) -> dict[str, Any]:
        return {}

    def parameters(self, block: Block) -> BlockParameters:
        _, means, *dispersion = block.parts
        parameters = self._with_means(block.rows, means)
        if not dispersion:
            return parameters
        phi = frozen(phi_of(dispersion[0], self.kind))
        return parameters._replace(phi=phi, phi_row=parameters.mean_row)

    def mean_counts(self, observed: Array) -> Array:
        return self.mean_totals / max(self.n_cells, 1)

    def split_design(self, cells: Array) -> Design | None:
        if self.design is not None:
            return self.design.take(cells)
        return Design.intercept(len(cells)) if self.rank == 1 else None

    def df_resid(self, counts: Counts) -> tuple[Array, int]:
        if self.design is None:
            return np.maximum(self.n_observed - (self.rank or 0), 0), self.rank or 0
        full_rank = LeastSquares(self.design, self.size_factors > 0).rank
        rank = np.where(self.n_observed > 0, full_rank, 0)
        partly = np.flatnonzero((self.n_observed > 0) & (self.n_observed < self.n_cells))
        if len(partly):
            source = counts.parameter_matrices[0], counts.genes[partly]
            find = partial(_rank_where_positive, self.design)
            rank[partly] = np.concatenate(
                map_columns("Finding ranks", find, [source], counts.n_threads)
            )
        return self.n_observed - rank, full_rank

    def at_depth(self, depth: float) -> NoReturn:
        raise ValueError("Supplied means do not say how μ depends on depth. Run `scp.pp.fit_nb`.")
