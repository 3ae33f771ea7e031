"""Plots. Each draws into ``ax`` or a new figure, and returns the axes."""

from ._cells import gene_fit, residuals
from ._check_fit import check_fit
from ._genes import dispersion, residual_variance

__all__ = ["check_fit", "dispersion", "gene_fit", "residual_variance", "residuals"]
