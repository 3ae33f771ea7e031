"""The one pass of a check of fit. Wherever the model allows, its cost follows the non-zeros."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.polynomial import chebyshev

from .._blocks.counts import Counts
from .._blocks.iteration import Pass, Summary
from .._blocks.parts import Block, as_dense, frozen, take
from .._kernels.compilation import Array
from .._kernels.nonzeros import (
    N_CORRECTIONS,
    N_ZERO_TERMS,
    StrataParameters,
    add_corrections,
    add_zero_terms,
)
from .._kernels.residuals import BlockParameters
from .._models.design import members
from .._models.model import Model, Strata
from .._models.nodes import PROPORTIONAL_WIDTH, SLOPED_WIDTH, DepthNodes, chebyshev_rule
from .._settings import settings


class Sample(NamedTuple):
    """The entries that the pass keeps: all of `genes` in `cells`, both ascending."""

    cells: Array
    genes: Array


class FitSums(NamedTuple):
    genes: pd.DataFrame  # sums over all cells
    cells: pd.DataFrame  # sums over the informative genes
    sample: Array  # y, μ and φ × sampled cells × sampled genes


def _as_strata(parameters: BlockParameters) -> StrataParameters:
    """Each row of means as a stratum, and each row of dispersions as a split."""
    scale, means, mean_row, phi, phi_row, by_cell = parameters
    split, by_split = np.zeros(len(means), np.int32), np.zeros((len(phi), by_cell.shape[1]))
    split[mean_row], by_split[phi_row] = phi_row, by_cell
    unused = np.empty((0, 0))
    fields = scale, mean_row, split, means, unused, unused, phi, by_split
    return StrataParameters(*map(frozen, fields))


def _keep_sample(model: Model, sample: Sample, block: Block, summary: Summary) -> None:
    """`model` is that of the sampled genes."""
    first, last = np.searchsorted(sample.cells, [block.rows.start, block.rows.stop])
    if len(rows := sample.cells[first:last] - block.rows.start):
        counts, *matrices = block.parts
        narrow = Block(block.rows, (counts, *(take(part, sample.genes) for part in matrices)))
        scale, means, mean_row, phi, phi_row, _ = model.parameters(narrow)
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
        add_zero_terms(parameters, np.ones(block.n_rows), informative, by_gene, by_cell)
        strata = _as_strata(parameters)
    else:
        strata = model.strata.of_rows(block.rows)
    by_gene = summary.sums("gene corrections", (model.n_genes, N_CORRECTIONS))
    by_cell = summary.rows("cell corrections", block.rows, (N_CORRECTIONS,))
    add_corrections(block.parts[0], strata, informative, by_gene, by_cell)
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
        add_zero_terms(parameters, weights[rows], informative, by_gene, by_cell[rows])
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
