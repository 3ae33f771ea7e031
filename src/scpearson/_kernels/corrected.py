"""Counts that have the same unclipped residuals under another model."""

import numpy as np

from .compilation import Array, kernel, scalar_kernel
from .residuals import BlockParameters, ResidualSettings, gather, pearson, read_settings, variance
from .sparse import SparseRows, compress, row


@scalar_kernel
def _corrected(y: float, mu: float, target: float, phi: float, settings: ResidualSettings) -> float:
    spread = np.sqrt(variance(target, phi, settings.amplification))
    value = target + pearson(y, mu, phi, settings) * spread
    return np.rint(value) if value > 0 and mu > 0 else 0.0


@kernel
def fill_corrected(
    counts: SparseRows,
    model: BlockParameters,
    target: BlockParameters,
    indptr: Array,
    indices: Array,
    data: Array,
) -> None:
    """Write sparse rows, into buffers with room for every entry.

    A zero has a negative residual, so it stays 0 unless its mean under `target` is above ½.
    """
    width = counts.n_columns
    line, extent = np.zeros((1, width), np.float32), np.zeros(2, np.int64)
    genes, work = np.empty(2 * width, np.uint32), np.empty((4, 2 * width))
    y, mu, new_mu, phi = work[0], work[1], work[2], work[3]
    n_abundant, listed = 0, (-1, 0.0)
    for cell in range(len(model.scale)):
        new_scale, new_means = target.scale[cell], target.means[target.mean_row[cell]]
        if listed != (target.mean_row[cell], new_scale):
            n_abundant, listed = 0, (target.mean_row[cell], new_scale)
            for gene in range(width):
                genes[n_abundant] = gene
                n_abundant += new_scale * new_means[gene] > 0.5
        stored, values = row(counts, cell)
        own = genes[: n_abundant + len(stored)]  # Stored entries come last, and so prevail.
        for entry in range(n_abundant):
            y[entry] = 0.0
        for entry in range(len(stored)):
            own[n_abundant + entry], y[n_abundant + entry] = stored[entry], values[entry]
        means, dispersions = model.means[model.mean_row[cell]], model.phi[model.phi_row[cell]]
        gather(own, model.scale[cell], means, dispersions, mu, phi)
        gather(own, new_scale, new_means, dispersions, new_mu, phi)
        settings = read_settings(model.settings[cell])
        for entry in range(len(own)):
            y[entry] = _corrected(y[entry], mu[entry], new_mu[entry], phi[entry], settings)
        for entry in range(len(own)):
            line[0, own[entry]] = y[entry]
        compress(line, extent, indices[indptr[cell] :], data[indptr[cell] :])
        indptr[cell + 1] = indptr[cell] + extent[1]
        for gene in own:
            line[0, gene] = 0.0
