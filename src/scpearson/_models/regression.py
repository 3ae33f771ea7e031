"""Means that follow from coefficients."""

from .model import Regression

__all__ = ["Regression"]
