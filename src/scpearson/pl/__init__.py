"""Plots. Each returns the axes that it drew into, or its figure if it has several panels."""

from ._cells import gene_fit, residuals
from ._check_fit import check_fit
from ._genes import dispersion, residual_variance, spectrum

__all__ = ["check_fit", "dispersion", "gene_fit", "residual_variance", "residuals", "spectrum"]
