"""Every public function on every kind of data, beside the cost of reading and writing it."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import anndata
import dask.array
import matplotlib.pyplot as plt
import numpy as np
from anndata import AnnData
from scipy import sparse

import scpearson as scp

from .data import CACHE, bare, kang_times_four, real
from .measure import figure, fill_output, measure

Rows = Iterator[dict[str, str]]
Job = tuple[str, Callable[[], Any]]
_FITS = {
    "analytic": {},
    "sct_v2": {"method": "sct_v2"},
    "sct_v1": {"method": "sct_v1"},
    "glm": {"method": "glm"},
    "glm ~ factor": {"method": "glm", "design": "~ group"},
}


def _shapes() -> Iterator[tuple[str, AnnData, str | None]]:
    large = kang_times_four()
    yield "300 cells", real("pbmc3k")[:300].copy(), None
    yield "kang × 4", large, None
    yield "deep", real("cellbench_5cl_celseq2"), None
    yield "panel", scp.datasets.simulate(500_000, 300, n_groups=8, depth=200, rng=0), None
    yield "100 batches", bare(large), "batch"


def _plot(draw: Callable[..., Any], *arguments: Any) -> None:
    plt.close(draw(*arguments).figure)


def _jobs(adata: AnnData, batch: str | None) -> Iterator[Job]:
    """In an order in which each finds what it needs. Layers are computed, also if lazy."""
    rng = np.random.default_rng(0)
    adata.obs["group"] = rng.integers(4, size=adata.n_obs).astype(str)
    adata.obs["batch"] = (np.arange(adata.n_obs) * 100 // adata.n_obs).astype(str)
    adata.obs["x"] = rng.normal(size=adata.n_obs)
    bind = lambda function, **keywords: partial(function, adata, **keywords)  # noqa: E731
    for name, fit in _FITS.items():
        yield f"fit_nb, {name}", bind(scp.pp.fit_nb, split_by=batch, **fit)
        yield f"pearson_residuals, {name}", bind(scp.pp.pearson_residuals, lazy=False, out=True)
        yield f"highly_variable_genes, {name}", bind(scp.pp.highly_variable_genes, batch=batch)
        yield f"pca, {name}", bind(scp.pp.pca)
        yield f"corrected_counts, {name}", bind(scp.pp.corrected_counts, lazy=False, out=True)
    for flavor in ("seurat", "scanpy", "recommended"):
        yield f"recipe, {flavor}", bind(scp.pp.recipe, flavor=flavor, batch=batch)
    yield "deviance selection", bind(scp.pp.highly_variable_genes, statistic="deviance", out=True)
    yield "check_fit", bind(scp.tl.check_fit, by=batch)
    yield "project", bind(scp.tl.project, reference=adata, out=True)
    yield "project, integrate", bind(scp.tl.project, reference=adata, integrate=True, out=True)
    yield "recipe, integrate", bind(scp.pp.recipe, batch=batch or "group", integrate=True)
    genes = adata.var_names[np.argsort(np.asarray(adata.var["means"]))[::-1][:10]]
    yield "get.residuals, 10 genes", bind(scp.get.residuals, genes=genes)
    yield "the same, quantile", bind(scp.get.residuals, genes=genes, kind="quantile", rng=0)
    yield "the same, regressed", bind(scp.get.residuals, genes=genes, regress_out="x")
    yield "get.fitted_means, 10 genes", bind(scp.get.fitted_means, genes=genes)
    yield "residual_variance", bind(scp.tl.residual_variance, design=f"~ {batch or 'group'} + x")
    yield "pl.residual_variance", partial(_plot, scp.pl.residual_variance, adata)
    yield "pl.spectrum", partial(_plot, scp.pl.spectrum, adata)
    yield "pl.dispersion", partial(_plot, scp.pl.dispersion, adata)
    yield "pl.gene_fit", partial(_plot, scp.pl.gene_fit, adata, genes[0])
    yield "pl.residuals", partial(_plot, scp.pl.residuals, adata, genes[0])


def _read(counts: Any) -> Any:
    """Copy a matrix, or read it, and take its gene totals."""
    whole = counts.compute() if hasattr(counts, "compute") else counts[:].copy()
    return whole.sum(axis=0)


def _table(cases: Iterator[tuple[str, AnnData, str | None]]) -> Rows:
    cells: dict[str, dict[str, str]] = {}
    for case, adata, batch in cases:
        floors = [
            ("*read and sum the counts*", partial(_read, adata.X)),
            ("*fill a dense layer*", partial(fill_output, adata.shape)),
        ]
        for jobs in (floors, _jobs(adata, batch)):
            for name, work in jobs:
                cost = measure(work, repeats=3, patience=1.5)
                text = f"{figure(cost.seconds, 2)} s, {max(cost.megabytes, 0):,.0f} MB"
                print(f"{case}: {name}: {text}", file=sys.stderr)
                cells.setdefault(name, {"Work": name})[case] = text
    yield from cells.values()


def functions() -> Rows:
    return _table(_shapes())


def _containers() -> Iterator[tuple[str, AnnData, None]]:
    kang = real("kang_ifnb")
    CACHE.mkdir(exist_ok=True)
    with anndata.settings.override(allow_write_nullable_strings=True):
        kang.write_h5ad(CACHE / "kang.h5ad")
        kang.write_zarr(CACHE / "kang.zarr")
    chunks = dask.array.from_array(
        kang.X, (2000, -1), asarray=False, meta=sparse.csr_matrix((0, 0))
    )
    in_memory = {"CSR": kang.X, "CSC": kang.X.tocsc(), "dense": kang.X.toarray(), "Dask": chunks}
    for name, counts in in_memory.items():
        yield name, AnnData(counts, obs=kang.obs.copy(), var=kang.var.copy()), None
    yield "backed", anndata.read_h5ad(CACHE / "kang.h5ad", backed="r"), None
    for suffix in ("h5ad", "zarr"):
        adata = anndata.experimental.read_lazy(CACHE / f"kang.{suffix}")
        adata.obs = adata.obs.to_memory()
        yield f"lazy {suffix}", adata, None


def containers() -> Rows:
    return _table(_containers())
