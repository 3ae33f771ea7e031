"""Up to a million cells from disk, through a cluster, and beyond 2³¹ non-zeros."""

from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import anndata
import dask
import dask.array
import h5py
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc
from distributed import Client, LocalCluster
from scipy import sparse

import scpearson as scp

from .data import kang_file
from .measure import Cost, figure, measure, resident_megabytes

Rows = Iterator[dict[str, str]]
MILLION = 1_000_000
PLOT = Path(__file__).parents[1] / "docs" / "results" / "growth.png"
_backed = partial(anndata.read_h5ad, backed="r")


def _measure_here(load: Callable[[Path], Any], path: Path, work: Any) -> tuple[Cost, float]:
    scp.settings.progress = False
    work(load(kang_file(10_000)))  # to compile and import
    with path.open("rb") as file:  # into the page cache
        while file.read(2**24):
            pass
    cost = measure(partial(work, load(path)), repeats=3, patience=26, warm=True)
    return cost, resident_megabytes("VmHWM")


def _isolated(load: Callable[[Path], Any], path: Path, work: Any) -> tuple[Cost, float]:
    """The cost, and the peak resident memory of a whole process that does nothing else."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure_here, load, path, work).result()


def _read_through(adata: anndata.AnnData) -> None:
    with h5py.File(adata.filename) as file:
        for dataset in (file["X/indices"], file["X/data"]):
            for start in range(0, len(dataset), 2**20):
                dataset[start : start + 2**20]


def _row(work: str, cost: Cost, peak: float) -> dict[str, str]:
    return {"Work": work, "Seconds": figure(cost.seconds), "Peak resident MB": figure(peak)}


def disk() -> Rows:
    plain, packed, recipe = kang_file(MILLION), kang_file(MILLION, "gzip"), scp.pp.recipe
    lazily = anndata.experimental.read_lazy
    for name, load, path, work in (
        ("recipe, in memory", anndata.read_h5ad, plain, recipe),
        ("recipe, backed", _backed, plain, recipe),
        ('recipe, backed, flavor="seurat"', _backed, plain, partial(recipe, flavor="seurat")),
        ("recipe, `read_lazy`, threads", lazily, plain, recipe),
        ("reading the file once", _backed, plain, _read_through),
        ("recipe, backed, gzip", _backed, packed, recipe),
        ("reading the gzip file once", _backed, packed, _read_through),
    ):
        yield _row(name, *_isolated(load, path, work))
    for n_workers, name, load, path in (
        (1, "backed", _backed, plain),
        (2, "backed", _backed, plain),
        (1, "`read_lazy`", lazily, plain),
        (2, "`read_lazy`", lazily, plain),
        (2, "backed, gzip", _backed, packed),
    ):
        options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        with LocalCluster(n_workers=n_workers, **options) as cluster, Client(cluster) as client:
            cost, _ = _measure_here(load, path, recipe)
            peak = max(client.run(resident_megabytes, "VmHWM").values())
        yield _row(f"recipe, {name}, `LocalCluster` of {n_workers}", cost, peak)


def _steps(adata: anndata.AnnData, method: str) -> None:
    scp.pp.fit_nb(adata, method=method)
    scp.pp.highly_variable_genes(adata)
    scp.pp.pca(adata)


def _scanpy(adata: anndata.AnnData) -> None:
    sc.experimental.pp.recipe_pearson_residuals(adata, n_top_genes=2000)


def growth() -> Rows:
    """Fit, selection and PCA from a backed file. This also redraws the plot in the docs."""
    sizes = 10_000, 30_000, 100_000, MILLION
    cases = {
        method: (_backed, partial(_steps, method=method), sizes)
        for method in ("analytic", "sct_v2", "sct_v1", "glm")
    }
    cases["scanpy, in memory"] = anndata.read_h5ad, _scanpy, sizes[:3]
    panels = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")[1]
    for name, (load, work, own) in cases.items():
        costs = [_isolated(load, kang_file(size), work) for size in own]
        seconds, peaks = [cost.seconds for cost, _ in costs], [peak for _, peak in costs]
        for ax, values in zip(panels, (seconds, peaks), strict=True):
            ax.loglog(own, values, "o-", label=name)
        texts = (
            f"{figure(s)} s, {figure(peak)} MB" for s, peak in zip(seconds, peaks, strict=True)
        )
        yield {
            "Model": name,
            **{f"{size:,} cells": text for size, text in zip(own, texts, strict=True)},
        }
    for ax, label in zip(panels, ("Seconds", "Peak resident MB"), strict=True):
        ax.set(xlabel="Cells", ylabel=label)
    panels[1].legend(frameon=False)
    plt.savefig(PLOT, dpi=110)


def many_non_zeros() -> Rows:
    """One chunk, repeated. The variances of the whole must then follow from those of the chunk."""
    small = scp.datasets.simulate(4000, 2000, n_groups=4, depth=4000, rng=0)
    repeats = 2**31 // small.X.nnz + 1
    shared, meta = dask.delayed(small.X), sparse.csr_matrix((0, 0), dtype=np.float32)
    chunks = [
        dask.array.from_delayed(shared.copy(), small.shape, meta=meta) for _ in range(repeats)
    ]
    obs = pd.DataFrame(index=np.arange(repeats * small.n_obs).astype(str))
    large = anndata.AnnData(dask.array.concatenate(chunks), obs=obs, var=small.var)

    def select(adata: anndata.AnnData) -> None:
        scp.pp.fit_nb(adata, clip=10)
        scp.pp.highly_variable_genes(adata)

    select(small)
    cost = measure(partial(select, large), repeats=1, warm=True)
    error = np.abs(large.var["residual_variances"] / small.var["residual_variances"] - 1).max()
    yield {
        "Work": "fit and selection",
        "Cells": f"{large.n_obs:,}",
        "Non-zeros": f"{repeats * small.X.nnz:,}",
        "Seconds": figure(cost.seconds),
        "Extra MB": figure(cost.megabytes),
        "Largest relative error": f"{error:.0e}",
    }
