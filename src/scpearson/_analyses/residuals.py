"""The residuals' sums, and matrices of residuals, of means and of corrected counts."""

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
from .._blocks.resources import thread_pool
from .._kernels import nonzeros
from .._kernels.compilation import Array
from .._kernels.products import add_product
from .._kernels.residuals import BlockParameters, fill_corrected, fill_residuals, variance
from .._kernels.sparse import SparseRows
from .._models.design import Design, LeastSquares, members
from .._models.model import Model, Strata, means_of
from .._models.nodes import PROPORTIONAL_WIDTH, SLOPED_WIDTH, DepthNodes

# A gene with a kink takes the cells of one interval singly, so large strata get narrow ones.
_NARROW_WIDTH, _LARGE_STRATUM = 0.25, 2000
MakeBlock = Callable[[Block], Array]


class Moments(NamedTuple):
    """Sums over cells, each as 2 × splits × genes: of the values, and of their squares."""

    residuals: Array
    tighter_residuals: Array  # under the tighter clip
    counts: Array
    n_clipped: int
    summary: Summary


def _add_nonzeros(strata: Strata, tighter: Array, block: Block, summary: Summary) -> None:
    sums = summary.sums("sums", (*strata.phi.shape, 4))
    changes = summary.sums("changes", (*strata.phi.shape, 2))
    inputs = block.parts[0], strata.of_rows(block.rows), np.empty((2, strata.phi.shape[1]))
    summary.sums("clipped")[()] += nonzeros.add_nonzero_corrections(*inputs, tighter, sums, changes)


def _sum_zeros(model: Model, strata: Strata, n_threads: int) -> tuple[Array, float]:
    """Σr₀ and Σr₀², as splits × genes × 2, and how many of the r₀ are clipped."""
    sums, active = np.zeros((*strata.phi.shape, 2)), np.flatnonzero(strata.size_factors)
    if not len(active):
        return sums, 0.0
    active = active[np.argsort(strata.size_factors[active])]
    log_size = np.log(strata.size_factors[active])
    width = SLOPED_WIDTH if strata.is_sloped else PROPORTIONAL_WIDTH
    if model.floor.any() or _zeros_reach(model, model.clip):
        width = _NARROW_WIDTH if len(active) > _LARGE_STRATUM * len(strata.split) else SLOPED_WIDTH
    nodes = DepthNodes(log_size, strata.code[active], width)
    scale = np.positive if strata.is_sloped else np.exp

    def add(interval: tuple[int, Array]) -> tuple[int, Array, float]:
        (index, cells), own = interval, np.zeros(sums.shape[1:])
        singly = np.array([scale(log_size[cells]), np.ones(len(cells))])
        pooled = np.array([scale(nodes.log_size[index]), nodes.weights[index]])
        n_clipped = nonzeros.add_zero_sums(singly, pooled, strata.of_rows(active[cells[:1]]), own)
        return strata.split[nodes.group[index]], own, n_clipped

    n_clipped = 0.0
    with thread_pool(n_threads) as pool:
        for split, own, beyond in pool.map(
            add, enumerate(members(nodes.interval, len(nodes.group)))
        ):
            sums[split] += own
            n_clipped += beyond
    return sums, n_clipped


def _zeros_reach(model: Model, clip: Array) -> bool:
    """Whether the residual of a zero can reach −clip: it falls towards −1/√φ as μ grows."""
    huge = 1e30
    lowest = huge / np.sqrt(variance(huge, model.phi.min(axis=1), model.amplification))
    return bool((lowest > clip * (1 + 1e-12)).any())


def _add_every_entry(models: list[Model], block: Block, summary: Summary) -> None:
    counts, model = block.parts[0], models[0]
    split = model.split[block.rows]
    scratch = np.empty((block.n_rows, model.n_genes))
    for index, each in enumerate(models):
        sums = summary.sums(("sums", index), (model.n_splits, 2, model.n_genes))
        n_clipped = fill(counts, each.parameters(block), scratch, sums, split)
        summary.sums(("clipped", index))[()] += n_clipped
    positions = np.repeat(split * model.n_genes, np.diff(counts.indptr)) + counts.indices
    for power, target in enumerate(summary.sums("counts", (2, *model.phi.shape)), start=1):
        np.add.at(target.reshape(-1), positions, counts.data.astype(np.float64) ** power)


def residual_moments(
    counts: Counts, model: Model, tighter: float = np.inf, *, fingerprint: bool = False
) -> Moments:
    """One pass gives the sums under the model's clip, and under a `tighter` one."""
    tight = model.clipped_at(np.minimum(model.clip, tighter))
    differs = bool((tight.clip < model.clip).any())
    job = partial(Pass, "Summing residuals", summary_bytes=48 * model.phi.size)
    if model.strata is None or tight.strata is None:
        summarise = partial(_add_every_entry, [model, tight][: 1 + differs])
        summary = counts.run(job(summarise, row_bytes=16 * model.n_genes), fingerprint=fingerprint)
        loose_sums, tight_sums = (summary["sums", at].swapaxes(0, 1) for at in (0, int(differs)))
        n_clipped = int(summary["clipped", 0])
        return Moments(loose_sums, tight_sums, summary["counts"], n_clipped, summary)

    summarise = partial(_add_nonzeros, model.strata, tight.clip)
    summary = counts.run(job(summarise), fingerprint=fingerprint)
    tight_zeros, _ = zeros, clipped_zeros = _sum_zeros(model, model.strata, counts.n_threads)
    if differs and _zeros_reach(model, tight.clip):
        tight_zeros, _ = _sum_zeros(tight, tight.strata, counts.n_threads)
    corrections, count_sums = np.split(summary["sums"], 2, axis=-1)
    sums = zeros + corrections, tight_zeros + corrections + summary["changes"], count_sums
    loose_sums, tight_sums, count_sums = (np.moveaxis(each, -1, 0) for each in sums)
    n_clipped = round(float(summary["clipped"]) + clipped_zeros)
    return Moments(loose_sums, tight_sums, count_sums, n_clipped, summary)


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
    counts: SparseRows, parameters: BlockParameters, out: Array, sums: Any = None, group: Any = 0
) -> int:
    """Write residuals into `out`, add Σr and Σr² to `sums[group]`, and count those clipped."""
    sums = np.empty((0, 0, 0)) if sums is None else sums
    work = *np.empty((2, out.shape[1])), *np.empty((2, out.shape[1]), out.dtype)
    return fill_residuals(counts, parameters, np.full(len(out), group, np.int32), work, out, sums)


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
    amplification = model.amplification[model.split[block.rows], None]
    mu, phi = means_of(parameters) / amplification, parameters.phi[parameters.phi_row]
    y = np.where(mu > 0, as_dense(block.parts[0]), 0.0).astype(np.float64) / amplification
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
    sums = summary.sums("sums", (1, 2, model.n_genes))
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
    total, rss = summary["sums"][0]
    return Residuals(summary["layer"], total, rss, int(summary["clipped"]))


def _add_cross(
    make: MakeBlock, design: Design, clip: Array, block: Block, summary: Summary
) -> None:
    values = frozen(make(block))
    cross = summary.sums("cross", (len(design.columns), values.shape[1]))
    squares = summary.sums("squares", values.shape[1:])
    add_cross(design.block(block.rows), values, cross, squares)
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
