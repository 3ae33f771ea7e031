"""Plots. Each draws into ``ax`` or a new figure, and returns the axes."""

from ._cells import gene_fit, residuals
from ._genes import dispersion, residual_variance

__all__ = ["dispersion", "gene_fit", "residual_variance", "residuals"]
