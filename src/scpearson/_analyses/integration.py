"""Sample effects in the mean: μ = size factor · rate · f, with an f for each batch and gene.

All of a batch's cells would mistake its composition for its effect, so f comes from matched cells.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize

from .._blocks.counts import Counts
from .._blocks.iteration import Pass, Summary
from .._blocks.parts import Block, add_cross, from_scipy, slice_rows
from .._kernels.compilation import Array
from .._kernels.sparse import SparseRows
from .._models.design import Design, members
from .._models.regression import Regression
from .covariance import ResidualMatrix
from .denoising import Denoiser
from .matching import match, nearest, partners
from .pca import Components, principal_components, without_factors
from .residuals import residual_moments

_N_COMPS, _N_RATIOS = 50, 15
SPREADS = 2, 2, 1  # How far weights spread in each round. As batches meet, matches get more.
_FAR = 0.16  # The median match is closer in real studies, but not among sorted types.
WELL_MATCHED = 0.5  # Below it a batch is corrected less, and below half of it not at all.


def _add_sums(weights: SparseRows, block: Block, summary: Summary) -> None:
    counts = block.parts[0]
    sums = summary.sums("sums", (weights.n_columns, counts.n_columns))
    add_cross(slice_rows(weights, block.rows), counts, sums)


def _factors(counts: Counts, model: Regression, weights: sparse.csr_array) -> Array:
    """Fit counts = size factor · (a rate for the pair) · f, with `weights` of cells × pairs."""
    # In molecules, and no cell counts for more than the median one.
    depths = np.maximum(model.depths, 1e-300)
    scale = np.minimum(np.median(depths) / depths, 1)
    by_cell = weights.sum(axis=1) * scale  # Scaled so that weighted counts vary as counts do.
    scale *= by_cell.sum() / (by_cell @ by_cell) / model.amplification[model.split]
    weights, batches = weights * scale[:, None], Design.indicators(model.split).matrix
    batches.resize(len(scale), model.n_splits)
    exposure = (batches.T * model.size_factors) @ weights
    both = sparse.hstack([batches * weights.sum(axis=1)[:, None], weights], format="csr")
    job = Pass(
        "Summing matches",
        partial(_add_sums, from_scipy(both)),
        0,
        8 * both.shape[1] * model.n_genes,
    )
    by_batch, by_pair = np.split(counts.run(job)["sums"], [model.n_splits])
    shares, factors = exposure.sum(axis=1) / exposure.sum(), np.ones(by_batch.shape)
    for _ in range(_N_RATIOS):  # One count above and below steadies the rare genes.
        factors = (by_batch + 1) / (exposure @ (by_pair / (exposure.T @ factors + 1e-9)) + 1)
        factors /= shares @ factors
    factors[shares == 0] = 1
    return factors


def _with_totals(model: Regression, factors: Array, totals: Array) -> Regression:
    """With these factors, and the shared rates at which each gene's means add up to its total."""
    sizes = np.bincount(model.split, model.size_factors, model.n_splits)
    with np.errstate(divide="ignore"):
        coefficients = np.log(totals / (sizes @ factors) * factors)[:, None]
    return replace(model, coefficients=coefficients, factors=factors)


def _scores(plain: Array, pca: Components, denoiser: Denoiser, model: Regression) -> Array:
    return denoiser.apply(without_factors(plain, pca, model), model.depths)


def how_little_removed(change: float, signal: float) -> float:
    """From 0 to 1. A squared `change` that dwarfs a batch's own variance is more likely a type."""
    return (1 + max(change, 0) / (signal + 1e-12)) ** -2


def trust_in(matched: Array) -> Array:
    """The power to which each batch's factors are applied."""
    return np.nan_to_num(np.clip(2 * matched / WELL_MATCHED - 1, 0, 1))


def estimate_factors(
    counts: Counts, model: Regression, totals: Array, genes: Array, sample: Array
) -> tuple[Regression, Array]:
    """The model with a factor for each of its splits, and how well each was matched, from 0 to 1.

    Matching and PCA take turns on the cells of `sample` and on `genes`, in memory.
    """
    model = _with_totals(model, np.ones(model.phi.shape), totals)
    matched, batch = np.full(model.n_splits, np.nan), model.split[sample]
    if len(np.unique(batch)) < 2:
        return model, matched
    drawn, counts = counts.select(genes).of_cells(sample), counts.without_checks()
    narrow = model.select(genes)
    for turn, spread in enumerate([*SPREADS, None]):
        local = narrow.of_cells(sample)
        pca = principal_components(drawn, local, Design.intercept(len(sample)), _N_COMPS)
        denoiser = Denoiser.estimate(pca, local, totals[genes] / model.n_cells)
        scores = _scores(pca.scores.astype(np.float64), pca, denoiser, local)
        if turn == 0:
            before = residual_moments(drawn, local).residuals[0]
        if spread is not None:
            matches = match(scores, batch, partners(batch, local.size_factors))
            weights = matches.by_cell(spread)
            narrow = _with_totals(narrow, _factors(drawn, local, weights), totals[genes])

    removed, own_cells = before - residual_moments(drawn, local).residuals[0], local.cells_by_split
    for split, own in enumerate(members(batch[matches.cell], model.n_splits)):
        if len(own):
            cells = own_cells[split]
            signal = float(pca.scores[cells].var(axis=0) @ denoiser.signal_share)
            change = np.sum(removed[split] ** 2 - len(cells)) / len(cells) ** 2  # less its noise
            closeness = 1 / (1 + (np.median(matches.distance[own]) / _FAR) ** 4)
            matched[split] = max(closeness, how_little_removed(change, signal))
    matched = np.minimum(matched, np.sort(np.nan_to_num(matched))[-2])  # It takes two to match.

    # Every cell counts as the nearest sampled cell of its batch does.
    stand_in = np.full(counts.n_cells, len(sample))
    stand_in[sample] = np.arange(len(sample))
    if len(sample) < model.n_cells:
        residuals = ResidualMatrix.of(narrow, Design.intercept(counts.n_cells), precise=False)
        plain = residuals.scores(counts.select(genes), pca.coefficients, pca.loadings)
        points, everyone = (
            normalize(scores).astype(np.float32),
            _scores(plain, pca, denoiser, narrow),
        )
        for split, cells in model.chunks_of_splits():
            if len(own := own_cells[split]):
                stand_in[cells] = own[nearest(points[own], normalize(everyone[cells]), 1)[:, 0]]
    weights = sparse.vstack([weights, 0 * weights[:1]], format="csr")
    factors = _factors(counts, model, weights[stand_in]) ** trust_in(matched)[:, None]
    return _with_totals(model, factors, totals), matched
