"""Telling signal from noise in a PCA of residuals, and scores that keep the signal.

Throughout, `variance` holds the leading eigenvalues in falling order, and `df_resid` is the number
of non-empty cells less the rank of what was regressed out, the mean included.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq, minimize_scalar

from .._kernels.compilation import Array
from .._models.model import Model
from .pca import Components

# The largest eigenvalue of pure noise scatters by a few percent around its limit.
_EDGE_MARGIN = 1.05
# A component at or below the edge may still hold a rare type, and it keeps cells distinct.
_MIN_SIGNAL_SHARE = 0.02
# Shares assume equally noisy genes and cells, so they overrate what the edge shows to be noise.
_MAX_SHARE_BELOW_EDGE = 0.25
# A cell's scale is estimated as if this many more components had shown the usual scale.
_PRIOR_COMPONENTS = 4.0
_LEAST_DEPTH = 0.05  # Shallower cells are not scaled up further: a few counts would make outliers.
_ROWS_AT_ONCE = 4096


def _marchenko_pastur_edge(gene_variances: Array, cell_variances: Array, df_resid: int) -> float:
    """The largest eigenvalue of independent entries with variances ψ[gene] t[cell], in the limit.

    With t scaled to a mean of 1, it is the minimum over x > max ψ of x y m, where y > max t and
    m = Σ ψ / (x − ψ) / df = mean(t / (y − t)). With equal variances that is ψ (1 + √(p / df))².
    """
    largest = gene_variances.max()
    if largest <= 0:
        return 0.0
    psi, t = gene_variances / largest, cell_variances / cell_variances.max()

    def bound(log_gap: float) -> float:
        m = (psi / ((x := 1 + np.exp(log_gap)) - psi)).sum() / df_resid
        return x * m * brentq(lambda y: (t / (y - t)).mean() - m, 1 + 0.5 / m / len(t), 1 + 2 / m)

    return float(largest / t.mean() * minimize_scalar(bound, bounds=(-10, 7)).fun)


def _trend_with_depth(squares: Array, depths: Array) -> Array:
    """Only depth may make a cell noisier. A stray cell is signal, and must not hide the rest."""
    powers = np.vander(np.log(depths / depths.mean()), 3)
    log_squares = np.log(np.maximum(squares, 1e-6 * squares.max() + 1e-30))
    return np.exp(powers @ np.linalg.lstsq(powers, log_squares, rcond=1e-8)[0])


def noise_edge(found: Components, size_factors: Array, depth_shares: Array) -> float:
    """The variance above which a component is signal, that is, shared between genes.

    Selected and overdispersed genes are noisier than the rest, so the edge is that of independent
    genes with the variances observed. Components above it are taken out of those variances, which
    lowers the edge, until no more rise above it. `depth_shares` are the genes' shares of the
    total that serves as depth, if one does.
    """
    variance, loadings, df_resid = found.variance, found.loadings, found.df
    cells, by_cell = size_factors > 0, np.ones(1)
    squares = np.square(loadings, dtype=np.float64)
    edge, n_signal = np.inf, 0
    rounding = 1e-6 * max(variance[0], 1)  # Beyond the rank of the residuals, that is all there is.
    while True:
        remaining = found.gene_variances - squares[:, :n_signal] @ variance[:n_signal]
        # A component also takes away noise, from each gene in proportion to its leverage.
        # So does depth, where it is the total of the genes.
        kept = (1 - squares[:, :n_signal].sum(axis=1)) * (1 - depth_shares)
        noise = np.maximum(remaining, 0) / np.maximum(kept, 1e-3)
        if found.cell_squares is not None:
            taken = np.square(found.scores[cells, :n_signal], dtype=np.float64)
            kept = np.maximum(1 - (taken / taken.sum(axis=0)).sum(axis=1), 1e-3)
            left = (found.cell_squares[cells] - taken.sum(axis=1)) / kept
            by_cell = _trend_with_depth(left, size_factors[cells])
        limit = _marchenko_pastur_edge(noise, by_cell, max(df_resid - n_signal, 1))
        edge = min(edge, max(_EDGE_MARGIN * limit, rounding))
        n_above = min(int((variance > edge).sum()), df_resid - 1, len(loadings) - 1)
        if n_above <= n_signal:
            return edge
        n_signal = n_above


def _depth_exponent(mean: Array, phi: Array | float) -> float:
    """The power of depth with which squared residuals carry signal, from each gene's mean count.

    A fold change moves r² in proportion to μ / (1 + φμ), whose elasticity is 1 / (1 + φμ): near 1
    for UMI counts, and near 0 for deep read counts.
    """
    return float(np.mean(1 / (1 + phi * mean)))


def _noise_variance(variance: Array, total_variance: float, df_resid: int, n_genes: int) -> float:
    """The mean square left by the fewest components after which the next one looks like noise.

    At least half of the dimensions count as noise, so that a small panel keeps some to measure.
    """
    rank = np.arange(min(len(variance), min(df_resid, n_genes) // 2) + 1)
    remaining = total_variance - np.r_[0, np.cumsum(variance)][rank]
    rows, columns = df_resid - rank, n_genes - rank
    edges = remaining / columns * (1 + np.sqrt(columns / rows)) ** 2
    is_noise = np.r_[variance[rank[:-1]] <= edges[:-1], True]
    return float((remaining * df_resid / (rows * columns))[is_noise.argmax()])


def _signal_share(variance: Array, noise_variance: float, aspect: float) -> Array:
    """The share of each eigenvalue that is signal, under the spiked covariance model."""
    upper, lower = (noise_variance * (1 + sign * np.sqrt(aspect)) ** 2 for sign in (1, -1))
    signal = np.sqrt(np.maximum(variance - upper, 0) * np.maximum(variance - lower, 0))
    return np.clip(signal / variance, _MIN_SIGNAL_SHARE, 1)


class Denoiser(NamedTuple):
    """Turns exact scores into denoised, depth-free ones, each cell on its own.

    Signal shrinks towards a residual of 0 as depth falls, so z is taken from there: it is the
    exact score plus the `mean` that centring took off. A component has variance λ, of which a
    share w is signal. Signal grows with a cell's relative depth d and noise does not, so z² is
    expected to be λv, with v = dw + 1 − w. The score is

        z √(w / v) · √((4d + Σ wv) / (4d + Σ wz² / λ)).

    The first factor leaves each component the variance of its signal, at every depth. The second
    divides by the cell's own scale, as under a multivariate t distribution: cells far from the
    mean scatter more, and would otherwise be far from each other too.
    """

    mean: Array
    variance: Array
    signal_share: Array
    mean_size_factor: float
    depth_exponent: float

    @classmethod
    def estimate(
        cls, pca: Components, model: Model, mean_counts: Array, edge: float = 0
    ) -> "Denoiser":
        """From a PCA, the model and mean counts of its genes, and its noise `edge`."""
        total, df_resid, n_genes = pca.gene_variances.sum(), max(pca.df, 1), len(pca.loadings)
        # Eigenvalues beyond the rank of the residuals are rounding error, of either sign.
        variance = np.maximum(pca.variance, max(1e-12 * total, 1e-30), dtype=np.float64)
        noise_variance = max(_noise_variance(variance, total, df_resid, n_genes), 0)
        share = _signal_share(variance, noise_variance, n_genes / df_resid)
        share = np.minimum(share, np.where(variance > edge, 1, _MAX_SHARE_BELOW_EDGE))
        phi = np.average(np.nan_to_num(model.phi), axis=0, weights=model.cells_per_split)
        exponent = _depth_exponent(mean_counts * model.molecules_per_count, phi)
        return cls(pca.mean, variance, share, float(model.depths.sum() / model.n_cells), exponent)

    def depth(self, size_factors: Array) -> Array:
        """d."""
        return np.maximum(size_factors / self.mean_size_factor, _LEAST_DEPTH) ** self.depth_exponent

    def lengths(self, denoised: Array, size_factors: Array) -> Array:
        """The norm from which a cell's own scale can be recovered."""
        share, squares = self.signal_share, np.square(denoised) / self.variance.astype(np.float32)
        return np.sqrt(self.depth(size_factors) * (squares @ share) + squares @ (1 - share))

    def undo(self, denoised: Array, size_factors: Array) -> Array:
        """z."""
        share, depth = self.signal_share, self.depth(size_factors)
        expected = depth * (share @ share) + share @ (1 - share)
        excess = (expected - self.lengths(denoised, size_factors) ** 2) / _PRIOR_COMPONENTS / depth
        scale = np.maximum(1 + excess, 1e-4)[:, None]
        return denoised * np.sqrt((depth[:, None] + 1 / share - 1) / scale)

    def apply(self, scores: Array, size_factors: Array) -> Array:
        """Denoise the float32 scores of any cells in place. Empty cells lie at the origin."""
        mean = self.mean.astype(np.float32)
        for start in range(0, len(scores), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            scores[rows] = self._denoised(scores[rows] + mean, size_factors[rows])
        return scores

    def _denoised(self, scores: Array, size_factors: Array) -> Array:
        share, is_empty, depth = self.signal_share, size_factors <= 0, self.depth(size_factors)
        # z / √(v / w)
        denoised = np.add.outer(depth.astype(np.float32), (1 / share - 1).astype(np.float32))
        np.divide(scores, np.sqrt(denoised, out=denoised), out=denoised)
        weights = (share / self.variance).astype(np.float32)
        observed = np.einsum("ik,ik,k->i", scores, scores, weights)
        expected = depth * (share @ share) + share @ (1 - share)
        prior = _PRIOR_COMPONENTS * depth
        scale = np.where(is_empty, 0, np.sqrt((prior + expected) / (prior + observed)))
        denoised *= scale.astype(np.float32)[:, None]
        return denoised
