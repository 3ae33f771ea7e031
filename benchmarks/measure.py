"""Wall time and peak resident memory of one call."""

import ctypes
import gc
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from scpearson._blocks.resources import count_threads, map_threads


class Cost(NamedTuple):
    seconds: float
    megabytes: float = np.nan  # the peak, above what was in use before


def resident_megabytes(field: str = "VmRSS") -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def _once(work: Callable[[], Any]) -> Cost:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Memory that the allocator has kept would hide the peak.
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident_megabytes(), time.perf_counter()
    result = work()  # noqa: F841  (Freeing it is not part of the time.)
    return Cost(time.perf_counter() - start, resident_megabytes("VmHWM") - before)


def measure(
    work: Callable[[], Any], repeats: int = 9, patience: float = 8, warm: bool = False
) -> Cost:
    """The medians of up to `repeats` runs, for about `patience` seconds.

    Unless all is `warm`, a first run compiles and imports, and does not count.
    """
    costs: list[Cost] = []
    if not warm:
        _once(work)
    while len(costs) < repeats and sum(cost.seconds for cost in costs) < patience:
        costs.append(_once(work))
    return Cost(*np.median(costs, axis=0))


def in_new_process(code: str, **environment: str) -> str:
    """What it prints."""
    settings = [f"{name}={value}" for name, value in environment.items()]
    command = "env", *settings, sys.executable, "-W", "ignore", "-c", code
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def in_r(work: str, values: Any, obs: pd.DataFrame) -> Cost:
    """Run one of the calls in peers.R on cells × genes. NaN if R is not installed."""
    if shutil.which("Rscript") is None:
        return Cost(np.nan)
    with TemporaryDirectory() as folder:
        dense = values.toarray() if sparse.issparse(values) else values
        dense.astype(np.float64).tofile(f"{folder}/values")
        obs.to_csv(f"{folder}/obs.csv")
        command = "Rscript", str(Path(__file__).with_name("peers.R")), work, folder
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return Cost(float(output.split()[-1]))


def fill_output(shape: tuple[int, int]) -> np.ndarray:
    """The least that writing a float32 layer can cost."""
    out = np.empty(shape, np.float32)
    n_threads = count_threads(None)
    map_threads(lambda part: part.fill(1), np.array_split(out, n_threads), n_threads)
    return out


def figure(value: float, digits: int = 3) -> str:
    if np.isnan(value):
        return ""
    return f"{float(f'{value:.{digits}g}'):,g}"


def row(work: str, ours: Cost, peer: str = "", theirs: Cost | None = None) -> dict[str, str]:
    theirs = theirs or Cost(np.nan)
    return {
        "Work": work,
        "Seconds": figure(ours.seconds),
        "Extra MB": figure(np.round(ours.megabytes)),
        "Beside": peer,
        "Its seconds": figure(theirs.seconds),
        "Its extra MB": figure(np.round(theirs.megabytes)),
        "Its time / ours": figure(theirs.seconds / ours.seconds),
    }
