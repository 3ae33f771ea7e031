"""This machine's threads and memory, and what the user sees meanwhile: progress and warnings."""

import inspect
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from itertools import repeat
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

# For cgroups v2 and v1: the mount, the files of limit and usage, and the prefix of the statistics.
_CGROUP_FILES = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_TRIFLING_BYTES = 2**20  # Asking the system takes longer than a job this small.
_PACKAGE = str(Path(__file__).parents[1])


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


def _set_blas_threads(numbers: Iterable[int] = repeat(1)) -> None:
    # threadpoolctl obeys only one thread until that leaves a `with`, even one over no library.
    with _blas().select(user_api=[]).limit():
        for library, number in zip(_blas().lib_controllers, numbers, strict=False):
            library.set_num_threads(number)


_blas_users: list[list[int]] = []  # for each, the numbers of threads to restore
_blas_lock = Lock()
if hasattr(os, "register_at_fork"):  # Another thread may hold the lock at that moment.
    os.register_at_fork(after_in_child=lambda: globals().update(_blas_lock=Lock()))


@contextmanager
def serial_blas() -> Iterator[None]:
    """Our threads do the work. BLAS's own spin after each call, and so take cores from them."""
    with _blas_lock:
        present = [library.num_threads or 1 for library in _blas().lib_controllers]
        _blas_users.append(_blas_users[0] if _blas_users else present)
        _set_blas_threads()
    try:
        yield
    finally:
        with _blas_lock:
            original = _blas_users.pop()
            if not _blas_users:
                _set_blas_threads(original)


def limited_openmp(n_threads: int) -> Any:
    """For scikit-learn's neighbour search, which must be loaded by now."""
    return ThreadpoolController().limit(limits=n_threads, user_api="openmp")


@contextmanager
def thread_pool(n_threads: int) -> Iterator[ThreadPoolExecutor]:
    """On leaving, work that has not begun is dropped."""
    pool = ThreadPoolExecutor(n_threads, "scpearson", _set_blas_threads)  # Some keep one a thread.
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


def warn(message: str) -> None:
    frames = traceback.walk_stack(inspect.currentframe())  # `inspect.stack` can take 0.1 s.
    files = [frame.f_code.co_filename for frame, _ in frames]
    outermost = max(level for level, file in enumerate(files) if file.startswith(_PACKAGE))
    warnings.warn(message, stacklevel=outermost + 2)
