"""Matrices of residuals and means, and the residuals' sums."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from .._blocks.counts import Counts
from .._blocks.matrices import open_matrix
from .._blocks.parts import Block, as_dense, frozen
from .._blocks.passes import Pass, lazy_rows, run, storing
from .._blocks.summary import Summary
from .._kernels import residuals as kernels
from .._kernels.compilation import Array
from .._models.model import Model, Regression, means_of
from .._models.supplied import Supplied
from .moments import residual_moments

_NO_SUMS = np.empty((0, 0, 0))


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
    rss: Array
    mean: Array
    clipped_fraction: float
    model: Model  # Supplied means are known only once they have been read.
    summary: Summary


def pearson_block(model: Model, dtype: Any, block: Block) -> Array:
    out = np.empty((block.n_rows, model.n_genes), dtype)
    group = frozen(np.zeros(block.n_rows, np.int32))
    kernels.fill_residuals(block.parts[0], model.expected(block), group, out, _NO_SUMS)
    return out


def means_block(model: Model, dtype: Any, block: Block) -> Array:
    return means_of(model.expected(block)).astype(dtype, copy=False)


def response_block(model: Model, dtype: Any, block: Block) -> Array:
    mu = means_of(model.expected(block))
    return np.where(mu > 0, as_dense(block.parts[0]) - mu, 0).astype(dtype, copy=False)


def deviance_block(model: Model, dtype: Any, block: Block) -> Array:
    """sign(y − μ) √(2 [y ln(y/μ) − (y + 1/φ) ln((1 + φy) / (1 + φμ))]), with no floor or clip."""
    expected = model.expected(block)
    mu, phi = means_of(expected), expected.phi[expected.phi_row]
    y = np.where(mu > 0, as_dense(block.parts[0]), 0.0).astype(np.float64)
    # With z = φ · step, the second term is (1 + φy) · step · ln(1 + z) / z, which is fine at φ = 0.
    step = (y - mu) / (1 + phi * mu)
    z = phi * step
    log_ratio = np.divide(np.log1p(z), z, out=np.ones_like(z), where=z != 0)
    half = special.rel_entr(y, mu) - (1 + phi * y) * step * log_ratio
    return (np.sign(y - mu) * np.sqrt(2 * np.maximum(half, 0))).astype(dtype, copy=False)


def means_layer(model: Regression, n_threads: int, *, lazy: bool) -> Any:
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
    group = frozen(np.zeros(block.n_rows, np.int32))
    sums = summary.sums("sums", (1, 2, model.n_genes))
    expected = model.expected(block, summary)
    summary.sums("clipped")[()] += kernels.fill_residuals(
        block.parts[0], expected, group, values, sums
    )
    if not direct:
        layout.spread(values, out)


def _lazy_block(model: Model, layout: Layout, block: Block) -> Array:
    return layout.spread(pearson_block(model, layout.dtype, block))


def pearson_residuals(
    counts: Counts, model: Model, layout: Layout | None, *, lazy: bool
) -> Residuals:
    """The statistics of the residuals and, given a `layout`, their matrix, all in one pass."""
    layer = None
    if layout is None or lazy:
        moments = residual_moments(counts, model, fingerprint=layout is not None)
        first, second = moments.residuals.sum(axis=0), moments.squared_residuals.sum(axis=0)
        summary, n_clipped = moments.summary, moments.n_clipped
        if layout is not None:
            meta = np.empty((0, layout.width), layout.dtype)
            layer = counts.lazy(partial(_lazy_block, model, layout), summary, meta)
    else:
        # Writing in place needs no work space, but blocks must stay short enough to interrupt.
        scratch = model.n_genes // 4 if model.n_genes == layout.width else 8 * model.n_genes
        job = Pass("Writing residuals", partial(_write, model, layout), model.row_bytes + scratch)
        summary = counts.run(job)
        layer, (first, second) = summary["layer"], summary["sums"][0]
        n_clipped = int(summary["clipped"])
    if isinstance(model, Supplied):
        model = model.informed(summary)
    n_cells = int(np.count_nonzero(model.size_factors)) or 1
    clipped_fraction = n_clipped / (n_cells * model.n_genes)
    return Residuals(
        layer, np.maximum(second, 0), first / n_cells, clipped_fraction, model, summary
    )
