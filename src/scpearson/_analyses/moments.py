"""Each gene's sums of residuals, at a cost that follows the non-zeros wherever the model allows."""

from functools import partial
from typing import NamedTuple

import numpy as np

from .._blocks.counts import Counts
from .._blocks.iteration import Pass, Summary
from .._blocks.parts import Block, frozen
from .._blocks.resources import map_threads
from .._kernels import nonzeros
from .._kernels.compilation import Array
from .._kernels.residuals import fill_residuals, variance
from .._models.design import members
from .._models.model import Model, Strata
from .._models.nodes import SLOPED_WIDTH, DepthNodes

# A gene with a kink takes the cells of one interval singly, so large strata get narrow ones.
_NARROW_WIDTH, _LARGE_STRATUM = 0.25, 2000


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
    summary.sums("clipped")[()] += nonzeros.add_nonzero_corrections(
        block.parts[0], strata.of_rows(block.rows), tighter, sums, changes
    )


def _sum_zeros(strata: Strata, n_threads: int) -> tuple[Array, float]:
    """Σr₀ and Σr₀², as splits × genes × 2, and how many of the r₀ are clipped."""
    sums = np.zeros((*strata.phi.shape, 2))
    active = np.flatnonzero(strata.size_factors)
    if not len(active):
        return sums, 0.0
    log_size = np.log(strata.size_factors[active])
    width = _NARROW_WIDTH if len(active) > _LARGE_STRATUM * len(strata.split) else SLOPED_WIDTH
    nodes = DepthNodes(log_size, strata.code[active], width)
    depths, node_depths, rates = (
        (log_size, nodes.log_size, strata.log_rates)
        if strata.is_sloped
        else (strata.size_factors[active], np.exp(nodes.log_size), strata.rates)
    )
    cells = members(nodes.interval, len(nodes.group))

    def add(genes: slice) -> float:
        n_clipped = 0.0
        for interval, stratum in enumerate(nodes.group):
            split = strata.split[stratum]
            n_clipped += nonzeros.add_zero_sums(
                depths[cells[interval]],
                node_depths[interval],
                nodes.weights[interval],
                frozen(rates[stratum, genes]),
                frozen(strata.slope[split, genes] if strata.is_sloped else np.empty(0)),
                frozen(strata.phi[split, genes]),
                strata.settings[split],
                sums[split, genes],
            )
        return n_clipped

    step = sums.shape[1] // n_threads + 1
    shares = [slice(start, start + step) for start in range(0, sums.shape[1], step)]
    return sums, sum(map_threads(add, shares, n_threads))


def _zeros_reach(model: Model, clip: Array) -> bool:
    """Whether the residual of a zero can reach −clip: it falls towards −1/√φ as μ grows."""
    huge = 1e30
    lowest = huge / np.sqrt(variance(huge, model.phi.min(axis=1), model.amplification))
    return bool((lowest > clip * (1 + 1e-12)).any())


def _add_every_entry(models: list[Model], block: Block, summary: Summary) -> None:
    counts, model = block.parts[0], models[0]
    split = frozen(model.split[block.rows], np.int32)
    scratch = np.empty((block.n_rows, model.n_genes))
    for index, each in enumerate(models):
        sums = summary.sums(("sums", index), (model.n_splits, 2, model.n_genes))
        n_clipped = fill_residuals(counts, each.parameters(block), split, scratch, sums)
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
    tight_zeros, _ = zeros, clipped_zeros = _sum_zeros(model.strata, counts.n_threads)
    if differs and _zeros_reach(model, tight.clip):
        tight_zeros, _ = _sum_zeros(tight.strata, counts.n_threads)
    corrections, count_sums = np.split(summary["sums"], 2, axis=-1)
    sums = zeros + corrections, tight_zeros + corrections + summary["changes"], count_sums
    loose_sums, tight_sums, count_sums = (np.moveaxis(each, -1, 0) for each in sums)
    n_clipped = round(float(summary["clipped"]) + clipped_zeros)
    return Moments(loose_sums, tight_sums, count_sums, n_clipped, summary)
