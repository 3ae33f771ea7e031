"""Preprocessing: from counts to a model, residuals, variable genes and PCA."""

from ._fit_nb import fit_nb
from ._highly_variable_genes import highly_variable_genes
from ._pca import PCAResult, pca
from ._pearson_residuals import ResidualsResult, corrected_counts, pearson_residuals
from ._recipe import recipe

__all__ = [
    "PCAResult",
    "ResidualsResult",
    "corrected_counts",
    "fit_nb",
    "highly_variable_genes",
    "pca",
    "pearson_residuals",
    "recipe",
]
