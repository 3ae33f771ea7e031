"""Genes ranked by the variance of their residuals or by their deviance, alone or over batches."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from .._blocks.counts import Counts
from .._blocks.iteration import Pass, Summary
from .._blocks.parts import Block, frozen
from .._kernels import nonzeros
from .._kernels.compilation import Array
from .._models.model import Model, Status
from .residuals import residual_moments

_LEAST_CELLS_TO_RANK = 100
# Under a tight clip a few cells cannot lift a gene, so the markers of rare types get their place
# from the ranking under the wide clip. Each of its ranks counts as this many.
_WIDE_CLIP_PENALTY = 3
_LEAST_ELIGIBLE = 50  # So many genes have counts enough in any case, so that tiny data have a PCA.


def too_small_to_rank(n_cells: Array) -> Array:
    """Marks the batches that are small in themselves, and beside that of the median cell."""
    ordered = np.sort(n_cells)
    typical = ordered[np.searchsorted(np.cumsum(ordered), ordered.sum() / 2)]
    return n_cells < min(_LEAST_CELLS_TO_RANK, typical / 2)


def _add_likelihoods(
    size_factors: Array, group: Array, n_groups: int, binomial: bool, block: Block, summary: Summary
) -> None:
    counts = block.parts[0]
    sums = summary.sums("sums", (n_groups, counts.n_columns, 2))
    per_cell = frozen(size_factors[block.rows], np.float64), frozen(group[block.rows], np.int32)
    nonzeros.add_saturated_likelihoods(counts, *per_cell, binomial, sums)


def null_deviance(counts: Counts, size_factors: Array, group: Array, *, binomial: bool) -> Array:
    """Each gene's binomial or Poisson deviance from one rate in each group of cells."""
    sizes = np.bincount(group, size_factors)
    summarise = partial(_add_likelihoods, size_factors, group, len(sizes), binomial)
    job = Pass("Summing deviances", summarise, summary_bytes=16 * len(sizes) * len(counts.columns))
    deviance = np.zeros(len(counts.columns))
    for sums, size in zip(counts.run(job)["sums"], sizes, strict=True):
        if size > 0:
            nonzeros.add_deviances(sums, size, binomial, deviance)
    return np.maximum(deviance, 0)


@dataclass(frozen=True)
class Ranking:
    """Who may be selected, and how many."""

    names: Array  # or anything that sorts as they do
    allowed: Array  # a mask
    n_top: int
    least_variance: float = 0.0
    least_total: float = 0.0

    def best(self, eligible: Array, keys: list[Array]) -> Array:
        """The top eligible genes, by descending `keys` and then by name."""
        # Keys are compared in float32, so that the order of summation cannot break a tie.
        genes, first = np.flatnonzero(eligible & self.allowed), keys[0].astype(np.float32)
        if len(genes) > self.n_top:  # Only contenders are sorted.
            genes = genes[first[genes] >= np.partition(first[genes], -self.n_top)[-self.n_top]]
        values = [-key[genes].astype(np.float32) for key in reversed(keys)]
        return genes[np.lexsort([self.names[genes], *values])[: self.n_top]]

    def ranks(self, eligible: Array, keys: list[Array]) -> Array:
        """From 0 for the top genes, and inf for the others."""
        ranks, top = np.full(len(self.names), np.inf), self.best(eligible, keys)
        ranks[top] = np.arange(len(top))
        return ranks

    def under_two_clips(self, eligible: Array, wide: Array, tight: Array, totals: Array) -> Array:
        ranks = self.ranks(eligible, [wide, totals])
        if np.array_equal(wide, tight):
            return ranks
        ranks = np.minimum(self.ranks(eligible, [tight, totals]), _WIDE_CLIP_PENALTY * ranks)
        return self.ranks(np.isfinite(ranks), [-ranks, tight, totals])


def rank_genes(
    counts: Counts,
    model: Model,
    ranking: Ranking,
    *,
    n_cells: int,
    by_split: bool,
    tighter: float = np.inf,
    deviance: Array | None = None,
) -> pd.DataFrame:
    """scanpy's table for its Pearson flavour. With `by_split`, the model's splits are batches.

    `n_cells` includes those of batches that are too small to have a model.
    """
    moments = residual_moments(counts, model, tighter)
    totals, squares = moments.counts.sum(axis=1)
    sizes = model.cells_per_split
    voting = (sizes > 0) & ~too_small_to_rank(sizes)

    def by_batch(values: Array) -> Array:
        return values[..., voting, :] if by_split else values.sum(axis=-2, keepdims=True)

    def variance(sums: Array) -> Array:
        mean, mean_square = by_batch(sums) / by_batch(sizes[:, None])
        return np.maximum(mean_square - mean**2, 0)

    wide, tight = variance(moments.residuals), variance(moments.tighter_residuals)
    informative, mean_variance = by_batch(model.status < Status.few_cells) > 0, wide.mean(axis=0)
    least = np.sort(totals[ranking.allowed])[-_LEAST_ELIGIBLE:].min(initial=ranking.least_total)
    ranking = replace(ranking, allowed=ranking.allowed & (totals >= least))
    if np.array_equal(totals[ranking.allowed], squares[ranking.allowed]):
        # Zeros and ones cannot be overdispersed: all that tells genes apart is p (1 − p).
        wide = tight = variance(moments.counts)
    if len(wide) > 1:  # Sorting text is slow, so for many rankings it is done once.
        ranking = replace(ranking, names=np.unique(ranking.names, return_inverse=True)[1])
    if deviance is None:
        batches = informative, wide, tight, by_batch(moments.counts[0])
        ranks = np.sort(list(map(ranking.under_two_clips, *batches)), axis=0)
    else:
        ranks = ranking.ranks(informative.any(axis=0), [deviance, totals])[None]
    n_batches, genes = np.isfinite(ranks).sum(axis=0), np.arange(model.n_genes)
    median_rank = (ranks[(n_batches - 1) // 2, genes] + ranks[n_batches // 2, genes]) / 2
    eligible = (n_batches > 0) & (mean_variance >= ranking.least_variance)
    selected = ranking.ranks(eligible, [n_batches, -median_rank, mean_variance, totals])
    if len(ranks) > 1 and np.isfinite(tighter):  # A rare type of one batch would lose the vote.
        keys = map(list, zip(wide, by_batch(moments.counts[0]), strict=True))
        best = np.min(list(map(ranking.ranks, informative, keys)), axis=0)
        places = np.minimum(selected, _WIDE_CLIP_PENALTY * len(ranks) * best)
        selected = ranking.ranks(eligible & np.isfinite(places), [-places, mean_variance, totals])

    table = {
        "means": totals / n_cells,
        "variances": np.maximum(squares - totals**2 / n_cells, 0) / max(n_cells - 1, 1),
        "residual_variances": mean_variance,
        "highly_variable_rank": np.where(n_batches > 0, median_rank, np.nan),
    }
    if deviance is not None:
        table["deviance"] = deviance
    elif by_split:
        table["highly_variable_nbatches"] = n_batches
        table["highly_variable_intersection"] = n_batches == len(ranks)
    return pd.DataFrame({**table, "highly_variable": np.isfinite(selected)})
