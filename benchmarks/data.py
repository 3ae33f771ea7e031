"""The real data sets, and larger ones made from them."""

import os
from collections.abc import Iterator
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

FOLDER = Path(os.environ.get("SCPEARSON_DATA", Path(__file__).parents[2] / "shared")) / "data"
CACHE = Path(os.environ.get("SCPEARSON_CACHE", Path(__file__).parent / "cache"))


def real(name: str) -> AnnData:
    return anndata.read_h5ad(FOLDER / f"{name}.h5ad")


def bare(adata: AnnData) -> AnnData:
    """The same counts, not copied, without any results."""
    return AnnData(adata.X, obs=adata.obs.copy(), var=adata.var[[]])


def _thinned_copies(kang: AnnData, n_cells: int) -> Iterator[sparse.csr_matrix]:
    """Each cell binomially thinned to between 60% and 100%."""
    rng = np.random.default_rng(0)
    for start in range(0, n_cells, kang.n_obs):
        copy = kang.X[: n_cells - start].copy()
        shares = np.repeat(rng.uniform(0.6, 1, copy.shape[0]), np.diff(copy.indptr))
        copy.data[:] = rng.binomial(copy.data.astype(np.int64), shares)
        copy.eliminate_zeros()
        yield copy


def _repeated_obs(kang: AnnData, n_cells: int) -> pd.DataFrame:
    obs = kang.obs.iloc[np.arange(n_cells) % kang.n_obs]
    return obs.set_axis(pd.Index(np.arange(n_cells).astype(str), dtype=object))


def kang_times_four() -> AnnData:
    kang = real("kang_ifnb")
    counts = sparse.vstack(list(_thinned_copies(kang, 4 * kang.n_obs)), format="csr")
    adata = AnnData(counts, obs=_repeated_obs(kang, counts.shape[0]), var=kang.var)
    return adata[:, counts.getnnz(axis=0) > 0].copy()


def kang_file(n_cells: int, compression: str | None = None) -> Path:
    """kang_ifnb thinned up to `n_cells`, written once into the cache."""
    path = CACHE / f"kang_{n_cells}_{compression or 'plain'}.h5ad"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        kang, partial = real("kang_ifnb"), path.with_suffix(".partial")
        with anndata.settings.override(allow_write_nullable_strings=True):
            AnnData(obs=_repeated_obs(kang, n_cells), var=kang.var).write_h5ad(partial)
        with h5py.File(partial, "a") as file:
            empty = sparse.csr_matrix((0, kang.n_vars), dtype=np.float32)
            options = {"compression": compression, "chunks": (2**18,), "indptr_dtype": "int64"}
            anndata.io.write_elem(file, "X", empty, dataset_kwargs=options)
            for copy in _thinned_copies(kang, n_cells):
                anndata.io.sparse_dataset(file["X"]).append(copy)
        partial.rename(path)
    return path
