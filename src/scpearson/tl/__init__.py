"""Tools: checks of fit, linear models for any layer, and projection into a reference."""

from ._check_fit import check_fit
from ._project import project
from ._residual_variance import residual_variance

__all__ = ["check_fit", "project", "residual_variance"]
