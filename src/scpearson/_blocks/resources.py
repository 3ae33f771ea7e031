"""This machine's threads and memory, and the progress bar."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from numbers import Integral
from pathlib import Path
from threading import Lock, Thread, get_ident
from typing import Any, TypeVar

import psutil
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from .._settings import settings

Item = TypeVar("Item")
Result = TypeVar("Result")

# For cgroups v2 and v1: the mount, the files of limit and usage, and the prefix of the statistics.
_CGROUP_FILES = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_TRIFLING_BYTES = 2**20  # Asking the system takes longer than a job this small.


def count_threads(n_jobs: int | None) -> int:
    """Never more than there are cores: further threads would only add summaries."""
    from joblib import cpu_count  # It knows of affinity masks and of containers' quotas.

    if n_jobs is None or n_jobs == -1:
        return cpu_count()
    if not isinstance(n_jobs, Integral) or n_jobs < 1:
        raise ValueError(f"n_jobs must be a positive integer, or None for all cores: {n_jobs!r}.")
    return min(int(n_jobs), cpu_count())


def require_dask() -> None:
    advice = "Install scpearson with its `dask` extra. For a layer, lazy=False needs no Dask."
    try:
        import dask
    except ImportError as error:
        raise ImportError(f"Lazy data needs Dask. {advice}") from error
    if tuple(map(int, re.findall(r"\d+", dask.__version__)[:2])) < (2025, 10):
        raise ImportError(
            f"Lazy data needs Dask 2025.10 or later, not {dask.__version__}. {advice}"
        )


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


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """What each group around this process has left. The page cache gives way, so it is free."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            mount, limit, usage, prefix = _CGROUP_FILES[controller]
            own = Path(group.lstrip("/"))
            for folder in (root / mount / each for each in (own, *own.parents)):
                with suppress(OSError, ValueError):  # The group is hidden, or has no limit.
                    room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    page_cache = f"{prefix}active_file", f"{prefix}inactive_file"
                    yield room + sum(int(stats.get(name, 0)) for name in page_cache)


def available_memory(root: Path = Path("/")) -> int:
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # A container or a batch job may be allowed less.
        available = min([available, *_room_in_cgroups(root)])
    return max(available, 0)


def require_memory(size: float, what: str, advice: str) -> None:
    """Refuse a job before it allocates more than there is."""
    if size > _TRIFLING_BYTES and size > (available := available_memory()):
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


class _BlasLimits:
    """The lowest limit that any caller needs holds, and the last to leave restores the original."""

    def __init__(self) -> None:
        self.lock = Lock()
        self.requests: list[tuple[int, int]] = []  # a thread, and its limit
        self.originals: list[int] = []
        if hasattr(os, "register_at_fork"):  # Another thread may hold the lock at that moment.
            os.register_at_fork(after_in_child=lambda: setattr(self, "lock", Lock()))

    def set_in_this_thread(self, *limits: int) -> None:
        # threadpoolctl obeys only one thread until that leaves a `with`, even one over no library.
        with _blas().select(user_api=[]).limit():
            for library, original in zip(_blas().lib_controllers, self.originals, strict=True):
                if library.num_threads != (wanted := min([original, *limits])):
                    library.set_num_threads(wanted)

    def _apply(self) -> None:
        own = [limit for thread, limit in self.requests if thread == get_ident()]
        self.set_in_this_thread(*own)
        if len(own) < len(self.requests):
            # Some libraries keep a limit for each thread. This one must not keep those of others.
            other = Thread(target=self.set_in_this_thread, args=[n for _, n in self.requests])
            other.start()
            other.join()

    @contextmanager
    def __call__(self, n_threads: int) -> Iterator[None]:
        request = get_ident(), n_threads
        with self.lock:
            if not self.requests:
                self.originals = [library.num_threads or 1 for library in _blas().lib_controllers]
            self.requests.append(request)
            self._apply()
        try:
            yield
        finally:
            with self.lock:
                self.requests.remove(request)
                self._apply()


limited_blas = _BlasLimits()


@contextmanager
def serial_blas() -> Iterator[None]:
    """BLAS threads spin for a while after each call, however small, and so take cores from ours."""
    with limited_blas(1):
        yield


@contextmanager
def thread_pool(n_threads: int) -> Iterator[ThreadPoolExecutor]:
    """Threads with a serial BLAS. On leaving, work that has not begun is dropped."""
    with serial_blas():
        pool = ThreadPoolExecutor(n_threads, "scpearson", limited_blas.set_in_this_thread, (1,))
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def map_threads(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    n_threads: int,
    on_interrupt: Callable[[], None] = lambda: None,
) -> list[Result]:
    """`function` of each item, in order. The first item's error wins."""
    if n_threads == 1 or len(items) <= 1:
        return [function(item) for item in items]
    with thread_pool(n_threads) as pool:
        try:
            return list(pool.map(function, items))
        except BaseException:
            on_interrupt()
            raise


def map_with_bar(
    label: str, function: Callable[[Item], Result], items: Sequence[Item], n_threads: int
) -> list[Result]:
    def apply(item: Item) -> Result:
        result = function(item)
        bar.update()
        return result

    with progress_bar(label, len(items), "blocks") as bar:
        return map_threads(apply, items, n_threads)


def compute_here(label: str, results: list[Any], watched: list[Any], n_threads: int) -> list[Any]:
    """Compute Dask's delayed `results` on our threads. Each of the `watched` moves the bar."""
    import dask

    is_serial = dask.config.get("scheduler", None) in ("sync", "synchronous", "single-threaded")
    keys = {task.key for task in watched}
    with thread_pool(n_threads) as pool, progress_bar(label, len(keys), "tasks") as bar:
        after_task = (None, None, None, lambda key, *_: bar.update(key in keys), None)
        scheduler = "sync" if is_serial else pool
        return list(dask.compute(*results, scheduler=scheduler, callbacks=[after_task]))
