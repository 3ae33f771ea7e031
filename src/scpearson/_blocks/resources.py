"""This machine's threads and memory, and the progress bar."""

import ctypes
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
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

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for these options


def count_threads(n_jobs: int | None) -> int:
    if n_jobs is None or n_jobs == -1:
        from joblib import cpu_count  # It knows of affinity masks and of containers' quotas.

        return cpu_count()
    if not isinstance(n_jobs, Integral) or n_jobs < 1:
        raise ValueError(f"n_jobs must be a positive integer, or None for all cores: {n_jobs!r}.")
    return int(n_jobs)


def active_client() -> Any:
    """The `dask.distributed` client that Dask would compute with, if there is one.

    Within a worker's task there is none: waiting there for other tasks could block all workers.
    """
    if "distributed" not in sys.modules:
        return None
    from dask.base import get_scheduler
    from distributed import get_worker

    with suppress(ValueError):
        get_worker()
        return None
    client = getattr(get_scheduler(), "__self__", None)
    return client if hasattr(client, "gather") else None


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


class _ProcessWide:
    """A change to the whole process, which holds while any caller needs it.

    `change` is a generator that makes the change, yields, and undoes it.
    """

    def __init__(self, change: Callable[[], Iterator[None]]) -> None:
        self.change, self.undo = contextmanager(change), ExitStack()
        self.lock, self.users = Lock(), 0
        if hasattr(os, "register_at_fork"):  # Another thread may hold the lock at that moment.
            os.register_at_fork(after_in_child=lambda: setattr(self, "lock", Lock()))

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self.lock:
            if self.users == 0:
                self.undo.enter_context(self.change())
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if self.users == 0:
                    self.undo.close()


@_ProcessWide
def serial_blas() -> Iterator[None]:
    """BLAS threads spin for a while after each call, however small, and so take cores from ours."""
    with _blas().limit(limits=1):
        yield


@_ProcessWide
def recycled_memory() -> Iterator[None]:
    """Let one block reuse the memory of the last, where the allocator was told not to.

    Dask starts its workers with a glibc that returns every freed array to the system. Faulting
    the pages in again for each block takes as long as all our work.
    """
    threshold = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not threshold.isdigit() or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_TRIM_THRESHOLD, 2**27)
    libc.mallopt(_MMAP_THRESHOLD, 2**25)
    yield
    libc.mallopt(_TRIM_THRESHOLD, int(threshold))
    libc.mallopt(_MMAP_THRESHOLD, int(os.environ.get("MALLOC_MMAP_THRESHOLD_", 2**17)))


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
