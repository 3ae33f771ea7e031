"""Preprocessing: from counts to a model, residuals, variable genes and PCA."""

from ._pearson_residuals import ResidualsResult, corrected_counts, pearson_residuals
from ._recipe import integrate, recipe
from ._steps import PCAResult, fit_nb, highly_variable_genes, pca

__all__ = [
    "PCAResult",
    "ResidualsResult",
    "corrected_counts",
    "fit_nb",
    "highly_variable_genes",
    "integrate",
    "pca",
    "pearson_residuals",
    "recipe",
]
