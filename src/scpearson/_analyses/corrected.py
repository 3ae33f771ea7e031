"""Counts as they would be at one common depth."""

from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from .._blocks.counts import Counts
from .._blocks.parts import Block, allocate, to_scipy, trimmed
from .._blocks.passes import Pass
from .._blocks.summary import Summary
from .._kernels.corrected import fill_corrected
from .._models.model import Model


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


def _keep(model: Model, target: Model, block: Block, summary: Summary) -> None:
    summary.keep("corrected", block.rows, _correct(model, target, block))


def corrected_counts(counts: Counts, model: Model, depth: float, *, lazy: bool) -> Any:
    target = model.at_depth(depth)
    if lazy:
        meta = sparse.csr_matrix((0, model.n_genes), dtype=np.float32)
        return counts.lazy(partial(_correct, model, target), counts.run(fingerprint=True), meta)
    job = Pass("Correcting counts", partial(_keep, model, target), row_bytes=8 * model.n_genes)
    return sparse.vstack([piece for _, piece in counts.run(job).pieces("corrected")], format="csr")
