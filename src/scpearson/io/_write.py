"""Saving an AnnData whose matrices may still be on disk."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata
import h5py
from anndata import AnnData
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse

from .._anndata.guards import require_anndata
from .._anndata.lazy import is_dask, reads_from
from .._anndata.places import loaded
from .._settings import settings

_MAPPINGS = "layers", "obsm", "varm", "obsp", "varp"


def write(adata: AnnData, path: str | os.PathLike[str]) -> None:
    """Save an AnnData as h5ad or zarr, also if it is backed or was opened lazily.

    Matrices on disk and lazy layers are streamed, block by block. The file is written beside
    ``path`` and then renamed, so a failure leaves what was at ``path`` as it was. The file that
    ``adata`` still reads from is never replaced: that is an error. An h5ad file is written without
    compression.

    Parameters
    ----------
    adata
        In memory, backed, or from ``anndata.experimental.read_lazy``. It is not changed.
    path
        Ends in ``.h5ad`` or ``.zarr``. An earlier file of that name is replaced.

    Examples
    --------
    >>> import anndata, pathlib, tempfile, scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=50, n_genes=20, rng=0)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     scp.io.write(adata, pathlib.Path(folder, "results.h5ad"))
    ...     anndata.read_h5ad(pathlib.Path(folder, "results.h5ad")).shape
    (50, 20)
    """
    require_anndata(adata)
    suffix, target = Path(path).suffix, Path(path).expanduser().resolve()
    _check_target(adata, target, suffix)
    with TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as folder:
        new, old = Path(folder, f"new{suffix}"), Path(folder, "old")
        with anndata.settings.override(allow_write_nullable_strings=True):
            _write_new(adata, new)
        try:
            if target.is_dir():  # A rename cannot replace a folder.
                target.rename(old)
            new.replace(target)
        except BaseException:
            if old.exists() and not target.exists():
                old.rename(target)
            raise


def _check_target(adata: AnnData, target: Path, suffix: str) -> None:
    if suffix not in (".h5ad", ".zarr"):
        raise ValueError(f"The path must end in .h5ad or .zarr, but it is {target.name!r}.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist. Create it first.")
    is_zarr = any((target / name).exists() for name in ("zarr.json", ".zgroup"))
    if target.is_dir() and not is_zarr and any(target.iterdir()):
        raise FileExistsError(f"{target} is a folder, but not a zarr store. Choose another path.")
    if target.exists() and reads_from(adata, target):
        raise ValueError(
            f"This AnnData still reads its data from {target}, so that cannot be replaced. Write "
            "to another path, or load the data first with `adata.to_memory()`."
        )


def _dense(chunk: Any) -> Any:
    return chunk.toarray() if sparse.issparse(chunk) else chunk


def _streamable(value: Any) -> Any:
    """anndata streams a sparse Dask array only if its chunks span whole rows (CSC: columns)."""
    if not is_dask(value):
        return loaded(value)
    # After a `concat` of files in several formats, the chunks differ, and Dask takes all for dense.
    first = value.blocks[(0,) * value.ndim].compute()
    if not sparse.issparse(first):
        return value.map_blocks(_dense, dtype=value.dtype)
    meta = type(first)((0, 0), dtype=value.dtype)
    return value.map_blocks(type(first), meta=meta).rechunk({int(first.format == "csr"): -1})


def _streamables(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    # From anndata 0.13, the layer None is X.
    return {key: _streamable(mapping[key]) for key in mapping if key is not None}


def _write_new(adata: AnnData, path: Path) -> None:
    """anndata would load a backed X and raw whole, so they are added afterwards."""
    rest = AnnData(
        obs=loaded(adata.obs).copy(),
        var=loaded(adata.var).copy(),
        uns=loaded(dict(adata.uns)),
        **{name: _streamables(getattr(adata, name)) for name in _MAPPINGS},
    )
    (rest.write_h5ad if path.suffix == ".h5ad" else rest.write_zarr)(path)
    with _reopen(path) as root:
        _write_x(root, adata.X)
        if adata.raw is not None:
            if "raw" in root:  # zarr's placeholder for None
                del root["raw"]
            parts = {"var": loaded(adata.raw.var), "varm": _streamables(adata.raw.varm)}
            anndata.io.write_elem(root, "raw", parts)
            root["raw"].attrs["encoding-type"] = "raw"
            _write_x(root["raw"], adata.raw.X)


@contextmanager
def _reopen(path: Path) -> Iterator[Any]:
    if path.suffix == ".h5ad":
        with h5py.File(path, "r+") as file:
            yield file
    else:
        import zarr

        yield zarr.open_group(path, mode="r+", use_consolidated=False)
        zarr.consolidate_metadata(path)


def _write_x(group: Any, matrix: Any) -> None:
    if isinstance(matrix, CSRDataset | CSCDataset):
        _copy_sparse(group, matrix)
    elif isinstance(matrix, h5py.Dataset):
        _copy_dense(group, matrix)
    elif matrix is not None:
        anndata.io.write_elem(group, "X", _streamable(matrix))


def _slices(length: int, n_bytes: int) -> list[slice]:
    step = max(length * settings.block_bytes // max(n_bytes, 1), 1)
    return [slice(start, start + step) for start in range(0, length, step)]


def _copy_sparse(group: Any, matrix: Any) -> None:
    by_row = matrix.format == "csr"
    lines = _slices(matrix.shape[0 if by_row else 1], 8 * matrix.group["data"].shape[0])
    blocks = (matrix[each] if by_row else matrix[:, each] for each in lines)
    anndata.io.write_elem(group, "X", next(blocks), dataset_kwargs={"indptr_dtype": "int64"})
    for block in blocks:
        anndata.io.sparse_dataset(group["X"]).append(block)


def _copy_dense(group: Any, matrix: h5py.Dataset) -> None:
    create = group.create_dataset if isinstance(group, h5py.Group) else group.create_array
    copy = create("X", shape=matrix.shape, dtype=matrix.dtype)
    copy.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
    for rows in _slices(len(matrix), matrix.nbytes):
        copy[rows] = matrix[rows]
