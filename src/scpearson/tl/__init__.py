"""Tools: linear models for any layer, and projection into a reference."""

from ._project import project
from ._residual_variance import residual_variance

__all__ = ["project", "residual_variance"]
