"""This machine's threads and memory, and the progress bar."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from numbers import Integral
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar

import psutil
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from .._settings import settings

Item = TypeVar("Item")
Result = TypeVar("Result")


def count_threads(n_jobs: int | None) -> int:
    if n_jobs is None or n_jobs == -1:
        from joblib import cpu_count  # It knows of affinity masks and of containers' quotas.

        return cpu_count()
    if not isinstance(n_jobs, Integral) or n_jobs < 1:
        raise ValueError(f"n_jobs must be a positive integer, or None for all cores: {n_jobs!r}.")
    return int(n_jobs)


def available_memory() -> int:
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # A container or a batch job may be allowed less.
        group = Path(
            "/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().split(":")[-1].strip()
        )
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):
                limit = int((folder / "memory.max").read_text())
                available = min(available, limit - psutil.Process().memory_info().rss)
    return max(available, 0)


def require_memory(size: float, what: str, advice: str) -> None:
    """Refuse a job before it allocates more than there is."""
    if size > (available := available_memory()):
        raise MemoryError(
            f"{what} needs {size / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB is "
            f"available. {advice}"
        )


def progress_bar(label: str, total: int, unit: str = "cells") -> tqdm:
    return tqdm(
        desc=label,
        total=total,
        unit=f" {unit}",
        delay=2,
        leave=False,
        disable=not settings.progress,
    )


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (SciPy has a BLAS of its own, which must be loaded to be found.)

    return ThreadpoolController().select(user_api="blas")


class _SerialBlas:
    """Holds BLAS to one thread, process-wide, while any caller needs that.

    Its threads spin for a while after each call, however small, and so take cores from ours.
    """

    def __init__(self) -> None:
        self.lock, self.users = Lock(), 0
        self.limit: Any = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self.lock:
            if self.users == 0:
                self.limit = _blas().limit(limits=1)
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if self.users == 0:
                    self.limit.restore_original_limits()


serial_blas = _SerialBlas()
if hasattr(os, "register_at_fork"):  # Another thread may hold the lock at the moment of a fork.
    os.register_at_fork(after_in_child=lambda: setattr(serial_blas, "lock", Lock()))


def map_threads(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    n_threads: int,
    on_interrupt: Callable[[], None] = lambda: None,
) -> list[Result]:
    """`function` of each item, in order. The first item's error wins."""
    if n_threads == 1 or len(items) <= 1:
        return [function(item) for item in items]
    with serial_blas(), ThreadPoolExecutor(n_threads) as pool:
        try:
            return list(pool.map(function, items))
        except BaseException:
            on_interrupt()
            pool.shutdown(cancel_futures=True)
            raise
