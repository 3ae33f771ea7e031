"""Warnings that point at the user's line."""

import inspect
import traceback
import warnings
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[1])


def warn(message: str) -> None:
    frames = traceback.walk_stack(inspect.currentframe())  # `inspect.stack` can take 0.1 s.
    files = [frame.f_code.co_filename for frame, _ in frames]
    outermost = max(level for level, file in enumerate(files) if file.startswith(_PACKAGE))
    warnings.warn(message, stacklevel=outermost + 2)
