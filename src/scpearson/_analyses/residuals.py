"""Matrices of residuals, of means and of corrected counts, and the residuals' sums."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special

from .._blocks.counts import Counts
from .._blocks.iteration import Pass, Summary
from .._blocks.matrices import open_matrix
from .._blocks.parts import Block, add_cross, allocate, as_dense, frozen, to_scipy, trimmed
from .._blocks.passes import lazy_rows, run, storing
from .._kernels.compilation import Array
from .._kernels.products import add_product
from .._kernels.residuals import BlockParameters, fill_corrected, fill_residuals
from .._kernels.sparse import SparseRows
from .._models.design import Design, LeastSquares
from .._models.model import Model, means_of
from .moments import residual_moments

MakeBlock = Callable[[Block], Array]


class Layout(NamedTuple):
    """Where the model's genes go in a layer. Its other columns are NaN."""

    columns: Array
    width: int
    dtype: Any

    def spread(self, values: Array, out: Array | None = None) -> Array:
        if out is None and len(self.columns) == self.width:
            return values.astype(self.dtype, copy=False)
        out = np.empty((*values.shape[:-1], self.width), self.dtype) if out is None else out
        out[:] = np.nan
        out[..., self.columns] = values
        return out

    def table(self, statistics: dict[str, Array], index: pd.Index) -> pd.DataFrame:
        """Per-gene values for all genes. Whole numbers stay so unless there is NaN to hold."""
        return pd.DataFrame(statistics, self.columns).reindex(range(self.width)).set_axis(index)


class Residuals(NamedTuple):
    layer: Any
    total: Array  # Σr
    rss: Array
    n_clipped: int


def fill(
    counts: SparseRows, parameters: BlockParameters, out: Array, sums: Array | None = None
) -> int:
    """Write residuals into `out`, add Σr and Σr² to `sums`, and return the number clipped."""
    sums = np.empty((0, 0, 0)) if sums is None else sums[None]
    return fill_residuals(counts, parameters, frozen(np.zeros(len(out), np.int32)), out, sums)


def pearson_block(model: Model, dtype: Any, block: Block) -> Array:
    out = np.empty((block.n_rows, model.n_genes), dtype)
    fill(block.parts[0], model.parameters(block), out)
    return out


def means_block(model: Model, dtype: Any, block: Block) -> Array:
    return means_of(model.parameters(block)).astype(dtype, copy=False)


def response_block(model: Model, dtype: Any, block: Block) -> Array:
    mu = means_of(model.parameters(block))
    return np.where(mu > 0, as_dense(block.parts[0]) - mu, 0).astype(dtype, copy=False)


def deviance_block(model: Model, dtype: Any, block: Block) -> Array:
    """sign(y − μ) √(2 [y ln(y/μ) − (y + 1/φ) ln((1 + φy) / (1 + φμ))]), with no floor or clip.

    y and μ are in molecules: reads over their amplification.
    """
    parameters = model.parameters(block)
    mu, phi = means_of(parameters) / model.amplification, parameters.phi[parameters.phi_row]
    y = np.where(mu > 0, as_dense(block.parts[0]), 0.0).astype(np.float64) / model.amplification
    # With z = φ · step, the second term is (1 + φy) · step · ln(1 + z) / z, which is fine at φ = 0.
    step = (y - mu) / (1 + phi * mu)
    z = phi * step
    log_ratio = np.divide(np.log1p(z), z, out=np.ones_like(z), where=z != 0)
    half = special.rel_entr(y, mu) - (1 + phi * y) * step * log_ratio
    return (np.sign(y - mu) * np.sqrt(2 * np.maximum(half, 0))).astype(dtype, copy=False)


def means_layer(model: Model, n_threads: int, *, lazy: bool) -> Any:
    """All fitted means, as float32. No counts are read."""
    make = partial(means_block, model, np.float32)
    no_counts = [open_matrix(np.empty((len(model.size_factors), 0)), "")]
    if lazy:
        return lazy_rows(make, no_counts, np.empty((0, model.n_genes), np.float32))
    return run(storing("Writing means", make, model.n_genes), no_counts, n_threads)["matrix"]


def _write(model: Model, layout: Layout, block: Block, summary: Summary) -> None:
    out = summary.rows("layer", block.rows, (layout.width,), layout.dtype)
    direct = model.n_genes == layout.width
    values = out if direct else np.empty((block.n_rows, model.n_genes), layout.dtype)
    sums = summary.sums("sums", (2, model.n_genes))
    summary.sums("clipped")[()] += fill(block.parts[0], model.parameters(block), values, sums)
    if not direct:
        layout.spread(values, out)


def _spread(make: MakeBlock, layout: Layout, block: Block) -> Array:
    return layout.spread(make(block))


def _lazy_layer(counts: Counts, make: MakeBlock, layout: Layout, checked: Summary) -> Any:
    meta = np.empty((0, layout.width), layout.dtype)
    return counts.lazy(partial(_spread, make, layout), checked, meta)


def pearson_residuals(
    counts: Counts, model: Model, layout: Layout | None, *, lazy: bool
) -> Residuals:
    """The sums of the residuals and, given a `layout`, their matrix, all in one pass."""
    if layout is None or lazy:
        moments = residual_moments(counts, model, fingerprint=lazy)
        layer = layout and _lazy_layer(
            counts, partial(pearson_block, model, layout.dtype), layout, moments.summary
        )
        total, rss = moments.residuals.sum(axis=1)
        return Residuals(layer, total, np.maximum(rss, 0), moments.n_clipped)
    # Writing in place needs no work space, but blocks must stay short enough to interrupt.
    scratch = model.n_genes // 4 if model.n_genes == layout.width else 8 * model.n_genes
    job = Pass("Writing residuals", partial(_write, model, layout), model.row_bytes + scratch)
    summary = counts.run(job)
    total, rss = summary["sums"]
    return Residuals(summary["layer"], total, rss, int(summary["clipped"]))


def _add_cross(
    make: MakeBlock, design: Design, clip: Array, block: Block, summary: Summary
) -> None:
    values = frozen(make(block))
    cross = summary.sums("cross", (len(design.columns), values.shape[1]))
    squares = summary.sums("squares", values.shape[1:])
    add_cross(design.block(block.rows), values, np.ones(block.n_rows), cross, squares)
    summary.sums("clipped")[()] += np.count_nonzero(np.abs(values) == clip[block.rows, None])


def _regressed_block(
    make: MakeBlock, design: Design, negated: Array, empty: Array, block: Block
) -> Array:
    values = make(block)
    add_product(design.block(block.rows), negated, values)
    values[empty[block.rows]] = 0
    return values


def regressed_residuals(
    counts: Counts,
    model: Model,
    make: MakeBlock,
    design: Design,
    layout: Layout | None,
    *,
    lazy: bool,
) -> Residuals:
    """What least squares on a `design` with an intercept leaves of the float64 `make(block)`."""
    fit = LeastSquares(design, model.size_factors > 0)
    summarise = partial(_add_cross, make, design, model.clip[model.split])
    summary_bytes = 8 * len(design.columns) * model.n_genes
    summary = counts.run(
        Pass("Regressing", summarise, 32 * model.n_genes, summary_bytes), fingerprint=lazy
    )
    rss = np.maximum(summary["squares"] - (fit.coordinates(summary["cross"]) ** 2).sum(axis=0), 0)
    negated = np.ascontiguousarray(-fit.coefficients(summary["cross"]))
    make, layer = partial(_regressed_block, make, design, negated, model.size_factors == 0), None
    if layout is not None and lazy:
        layer = _lazy_layer(counts, make, layout, summary)
    elif layout is not None:
        job = storing("Writing residuals", partial(_spread, make, layout), layout.width)
        layer = counts.without_checks().run(job)["matrix"]
    return Residuals(layer, np.zeros(model.n_genes), rss, int(summary["clipped"]))


def added_rank(model: Model, design: Design) -> int:
    """How many dimensions a regression on `design` takes beyond those that the model has."""
    active = model.size_factors > 0
    fitted = Design.indicators(model.split)
    fitted = fitted if model.design is None else fitted.hstack(model.design)
    spent = 0 if model.rank == 0 else LeastSquares(fitted, active).rank
    return LeastSquares(fitted.hstack(design), active).rank - spent


def default_target(model: Model) -> float:
    """The least of the splits' median depths, each taken on the log scale."""
    medians = [
        np.median(np.log(model.size_factors[cells])) for cells in model.cells_by_split if len(cells)
    ]
    return float(np.exp(min(medians)))


def _correct(model: Model, target: Model, block: Block) -> sparse.csr_matrix:
    buffers = allocate(block.n_rows, block.n_rows * model.n_genes, np.float32)
    fill_corrected(block.parts[0], model.parameters(block), target.parameters(block), *buffers)
    return sparse.csr_matrix(to_scipy(trimmed(*buffers, model.n_genes)))


def _keep_corrected(model: Model, target: Model, block: Block, summary: Summary) -> None:
    summary.keep("corrected", block.rows, _correct(model, target, block))


def corrected_counts(counts: Counts, model: Model, depth: float, *, lazy: bool) -> Any:
    target = model.at_depth(depth)
    if lazy:
        meta = sparse.csr_matrix((0, model.n_genes), dtype=np.float32)
        return counts.lazy(partial(_correct, model, target), counts.run(fingerprint=True), meta)
    job = Pass(
        "Correcting counts", partial(_keep_corrected, model, target), row_bytes=8 * model.n_genes
    )
    return sparse.vstack([piece for _, piece in counts.run(job).pieces("corrected")], format="csr")
