"""Settings that change how work is done, never its result."""

from dataclasses import dataclass


@dataclass(slots=True)
class Settings:
    """``scpearson.settings``: ``block_bytes``, ``cache_bytes`` and ``progress``.

    They change how work is done, never its result. The API page describes each.
    """

    block_bytes: int = 8 * 2**20
    """How much of a matrix one thread holds at a time."""

    cache_bytes: int = 256 * 2**20
    """How much of the compact copy of slow input stays in memory. The rest goes to ``TMPDIR``."""

    progress: bool = True
    """Whether steps that last over two seconds show a progress bar."""


settings = Settings()
