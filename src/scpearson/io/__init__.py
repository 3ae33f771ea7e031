"""Saving results, and reading fits made by other packages."""

from ._pydeseq2 import from_pydeseq2
from ._write import write

__all__ = ["from_pydeseq2", "write"]
