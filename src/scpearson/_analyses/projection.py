"""New cells in a reference's PCA. As in integration, each of their batches may get factors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._blocks.counts import Counts
from .._blocks.parts import Block
from .._kernels.compilation import Array
from .._kernels.residuals import variance
from .._models.design import Design
from .._models.model import means_of
from .._models.regression import Regression
from .covariance import ResidualMatrix
from .denoising import Denoiser
from .integration import SPREADS, how_little_removed, trust_in
from .matching import MOST_PER_BATCH, evenly, match
from .novelty import KnownStates
from .residuals import pearson_block

_LEAST_EXPECTED = 0.1  # of the fitted total: counts that are rebuilt from PCs can fall below 0


@dataclass(frozen=True)
class Reference:
    """A PCA on the genes that the query has, and some of its cells."""

    model: Regression  # of those cells, with one split
    points: Array  # their stored scores
    loadings: Array
    center: Array  # each gene's mean residual
    denoiser: Denoiser
    is_denoised: bool

    @cached_property
    def scores(self) -> Array:
        """Exact, and from a residual of 0."""
        if self.is_denoised:
            return self.denoiser.undo(self.points, self.model.size_factors)
        return self.points + self.denoiser.mean

    def transform(self, factors: Array) -> tuple[Array, Array]:
        """What turns a batch's R V into G · state plus noise of covariance G, and that G."""
        shown = self.loadings.T * np.sqrt(factors) @ self.loadings
        transform = np.linalg.pinv(self.loadings.T @ self.loadings, 1e-8, hermitian=True) @ shown
        return transform, shown @ transform

    def coordinates(self, scores: Array, gram: Array, depths: Array) -> Array:
        """Each component's noise over its signal is a prior, for what the genes measure poorly."""
        prior = 1 / self.denoiser.signal_share - 1
        inverse = np.linalg.solve(gram + np.diag(prior + 1e-9), np.diag(1 + prior))
        points = (scores @ inverse - self.denoiser.mean).astype(np.float32)
        return self.denoiser.apply(points, depths) if self.is_denoised else points


def _mean_and_deviation(model: Regression, cells: Array) -> tuple[Array, Array]:
    """Of cells of one split, with the floor that their residuals have."""
    assert model.strata is not None
    split = model.split[cells[0]]
    mu = means_of(model.strata.parameters(model.split[cells], model.size_factors[cells]))
    mu, phi = mu.astype(np.float32), model.phi[split].astype(np.float32)
    total = variance(mu, phi, np.float32(model.amplification[split]))
    return mu, np.sqrt(np.maximum(total, np.float32(model.floor[split])))


def _residuals(counts: Counts, model: Regression, cells: Array) -> Array:
    """Of some cells of counts in memory."""
    rows = slice(0, len(cells))
    block = Block(rows, (counts.of_cells(cells).matrix.read(rows),))
    return pearson_block(model.of_cells(cells), np.float32, block)


def with_own_factors(
    counts: Counts, whole: Regression, depths: Array, drawn_cells: Array, reference: Reference
) -> tuple[Regression, Array, Array]:
    """The model with factors for its splits; a scale for each split and component; and how well
    each split was matched. The reference stays put, and its counts are rebuilt from its PCs."""
    factors, scales = np.ones(whole.phi.shape), np.ones((whole.n_splits, len(reference.loadings.T)))
    matched = np.full(whole.n_splits, np.nan)
    if not len(drawn_cells):
        return whole, scales, matched
    drawn, model, depths = (
        counts.of_cells(drawn_cells),
        whole.of_cells(drawn_cells),
        depths[drawn_cells],
    )
    sample = evenly(np.arange(len(reference.points)), MOST_PER_BATCH)
    fixed, their_depths = reference.points[sample], reference.model.size_factors[sample]
    loadings = reference.loadings.astype(np.float32)
    mu, deviation = _mean_and_deviation(reference.model, sample)
    centred = (reference.scores[sample] - reference.denoiser.mean).astype(np.float32)
    rebuilt = mu + deviation * (centred @ loadings.T + reference.center.astype(np.float32))
    shares = mu.sum(axis=0) / their_depths.sum()

    n_splits, n_cells = model.n_splits, drawn.n_cells
    splits = {split: cells for split, cells in enumerate(model.cells_by_split) if len(cells)}
    batch, linked = np.r_[model.split, np.full(len(sample), n_splits)], np.eye(n_splits + 1) < 0
    linked[-1, :-1] = linked[:-1, -1] = True
    points, residuals = np.empty((n_cells, fixed.shape[1]), np.float32), {}
    for turn in range(len(SPREADS) + 1):
        model = model.with_factors(factors.copy(), model.split)
        for split, cells in splits.items():
            residuals[split] = _residuals(drawn, model, cells)
            transform, gram = reference.transform(factors[split])
            scores = residuals[split] @ loadings @ transform
            points[cells] = reference.coordinates(scores, gram, depths[cells])
        if turn == 0:
            start = points.copy()
        if turn == len(SPREADS):
            break
        matches = match(np.r_[points * scales[model.split], fixed].astype("f4"), batch, linked)
        for split, cells in splits.items():
            own = batch[matches.cell] == split
            ours, theirs = (
                np.bincount(ends[own], matches.weight[own], len(batch)) for ends in matches[:2]
            )
            ours, theirs = ours[cells], theirs[n_cells:]
            if turn:  # A component may be no wider in the matched cells than in their partners.
                widths = theirs @ fixed**2 / (ours @ points[cells] ** 2 + 1e-20)
                scales[split] = np.sqrt(np.minimum(widths, 1))
            ours *= np.minimum(np.median(depths[cells]) / depths[cells], 1)
            theirs *= np.minimum(np.median(their_depths) / their_depths, 1)
            exposure = ours @ model.size_factors[cells]
            expected = theirs.astype("f4") @ rebuilt * exposure / (theirs @ their_depths)
            mu, deviation = _mean_and_deviation(model, cells)
            observed = ours.astype("f4") @ (mu + deviation * residuals[split])  # as clipped
            expected = np.maximum(expected, _LEAST_EXPECTED * exposure * shares)
            factors[split] = (np.maximum(observed, 0) + 1) / (expected + 1)

    for split, cells in splits.items():
        change = np.square((points[cells] - start[cells]).mean(axis=0)).sum()
        matched[split] = how_little_removed(change, float(points[cells].var(axis=0).sum()))
    trust = trust_in(matched)[:, None]
    return whole.with_factors(factors**trust, whole.split), scales**trust, matched


def place(
    counts: Counts, model: Regression, depths: Array, reference: Reference, scales: Array | None
) -> tuple[Array, Array]:
    """The cells' uncentred scores R V, or their coordinates under `scales`; and their novelty."""
    residuals = ResidualMatrix.of(model, Design.intercept(counts.n_cells), precise=scales is None)
    scores = residuals.scores(counts, np.zeros((1, model.n_genes)), reference.loadings)
    assert model.factors is not None
    novelty, known = np.full(counts.n_cells, np.nan), None
    if len(reference.points):
        known = KnownStates.of(reference.scores, reference.model.size_factors, reference.denoiser)
    for split, cells in model.chunks_of_splits():
        transform, gram = reference.transform(model.factors[split])
        own = scores[cells] @ transform
        if known is not None:
            novelty[cells] = known.novelty(own, depths[cells], gram)
        if scales is not None:
            scores[cells] = reference.coordinates(own, gram, depths[cells]) * scales[split]
    return scores, novelty
