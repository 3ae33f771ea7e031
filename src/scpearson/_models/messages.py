"""Warnings that point at the user's line."""

import inspect
import warnings
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[1])


def warn(message: str) -> None:
    files = [frame.filename for frame in inspect.stack(0)]
    outermost = max(level for level, file in enumerate(files) if file.startswith(_PACKAGE))
    warnings.warn(message, stacklevel=outermost + 2)
