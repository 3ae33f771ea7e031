"""Matching cells between batches, as mutual nearest neighbours among a bounded sample."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from .._kernels.compilation import Array
from .._models.design import members
from .._models.model import Model
from .denoising import Denoiser

N_NEIGHBOURS = 10  # A batch with fewer cells is not matched.
MOST_CELLS, MOST_PER_BATCH = 20_000, 4_000
_N_OFFSETS = 4  # A batch is compared with at most twice as many others.
_CLOSE = 0.15  # For shifts, a match at this cosine distance counts half.
_RIDGE = 20  # A shift is as if so many more matches had asked for none.
_N_CLUSTERS, _SOFTNESS = 30, 0.1


def evenly(items: Array, count: int) -> Array:
    count = min(count, len(items))
    return items[((np.arange(count) + 0.5) * len(items) / count).astype(int)]


def by_depth(size_factors: Array, names: pd.Index, cells: Array) -> Array:
    """The `cells` in an order that does not depend on theirs: names break ties."""
    keys = pd.util.hash_array(names[cells].to_numpy(object), categorize=False)
    return cells[np.lexsort((keys, size_factors[cells]))]


def sample_cells(model: Model, names: pd.Index) -> Array:
    """As many from each split as the bounds allow, evenly over depth."""
    splits = [cells for cells in model.cells_by_split if len(cells) >= N_NEIGHBOURS]
    quotas = np.arange(N_NEIGHBOURS, MOST_PER_BATCH + 1)
    sizes = np.minimum.outer(quotas, [len(cells) for cells in splits]).sum(axis=1)
    quota = int(quotas[sizes <= MOST_CELLS].max(initial=N_NEIGHBOURS))
    chosen = [evenly(by_depth(model.size_factors, names, cells), quota) for cells in splits]
    return np.sort(np.concatenate([np.empty(0, int), *chosen]))


def nearest(points: Array, queries: Array, count: int) -> Array:
    search = NearestNeighbors(n_neighbors=min(count, len(points)), algorithm="brute").fit(points)
    return search.kneighbors(queries, return_distance=False)


def partners(batch: Array, size_factors: Array) -> Array:
    """Which batches are compared: all, or near and far ones on a ring in order of total size."""
    totals = np.bincount(batch, size_factors)
    ring = np.argsort(totals)[np.count_nonzero(totals == 0) :]
    offsets = np.arange(1, len(ring) // 2 + 1)
    if len(offsets) > _N_OFFSETS:
        spread = np.linspace(0, 1, _N_OFFSETS + 1)[1:] ** 2 * (len(offsets) - _N_OFFSETS)
        offsets = np.maximum(np.round(spread).astype(int) + np.arange(_N_OFFSETS), 1)
    linked = np.zeros((len(totals), len(totals)), bool)
    for offset in offsets:
        linked[ring, np.roll(ring, offset)] = True
    return linked | linked.T


class Matches(NamedTuple):
    """Each match is listed in both directions."""

    cell: Array
    partner: Array
    pair: Array  # a code for the two batches
    distance: Array  # by cosine
    merit: Array
    weight: Array  # the merit, and less for a distance that is long for this pair of batches
    within: sparse.csr_array  # each cell's neighbours in its own batch

    def by_cell(self, n_steps: int) -> sparse.csr_array:
        """The weights as cells × pairs, after some steps of a random walk within each batch.

        Mutual neighbours are few, and lie where batches face each other. Their states have more.
        """
        shape = self.within.shape[0], self.pair.max() + 1
        weights = sparse.csr_array((self.weight, (self.cell, self.pair)), shape)
        step = normalize(self.within + self.within.T, "l1").T
        for _ in range(n_steps):
            weights = step @ weights
        return sparse.csr_array(weights)


def match(scores: Array, batch: Array, linked: Array) -> Matches:
    """Between the batches that are `linked`, which is batches × batches."""
    points = normalize(scores)
    local_means, inner, outer = points.copy(), [], []
    for code in np.unique(batch):
        own, others = np.flatnonzero(batch == code), np.flatnonzero(linked[code][batch])
        found = own[nearest(points[own], points[np.r_[own, others]], N_NEIGHBOURS)]
        # Distances between the means of neighbourhoods show states, not the cells' own noise.
        local_means[own] = points[found[: len(own), : max(len(own) // 10, 1)]].mean(axis=1)
        inner.append([own.repeat(found.shape[1]), found[: len(own)].ravel()])
        outer.append([others.repeat(found.shape[1]), found[len(own) :].ravel()])
    within, across = (
        sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), (len(batch),) * 2)
        for ends in map(np.hstack, (inner, outer))
    )
    cell, partner = across.multiply(across.T).nonzero()

    local_means = normalize(local_means)
    chunks = zip(
        *(np.array_split(each, len(cell) // 2000 + 1) for each in (cell, partner)), strict=True
    )
    cosine = np.concatenate(
        [np.einsum("mk,mk->m", local_means[a], local_means[b]) for a, b in chunks]
    )
    distance, ends = np.maximum(1.0 - cosine, 1e-5), (batch[cell], batch[partner])
    low, high = np.minimum(*ends), np.maximum(*ends)
    pair = pd.factorize(low.astype(np.int64) * len(linked) + high, sort=True)[0]
    # Each pair has its own scale, or close donors would outweigh the matches across chemistries.
    relative = distance / pd.Series(distance).groupby(pair).quantile(0.25).to_numpy()[pair]
    best, degree = np.full(len(batch), np.inf), np.bincount(cell, minlength=len(batch))
    np.minimum.at(best, cell, relative)
    # A match counts less if either cell has a better one, or very many.
    merit = best[cell] * best[partner] / relative**2 / (degree[cell] * degree[partner]) ** 0.25
    merit /= merit.mean()
    weight = merit / (1 + (relative / 2.5) ** 4)
    return Matches(cell, partner, pair, distance, merit, weight, within)


def _memberships(scores: Array, centres: Array) -> Array:
    return normalize(np.exp((normalize(scores) @ centres.T - 1) / _SOFTNESS), "l1")


def shift_clusters(
    scores: Array, denoiser: Denoiser, model: Model, sample: Array, movable: Array
) -> None:
    """Move each `movable` split within soft clusters, towards its close matches, in place.

    One factor for each gene leaves the part of an effect that differs between cell types. Only
    close matches pull, so that a type that one batch lacks stays apart.
    """
    start, batch = scores[sample].astype(np.float64), model.split[sample]
    points = normalize(start)
    centres = evenly(points[points[:, 0].argsort()], min(_N_CLUSTERS, len(points) // 20 + 1))
    for _ in range(10):  # soft k-means
        centres = normalize(_memberships(points, centres).T @ points)
    memberships, moved = _memberships(points, centres), start.copy()
    shifts = np.zeros((model.n_splits, *centres.shape))
    own_cells = members(np.where(movable[batch], batch, -1), model.n_splits)
    for _ in range(2):
        matches = match(moved, batch, partners(batch, model.size_factors[sample]))
        weights = matches.merit / (1 + (matches.distance / _CLOSE) ** 4)
        graph = sparse.csr_array((weights, matches[:2]), (len(batch),) * 2)
        totals = graph.sum(axis=1)[:, None]
        for _ in range(5):  # Both sides move, so each takes half of the step.
            gaps = graph @ moved - totals * moved
            for shift, own in zip(shifts, own_cells, strict=True):
                by_cluster = memberships[own].T
                shift += (
                    (by_cluster @ gaps[own] - _RIDGE * shift)
                    / (by_cluster @ totals[own] + _RIDGE)
                    / 2
                )
                moved[own] = start[own] + by_cluster.T @ shift
    depths, centres, shifts = model.depths, centres.astype(np.float32), shifts.astype(np.float32)
    for split, cells in model.chunks_of_splits():  # Lengths stay, so that denoising can be undone.
        moved = scores[cells] + _memberships(scores[cells], centres) @ shifts[split]
        old, new = (denoiser.lengths(each, depths[cells]) for each in (scores[cells], moved))
        scores[cells] = moved * (old / np.maximum(new, 1e-30))[:, None]
