"""Saving results, and reading fits made by other packages."""

from ._pydeseq2 import from_pydeseq2

__all__ = ["from_pydeseq2"]
