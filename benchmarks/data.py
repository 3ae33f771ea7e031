"""The real data sets, and larger ones made from them."""

import os
from collections.abc import Callable, Iterator
from functools import lru_cache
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


def _thinned_copies(kang: AnnData, n_cells: int, seed: int) -> Iterator[sparse.csr_matrix]:
    """Each cell binomially thinned to between 60% and 100%."""
    rng = np.random.default_rng(seed)
    for start in range(0, n_cells, kang.n_obs):
        copy = kang.X[: n_cells - start].copy()
        shares = np.repeat(rng.uniform(0.6, 1, copy.shape[0]), np.diff(copy.indptr))
        copy.data[:] = rng.binomial(copy.data.astype(np.int64), shares)
        copy.eliminate_zeros()
        yield copy


def _repeated_obs(kang: AnnData, n_cells: int) -> pd.DataFrame:
    obs = kang.obs.iloc[np.arange(n_cells) % kang.n_obs]
    return obs.set_axis(pd.Index(np.arange(n_cells).astype(str), dtype=object))


@lru_cache(maxsize=1)
def _thinned_kang(n_cells: int, seed: int = 0) -> AnnData:
    kang = real("kang_ifnb")
    counts = sparse.vstack(list(_thinned_copies(kang, n_cells, seed)), format="csr")
    return AnnData(counts, obs=_repeated_obs(kang, n_cells), var=kang.var)


def kang_times_four() -> AnnData:
    adata = _thinned_kang(4 * real("kang_ifnb").n_obs)
    return adata[:, adata.X.getnnz(axis=0) > 0].copy()


def stacked(name: str, n_cells: int) -> AnnData:
    """Thinned copies of a real set."""
    source = real(name)
    return AnnData(sparse.vstack(list(_thinned_copies(source, n_cells, 0)), format="csr"))


def in_samples(adata: AnnData, n_samples: int) -> AnnData:
    """With runs of cells as ``obs["sample"]``."""
    codes = np.arange(adata.n_obs) * n_samples // adata.n_obs
    adata.obs["sample"] = pd.Categorical(codes.astype(str))
    return adata


def _written_once(name: str, write: Callable[[Path], None]) -> Path:
    if not (path := CACHE / name).exists():
        CACHE.mkdir(exist_ok=True)
        with anndata.settings.override(allow_write_nullable_strings=True):
            write(unfinished := path.with_stem("unfinished"))
        unfinished.rename(path)
    return path


def kang_file(n_cells: int, kind: str = "plain", seed: int = 0) -> Path:
    """kang_ifnb thinned up to `n_cells`, as anndata writes it.

    `kind` is "plain", "gzip", "csc" or "zarr".
    """

    def write(path: Path) -> None:
        adata = bare(_thinned_kang(n_cells, seed))
        if kind == "csc":
            adata.X = adata.X.tocsc()
        if kind == "zarr":
            adata.write_zarr(path)
        else:
            adata.write_h5ad(path, compression="gzip" if kind == "gzip" else None)

    suffix = "zarr" if kind == "zarr" else "h5ad"
    return _written_once(f"kang_{n_cells}_{kind}_{seed}.{suffix}", write)


def repeated_file(source: Path, repeats: int) -> Path:
    """An h5ad file whose counts are those of `source` several times, as HDF5 virtual datasets."""

    def write(path: Path) -> None:
        once = anndata.read_h5ad(source, backed="r")
        AnnData(obs=_repeated_obs(once, repeats * once.n_obs), var=once.var).write_h5ad(path)
        with h5py.File(path, "a") as file:
            counts, group = once.file["X"], file.create_group("X")
            group.attrs.update({**counts.attrs, "shape": (repeats * once.n_obs, once.n_vars)})
            lengths = np.tile(np.diff(counts["indptr"]), repeats)
            group["indptr"] = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
            for name in ("indices", "data"):
                size = len(counts[name])
                layout = h5py.VirtualLayout((repeats * size,), counts[name].dtype)
                for start in range(0, repeats * size, size):
                    layout[start : start + size] = h5py.VirtualSource(counts[name])
                group.create_virtual_dataset(name, layout)

    return _written_once(f"{source.stem}_times_{repeats}.h5ad", write)
