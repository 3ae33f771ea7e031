"""Atlases as they are saved: compressed, in many files, by column, and ten million cells long."""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import anndata
import dask
import numpy as np
import scanpy as sc
from anndata import AnnData
from anndata.experimental import read_lazy
from distributed import Client, LocalCluster

import scpearson as scp

from .data import in_samples, kang_file, repeated_file
from .measure import Cost, figure, measure, resident_megabytes

Rows = Iterator[dict[str, str]]
Result = tuple[Cost, float]  # with the peak resident megabytes of the whole process
Load = Callable[..., Any]
MILLION, ATLAS, STUDY, WARM_UP = 1_000_000, 200_000, 100_000, 10_000

_backed = partial(anndata.read_h5ad, backed="r")


def _n_samples(adata: AnnData) -> int:
    return {MILLION: 200, STUDY: 60}.get(adata.n_obs, 4)


def _integrate(adata: AnnData) -> None:
    scp.pp.recipe(in_samples(adata, _n_samples(adata)), batch="sample", integrate=True)


def _harmony(adata: AnnData) -> None:
    scp.pp.recipe(in_samples(adata, _n_samples(adata)), batch="sample")
    sc.pp.harmony_integrate(adata, "obs.sample")


@cache
def _reference() -> AnnData:
    scp.pp.recipe(reference := anndata.read_h5ad(kang_file(WARM_UP)))
    return reference


def _project(adata: AnnData, integrate: bool = False) -> None:
    scp.tl.project(adata, _reference(), integrate=integrate)


_project_as_sample = partial(_project, integrate=True)


def _filtered(*paths: Path) -> AnnData:
    parts = [read_lazy(path) for path in paths]
    for part in parts:
        part.obs = part.obs.to_memory()
    adata = anndata.concat(parts, index_unique="-")
    return adata[np.random.default_rng(0).random(adata.n_obs) < 0.8].copy()


def _filtered_in_memory(*paths: Path) -> AnnData:
    return _filtered(*paths).to_memory()


def _files(n_cells: int, kind: str) -> list[Path]:
    if kind == "five files":  # Four fifths of their cells are kept.
        return [kang_file(n_cells // 4, seed=seed) for seed in range(5)]
    if kind == "repeated":
        return [repeated_file(kang_file(min(n_cells, MILLION)), max(n_cells // MILLION, 1))]
    return [kang_file(n_cells, kind)]


def _cache_pages(paths: list[Path]) -> None:
    for path in paths:
        for each in filter(Path.is_file, [path, *path.rglob("*")]):
            with each.open("rb") as file:
                while file.read(2**24):
                    pass


def _measure_here(work: Any, load: Load, n_cells: int, kind: str) -> Result:
    scp.settings.progress = False
    warnings.simplefilter("ignore")
    work(load(*_files(WARM_UP, kind)))  # to compile and import
    _cache_pages([kang_file(MILLION)] if kind == "repeated" else _files(n_cells, kind))
    cost = measure(partial(work, load(*_files(n_cells, kind))), repeats=3, patience=6, warm=True)
    return cost, resident_megabytes("VmHWM")


@cache
def _isolated(work: Any, load: Load, n_cells: int, kind: str) -> Result:
    """`work(load(*files))` in a process that does nothing else."""
    for size in (WARM_UP, n_cells):  # Writing the files must not count in its peak.
        _files(size, kind)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure_here, work, load, n_cells, kind).result()


def _row(name: str, n_cells: int, ours: Result, peer: str, theirs: Result) -> dict[str, str]:
    return {
        "Input": name,
        "Cells": f"{n_cells:,}",
        "Seconds": figure(ours[0].seconds),
        "Peak resident MB": figure(ours[1]),
        "Beside": peer,
        "Its seconds": figure(theirs[0].seconds),
        "Our time / its": figure(ours[0].seconds / theirs[0].seconds),
    }


def _beside_memory(name: str, n_cells: int, load: Load, kind: str = "plain") -> dict[str, str]:
    ours = _isolated(scp.pp.recipe, load, n_cells, kind)
    if kind == "five files":
        theirs = _isolated(scp.pp.recipe, _filtered_in_memory, n_cells, kind)
    else:
        theirs = _isolated(scp.pp.recipe, anndata.read_h5ad, n_cells, "plain")
    return _row(name, n_cells, ours, "`recipe` in memory", theirs)


def _beside_loading(name: str, n_cells: int, kind: str = "gzip") -> dict[str, str]:
    ours = _isolated(scp.pp.recipe, _backed, n_cells, kind)
    return _row(
        name, n_cells, ours, "`read_h5ad`", _isolated(anndata.read_h5ad, Path, n_cells, kind)
    )


def atlas() -> Rows:
    """Each way to save 200,000 cells."""
    yield _beside_loading("backed, gzip", ATLAS)
    yield _beside_memory("backed, CSC", ATLAS, _backed, "csc")
    yield _beside_memory("`read_lazy`, zarr", ATLAS, read_lazy, "zarr")
    yield _beside_memory("`read_lazy`, five files, filtered", ATLAS, _filtered, "five files")


def million() -> Rows:
    plain, ours = (
        _isolated(work, _backed, MILLION, "plain") for work in (scp.pp.recipe, _integrate)
    )
    yield _row("backed", MILLION, plain, "", (Cost(np.nan), np.nan))
    yield _row("backed, 200 samples, `integrate`", MILLION, ours, "the plain recipe", plain)


def samples() -> Rows:
    cost = partial(_isolated, load=_backed, n_cells=STUDY, kind="plain")
    ours, peer = cost(_integrate), "`recipe(batch=...)` and Harmony"
    yield _row("backed, 60 samples, `integrate`", STUDY, ours, peer, cost(_harmony))
    for name, work in (("`project`", _project), ("`project`, `integrate`", _project_as_sample)):
        yield _row(f"backed, {name}", STUDY, cost(work), "`recipe`", cost(scp.pp.recipe))


def ten_million() -> Rows:
    """The file of a million cells ten times over, beyond 2³² non-zeros, beside it once."""
    ours, once = (
        _isolated(scp.pp.recipe, _backed, size, "repeated") for size in (10 * MILLION, MILLION)
    )
    yield _row("backed", 10 * MILLION, ours, "a million cells", once)


def cluster() -> Rows:
    """Two worker processes. The peak is that of the larger."""
    dask.config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None})
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as workers, Client(workers) as client:
        cost, _ = _measure_here(scp.pp.recipe, _backed, ATLAS, "gzip")
        peak = max(client.run(resident_megabytes, "VmHWM").values())
    threads = _isolated(scp.pp.recipe, _backed, ATLAS, "gzip")
    yield _row("backed, gzip, `LocalCluster`", ATLAS, (cost, peak), "threads", threads)
