"""Does a model fit? Its residuals and zeros by gene and by cell, and the technical dispersion.

It takes one pass. Wherever the model allows, its cost follows the non-zeros.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.polynomial import chebyshev
from scipy import integrate, special

from .._blocks.counts import Counts
from .._blocks.iteration import Pass, Summary
from .._blocks.parts import Block, as_dense, take
from .._kernels import nonzeros
from .._kernels.compilation import Array
from .._kernels.nonzeros import N_CORRECTIONS, N_ZERO_TERMS
from .._kernels.residuals import variance
from .._models.design import Design, LeastSquares, members, variance_of
from .._models.model import Model, Status, Strata
from .._models.nodes import PROPORTIONAL_WIDTH, SLOPED_WIDTH, DepthNodes, chebyshev_rule
from .._settings import settings
from .quantile import Uniforms, quantile_residuals

_N_TYPICAL_GENES, _ROWS_AT_ONCE = 4, 2**14
_SMALL_SPLIT = 200  # Up to here the whole hat matrix is cheap.
_SATURATED = 1e-6
_MOLECULES_PER_PARAMETER = 10  # With fewer, a gene's fit follows its single counts.
# In rarer genes r² is too skewed to judge a cell by, but the most abundant ones always serve.
_LEAST_MEAN, _MOST_ABUNDANT = 0.1, 100
_SAMPLED_ENTRIES, _LEAST_SAMPLED_GENES, _N_QUANTILES = 20_000, 200, 61
_DEPTH_BINS, _BINS_PER_DECADE = 10, 2
_PHI_GRID, _THETA_GENES = np.geomspace(1e-5, 10, 100), 2000
_PHI_SPREAD = 0.2  # the relative difference that is allowed between genes of one technical φ


class Sample(NamedTuple):
    """The entries that the pass keeps: all of `genes` in `cells`, both ascending."""

    cells: Array
    genes: Array


class FitSums(NamedTuple):
    genes: pd.DataFrame  # sums over all cells
    cells: pd.DataFrame  # sums over the informative genes
    sample: Array  # y, μ and φ × sampled cells × sampled genes


def _keep_sample(model: Model, sample: Sample, block: Block, summary: Summary) -> None:
    """`model` is that of the sampled genes."""
    first, last = np.searchsorted(sample.cells, [block.rows.start, block.rows.stop])
    if len(rows := sample.cells[first:last] - block.rows.start):
        counts, *matrices = block.parts
        narrow = Block(block.rows, (counts, *(take(part, sample.genes) for part in matrices)))
        scale, means, mean_row, phi, phi_row, *_ = model.parameters(narrow)
        y = as_dense(take(counts, sample.genes, rows))
        mu = scale[rows, None] * means[mean_row[rows]]
        summary.keep("sample", block.rows, np.stack([y, mu, phi[phi_row[rows]]]))


def _summarise(
    model: Model, informative: Array, sampled: Model, sample: Sample, block: Block, summary: Summary
) -> None:
    if model.strata is None:
        parameters = model.parameters(block)
        by_gene = summary.sums("gene zeros", (N_ZERO_TERMS, model.n_genes))
        by_cell = summary.rows("cell zeros", block.rows, (N_ZERO_TERMS,))
        nonzeros.add_zero_terms(parameters, np.ones(block.n_rows), informative, by_gene, by_cell)
    else:
        parameters = model.strata.of_rows(block.rows)
    by_gene = summary.sums("gene corrections", (model.n_genes, N_CORRECTIONS))
    by_cell = summary.rows("cell corrections", block.rows, (N_CORRECTIONS,))
    work = np.empty((2, model.n_genes))
    nonzeros.add_corrections(block.parts[0], parameters, work, informative, by_gene, by_cell)
    _keep_sample(sampled, sample, block, summary)


def _zeros_at(
    strata: Strata, informative: Array, stratum: Array, depth: Array, weights: Array
) -> tuple[Array, Array]:
    """The zero terms of real or imagined cells, as terms × genes and as cells × terms."""
    by_gene = np.zeros((N_ZERO_TERMS, len(informative)))
    by_cell = np.empty((len(depth), N_ZERO_TERMS))
    step = settings.block_bytes // (8 * len(informative)) + 1
    for rows in (slice(start, start + step) for start in range(0, len(depth), step)):
        parameters = strata.parameters(stratum[rows], depth[rows])
        nonzeros.add_zero_terms(parameters, weights[rows], informative, by_gene, by_cell[rows])
    return by_gene, by_cell


def _zeros_of_cells(strata: Strata, informative: Array, cells: Array) -> tuple[Array, Array]:
    """Interpolated over depth, unless that is inexact or no less work."""
    stratum, depth = strata.code[cells], strata.size_factors[cells]
    width = SLOPED_WIDTH if strata.is_sloped else PROPORTIONAL_WIDTH
    nodes = DepthNodes(np.log(depth), stratum, width)
    if nodes.weights.size >= len(cells) or strata.is_steep.any():
        return _zeros_at(strata, informative, stratum, depth, np.ones(len(cells)))
    n_intervals, n_nodes = nodes.weights.shape
    points = nodes.group.repeat(n_nodes), np.exp(nodes.log_size).ravel(), nodes.weights.ravel()
    by_gene, by_node = _zeros_at(strata, informative, *points)
    series = chebyshev_rule(n_nodes)[1] @ by_node.reshape(n_intervals, n_nodes, N_ZERO_TERMS)
    by_cell = np.empty((len(cells), N_ZERO_TERMS))
    for own, coefficients in zip(members(nodes.interval, n_intervals), series, strict=True):
        by_cell[own] = chebyshev.chebvander(nodes.position[own], n_nodes - 1) @ coefficients
    return by_gene, by_cell


def _sum_zeros(model: Model, is_steep: Array, informative: Array) -> tuple[Array, Array]:
    """Steep genes go apart, so that they do not keep the others from being interpolated."""
    cells, by_gene = np.flatnonzero(model.size_factors), np.zeros((N_ZERO_TERMS, model.n_genes))
    by_cell = np.zeros((len(model.size_factors), N_ZERO_TERMS))
    for genes in map(np.flatnonzero, (~is_steep, is_steep)):
        if len(genes) and (strata := model.select(genes).strata):
            by_gene[:, genes], sums = _zeros_of_cells(strata, informative[genes], cells)
            by_cell[cells] += sums
    return by_gene, by_cell


def _combined(zero_terms: Array, corrections: Array) -> pd.DataFrame:
    n, first, second, expected_zeros, sampling = zero_terms
    first_change, second_change, detected, counts = corrections
    sums = {
        "n": n.round(),
        "counts": counts,
        "residuals": first + first_change,
        "rss": np.maximum(second + second_change, 0),
        "zeros": n.round() - detected,
        "expected_zeros": np.maximum(expected_zeros, 0),
        # With a true dispersion φ and known means, the expected RSS is sampling + φ · per_phi.
        "sampling": sampling,
        "per_phi": second,
    }
    return pd.DataFrame(sums)


def sum_fit(counts: Counts, model: Model, informative: Array, sample: Sample) -> FitSums:
    """Without floor and clip, which would hide a misfit. Entries with μ = 0 do not count."""
    model, weights = replace(model, floor=np.zeros(model.n_splits)), informative.astype(np.float64)
    summarise = partial(_summarise, model, weights, model.select(sample.genes), sample)
    row_bytes = 16 * model.n_genes if model.strata is None else 8 * len(sample.genes)
    summary = counts.run(Pass("Checking the fit", summarise, row_bytes, 72 * model.n_genes))
    if model.strata is None:
        gene_zeros, cell_zeros = summary["gene zeros"], summary["cell zeros"]
    else:
        gene_zeros, cell_zeros = _sum_zeros(model, model.strata.is_steep, weights)
    return FitSums(
        _combined(gene_zeros, summary["gene corrections"].T),
        _combined(cell_zeros.T, summary["cell corrections"].T),
        np.concatenate([piece for _, piece in summary.pieces("sample")], axis=1),
    )


def _hat_values(design: Design, weights: Array) -> Array:
    fit, starts = LeastSquares(design, weights), range(0, len(weights), _ROWS_AT_ONCE)
    chunks = (design.matrix[start : start + _ROWS_AT_ONCE] for start in starts)
    return weights * np.concatenate([(fit.coordinates(x.T) ** 2).sum(axis=0) for x in chunks])


def _second_order(design: Design | None) -> float:
    """κ, from expanding the Pearson statistic of a gamma GLM in φ. It is 1 for separate groups."""
    if design is None or (n_cells := design.matrix.shape[0]) > _SMALL_SPLIT:
        return 1.0
    basis = LeastSquares(design, np.ones(n_cells)).coordinates(design.matrix.T)
    residual_maker = np.eye(n_cells) - basis.T @ basis
    kept = residual_maker.diagonal()
    loss = (2 * kept**2 - kept / 2).sum() - 1.5 * (residual_maker**3).sum()
    return max(loss / scale, 0.0) if (scale := kept @ (1 - kept)) > _SATURATED else 1.0


@dataclass(frozen=True)
class Leverage:
    model: Model

    @cached_property
    def _splits(self) -> list[tuple[Array, Design | None]]:
        occupied = filter(len, self.model.cells_by_split)
        return [(cells, self.model.split_design(cells)) for cells in occupied]

    @cached_property
    def _kappa(self) -> float:
        return float(np.mean([_second_order(design) for _, design in self._splits]))

    def expected_square(self, h: Any, phi: Any) -> Array:
        """E r² = (1 − h) / (1 + κφh) at leverage h. It is exact for equally deep replicates.

        The denominator is there because the fitted mean also enters the variance.
        """
        return np.where(h < 1 - _SATURATED, (1 - h) / (1 + self._kappa * phi * h), 0.0)

    def expected_by_cell(self, mean: Array, phi: Array) -> Array:
        """Each cell's E r², averaged over genes with these `mean` counts and dispersions.

        A gene's leverages follow its weights μ²/V, which lie between equal and proportional to
        depth. So a few typical genes, from along that range, stand for all.
        """
        model, order = self.model, np.lexsort((mean, mean * phi))
        depth = model.size_factors * (model.n_cells / model.size_factors.sum())
        expected = np.zeros(len(depth))
        for genes in np.array_split(order, min(_N_TYPICAL_GENES, len(order))):
            typical_mean, typical_phi = np.median(mean[genes]), phi[genes].mean()
            for cells, design in self._splits:
                mu, evenly = typical_mean * depth[cells], (model.rank or 0) / len(cells)
                weights = mu**2 / variance(mu, typical_phi, model.amplification[model.split[cells]])
                h = evenly if design is None else _hat_values(design, weights)
                expected[cells] += self.expected_square(h, typical_phi) * len(genes) / len(order)
        return expected


class FitCheck(NamedTuple):
    cells: pd.DataFrame  # sums over the informative genes, and "mean_square"
    by_abundance: pd.DataFrame
    by_depth: pd.DataFrame
    quantiles: pd.DataFrame
    technical_theta: float
    model_theta: float
    n_informative_genes: int


def _checkable(model: Model, molecules: Array, df: Array, rank: int) -> Array:
    """Marks the genes with enough counts whose fit went astray in no split."""
    astray = np.isin(model.status, [Status.separated, Status.not_converged]).any(axis=0)
    regular = (model.status < Status.few_cells).any(axis=0) & ~astray & (df > 0)
    least = _MOLECULES_PER_PARAMETER * max(rank, 1)
    if not (checkable := regular & (molecules * model.n_cells >= least - 1e-6)).any():
        raise ValueError(
            f"No gene can check this fit. That takes residual degrees of freedom, and {least:,} "
            "molecules in all. Widen `mask`, or fit a model with fewer parameters."
        )
    return checkable


def _draw_sample(uniforms: Uniforms, cells: Array, genes: Array) -> Sample:
    """Those with the lowest random keys, which does not depend on their order."""
    n_genes = min(max(_LEAST_SAMPLED_GENES, _SAMPLED_ENTRIES // len(cells)), len(genes))
    cells = cells[np.argsort(uniforms.cell_keys[cells])[: _SAMPLED_ENTRIES // n_genes]]
    return Sample(np.sort(cells), np.sort(genes[np.argsort(uniforms.gene_keys[genes])[:n_genes]]))


def _quantile_table(values: Array) -> pd.DataFrame:
    if not len(values):
        return pd.DataFrame({"normal": values, "observed": values})
    reach = -special.ndtri(min(10 / len(values), 0.25))  # Ten values lie beyond either end.
    normal = np.linspace(-reach, reach, _N_QUANTILES)
    return pd.DataFrame({"normal": normal, "observed": np.quantile(values, special.ndtr(normal))})


def _cube_root_variance(df: Array, h: Array, phi: Array) -> Array:
    """Of a gene's RSS over its expectation. That is about a scaled χ², whose cube root is close to
    normal with mean 1 less this variance (Wilson and Hilferty). `phi` is 0 for Poisson counts."""
    widening = (1 + phi) / ((1 + 2 * phi * h) * (1 + 3 * phi * h))
    return 2 / 9 * np.minimum(widening / df, 1)


def technical_theta(genes: pd.DataFrame, leverage: Leverage) -> float:
    """The θ of the least variable genes, as an M-estimate.

    At each φ of a grid, each gene's RSS gives a z-score. A gene far above φ is variable, and loses
    its say. One far below keeps it, since nothing varies less than the technique allows.
    """
    precise = genes.nlargest(_THETA_GENES, "counts", keep="all")
    rss, df, h, sampling, per_phi = precise[["rss", "df", "h", "sampling", "per_phi"]].to_numpy().T
    phi = _PHI_GRID[:, None]
    known_means = sampling + phi * per_phi
    ratio = rss / (known_means * leverage.expected_square(h, phi))
    share = phi * per_phi / known_means  # of the variance, and so its slope in ln φ
    noise = _cube_root_variance(df, h, phi * share)
    scale = np.sqrt(noise + (_PHI_SPREAD * share / 3) ** 2)
    z = np.maximum((np.cbrt(ratio) - 1 + noise) / scale, -1)
    score = (z * np.exp(-(z**2) / 2) * share / scale).sum(axis=1)
    # Of several roots, take the one at which the integral of the score is highest.
    best = int(integrate.cumulative_trapezoid(score, initial=0).argmax())
    if best == 0:
        return np.inf
    around = slice(best - 1, best + 2)  # The score falls through 0 here.
    return float(np.exp(-np.interp(0, -score[around], np.log(_PHI_GRID[around]))))


def _pooled(sums: pd.DataFrame) -> pd.DataFrame:
    """From the sums of sets of entries to what all the tables report."""
    statistics = {
        "residual_mean": sums["residuals"] / sums["n"],
        "residual_variance": sums["rss"] / sums["expected_rss"],
        "observed_zeros": sums["zeros"] / sums["n"],
        "expected_zeros": sums["expected_zeros"] / sums["n"],
    }
    return pd.DataFrame(statistics)


def _gene_table(genes: pd.DataFrame) -> pd.DataFrame:
    bins = np.floor(_BINS_PER_DECADE * np.log10(genes["mean_count"]) + 1e-9)
    grouped = genes.groupby(bins)
    # With few degrees of freedom, the median of a variance lies well below its mean.
    share = 1 - genes["sampling"] / genes["n"]
    noise = _cube_root_variance(genes["df"], genes["h"], genes["phi"] * share)
    centred = genes["rss"] / genes["expected_rss"] / (1 - noise) ** 3
    table = _pooled(grouped.sum()).assign(median_variance=centred.groupby(bins).median())
    table.insert(0, "mean_count", grouped["mean_count"].mean())
    table.insert(0, "n_genes", grouped.size())
    return table.reset_index(drop=True)


def cell_table(cells: pd.DataFrame, labels: Array | pd.Categorical) -> pd.DataFrame:
    """A row for each label that has cells with a mean square."""
    checked = cells["mean_square"].notna().to_numpy()
    grouped = cells[checked].groupby(labels[checked], observed=True)
    sums = grouped.sum()
    table = _pooled(sums).assign(median_mean_square=grouped["mean_square"].median())
    table.insert(0, "size_factor", sums["size_factor"] / grouped.size())
    table.insert(0, "n_cells", grouped.size())
    return table


def check_fit(counts: Counts, model: Model, mean: Array, uniforms: Uniforms) -> FitCheck:
    """`mean` is each gene's mean count, which chooses the informative genes before the pass."""
    df, rank = model.df_resid(counts)
    molecules, active = mean * model.molecules_per_count, model.size_factors > 0
    checkable = _checkable(model, molecules, df, rank)
    least = min(_LEAST_MEAN, np.sort(molecules[checkable])[-_MOST_ABUNDANT:][0])
    informative = checkable & (molecules >= least)
    sample = _draw_sample(uniforms, np.flatnonzero(active), np.flatnonzero(informative))
    genes, cells, (y, mu, phi) = sum_fit(counts, model, informative, sample)

    genes = genes.assign(df=df, mean_count=mean, informative=informative)[checkable]
    # One φ for a gene, also if it differs between splits or entries.
    genes["phi"] = ((genes["n"] - genes["sampling"]) / genes["per_phi"]).clip(lower=0)
    leverage, genes["h"] = Leverage(model), 1 - genes["df"] / genes["n"]
    genes["expected_rss"] = genes["n"] * leverage.expected_square(genes["h"], genes["phi"])
    chosen = genes[genes["informative"]]
    expected = leverage.expected_by_cell(chosen["mean_count"].to_numpy(), chosen["phi"].to_numpy())
    cells = cells.assign(expected_rss=cells["n"] * expected, size_factor=model.size_factors)
    cells["mean_square"] = variance_of(cells["rss"].to_numpy(), cells["expected_rss"].to_numpy())

    u = uniforms.select(sample.genes).of_rows(sample.cells)
    scale = np.broadcast_to(np.sqrt(expected[sample.cells, None]), u.shape)
    kept = (mu > 0) & (scale > 0)
    amplification = model.amplification[model.split[sample.cells], None]
    normal = quantile_residuals(y, mu, phi, amplification, u)[kept] / scale[kept]
    edges = np.quantile(model.size_factors[active], np.arange(1, _DEPTH_BINS) / _DEPTH_BINS)
    by_depth = cell_table(cells, np.searchsorted(edges, model.size_factors))
    model_phi = round(float(chosen["phi"].median()), 9)  # so that Poisson's is exactly 0
    return FitCheck(
        cells,
        _gene_table(genes),
        by_depth.reset_index(drop=True),
        _quantile_table(normal),
        technical_theta(chosen, leverage),
        1 / model_phi if model_phi else np.inf,
        len(chosen),
    )
