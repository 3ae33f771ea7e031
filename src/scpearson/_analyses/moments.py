"""Each gene's sums of residuals, at a cost that follows the non-zeros wherever the model allows."""

from functools import partial
from typing import NamedTuple

import numpy as np

from .._blocks.counts import Counts
from .._blocks.parts import Block, frozen
from .._blocks.passes import Pass
from .._blocks.resources import map_threads
from .._blocks.summary import Summary
from .._kernels import residuals as kernels
from .._kernels.compilation import Array
from .._models.count_summary import members
from .._models.model import Model, Regression
from .._models.nodes import SLOPED_WIDTH, DepthNodes

# A gene with a kink takes the cells of one piece singly, so large strata get narrow pieces.
_NARROW_WIDTH, _LARGE_STRATUM = 0.25, 2000


class Moments(NamedTuple):
    """Sums over cells, as splits × genes."""

    residuals: Array
    squared_residuals: Array
    counts: Array
    squared_counts: Array
    n_clipped: int
    summary: Summary


def _add_departures(model: Regression, block: Block, summary: Summary) -> None:
    assert model.strata is not None
    split = frozen(model.split[block.rows], np.int32)
    sums = summary.sums("sums", (*model.phi.shape, 4))
    summary.sums("clipped")[()] += kernels.add_departures(
        block.parts[0], model.by_stratum(block), model.strata.slope, split, sums
    )


def _add_zeros(model: Regression, sums: Array, n_threads: int) -> float:
    """Add the sums that there would be if every count were zero."""
    strata = model.strata
    assert strata is not None
    active = np.flatnonzero(model.size_factors)
    log_size = np.log(model.size_factors[active])
    width = _NARROW_WIDTH if len(active) > _LARGE_STRATUM * len(strata.split) else SLOPED_WIDTH
    nodes = DepthNodes(log_size, strata.code[active], width)
    sloped = len(strata.slope) > 0
    depths = log_size if sloped else model.size_factors[active]
    node_depths = nodes.log_size if sloped else np.exp(nodes.log_size)
    pieces = members(nodes.interval, len(nodes.group))

    def add(genes: slice) -> float:
        clipped = 0.0
        for piece, stratum in enumerate(nodes.group):
            split = strata.split[stratum]
            clipped += kernels.add_zero_sums(
                depths[pieces[piece]],
                node_depths[piece],
                nodes.weights[piece],
                strata.rates[stratum, genes],
                strata.slope[split, genes] if sloped else frozen(np.empty(0)),
                frozen(model.phi[split, genes]),
                model.floor[split],
                model.clip[split],
                sums[split, genes],
            )
        return clipped

    step = model.n_genes // n_threads + 1
    shares = [slice(start, start + step) for start in range(0, model.n_genes, step)]
    return sum(map_threads(add, shares, n_threads))


def _add_every_entry(model: Model, block: Block, summary: Summary) -> None:
    counts, split = block.parts[0], frozen(model.split[block.rows], np.int32)
    scratch = np.empty((block.n_rows, model.n_genes))
    sums = summary.sums("residual sums", (model.n_splits, 2, model.n_genes))
    expected = model.expected(block, summary)
    summary.sums("clipped")[()] += kernels.fill_residuals(counts, expected, split, scratch, sums)
    count_sums = summary.sums("count sums", (2, *model.phi.shape))
    positions = np.repeat(split * model.n_genes, np.diff(counts.indptr)) + counts.indices
    for power, target in enumerate(count_sums, start=1):
        np.add.at(target.reshape(-1), positions, counts.data.astype(np.float64) ** power)


def residual_moments(counts: Counts, model: Model, *, fingerprint: bool = False) -> Moments:
    job = partial(Pass, "Summing residuals", summary_bytes=32 * model.phi.size)
    if isinstance(model, Regression) and model.strata is not None:
        summary = counts.run(job(partial(_add_departures, model)), fingerprint=fingerprint)
        sums = summary["sums"]
        clipped = float(summary["clipped"]) + _add_zeros(model, sums, counts.n_threads)
        return Moments(
            sums[..., 0], sums[..., 1], sums[..., 2], sums[..., 3], round(clipped), summary
        )
    summarise = partial(_add_every_entry, model)
    summary = counts.run(job(summarise, row_bytes=16 * model.n_genes), fingerprint=fingerprint)
    sums, (totals, squares) = summary["residual sums"], summary["count sums"]
    return Moments(sums[:, 0], sums[:, 1], totals, squares, int(summary["clipped"]), summary)
