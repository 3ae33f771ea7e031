"""Saving an AnnData whose matrices may still be on disk."""

import asyncio
import errno
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.abc import CSCDataset, CSRDataset
from anndata.experimental import write_dispatched
from anndata.experimental.backed import CategoricalArray, Dataset2D, MaskedArray
from scipy import sparse

from .._anndata.guards import require_anndata
from .._blocks.files import paths_in
from .._blocks.matrices import is_dask
from .._settings import settings

_MAPPINGS = "layers", "obsm", "varm", "obsp", "varp"
_ON_DISK = Dataset2D, MaskedArray, CategoricalArray, CSRDataset, CSCDataset, h5py.Dataset
_NEW, _OLD = "unfinished", "previous"  # all that a partial folder holds
_TAKES_ANY_NAME = hasattr(anndata, "WriteCompat")  # from anndata 0.14


def write(adata: AnnData, path: str | os.PathLike[str]) -> None:
    """Save an AnnData as h5ad or zarr, also if it is backed or was opened lazily.

    Matrices on disk and lazy layers are streamed, block by block. The file that ``adata`` still
    reads from is never replaced: that is an error. An h5ad file is written without compression.

    The file is written in a private folder beside ``path``, such as ``results.h5ad.partial``, and
    then renamed, so a failure leaves what was at ``path`` as it was. Only a killed process leaves
    that folder behind, and the next write to ``path`` removes it. So two processes must not write
    to one path at once.

    With anndata 0.14, names such as ``CD4/CD8`` are stored in a way that older versions cannot
    read. Older versions take them only in the obs, var and uns of an h5ad file.

    Parameters
    ----------
    adata
        In memory, backed, or from ``anndata.experimental.read_lazy``. It is not changed.
    path
        Ends in ``.h5ad`` or ``.zarr``. An earlier file of that name is replaced, and its
        permissions are kept.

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
    partial, parts = target.with_name(f"{target.name}.partial"), _parts(adata)
    _check_paths(target, partial, suffix)
    _check_names(parts, suffix)
    for place in (target, partial):
        if place.exists() and _reads_from(parts, adata.filename, place):
            raise ValueError(
                f"This AnnData still reads its data from {place}, so that cannot be replaced. "
                "Write to another path, or load the data first with `adata.to_memory()`."
            )
    _clear(partial, target)
    try:
        partial.mkdir(mode=0o700)
        with (
            anndata.settings.override(
                allow_write_nullable_strings=True, disallow_forward_slash_in_h5ad=False
            ),
            (_new_h5ad if suffix == ".h5ad" else _new_zarr)(partial / _NEW) as root,
        ):
            _write_parts(root, parts, "anndata")
        # A rename cannot replace a folder.
        earlier = target.rename(partial / _OLD) if target.is_dir() else target
        if earlier.exists():
            shutil.copymode(earlier, partial / _NEW)
        (partial / _NEW).replace(target)
        _clear(partial, target)  # Ctrl-C may come here too: removing an earlier store takes time.
    except BaseException:
        _clear(partial, target)
        raise


def _clear(partial: Path, target: Path) -> None:
    """A write that stopped between its two renames first gives the earlier store back."""
    if (partial / _OLD).exists() and (partial / _NEW).exists() and not target.exists():
        (partial / _OLD).rename(target)
    if partial.exists():
        shutil.rmtree(partial)


def _parts(adata: AnnData) -> dict[str, Any]:
    parts = {"X": adata.X, "obs": adata.obs, "var": adata.var, "uns": dict(adata.uns)}
    for name in _MAPPINGS:
        mapping = getattr(adata, name)  # From anndata 0.13, the layer None is X.
        parts[name] = {key: mapping[key] for key in mapping if key is not None}
    if adata.raw is not None:
        parts["raw"] = {"X": adata.raw.X, "var": adata.raw.var, "varm": dict(adata.raw.varm)}
    return {name: part for name, part in parts.items() if part is not None}


def _check_paths(target: Path, partial: Path, suffix: str) -> None:
    if suffix not in (".h5ad", ".zarr"):
        raise ValueError(f"The path must end in .h5ad or .zarr, but it is {target.name!r}.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist. Create it first.")
    is_zarr = any((target / name).exists() for name in ("zarr.json", ".zgroup"))
    if target.is_dir() and not is_zarr and any(target.iterdir()):
        raise FileExistsError(f"{target} is a folder, but not a zarr store. Choose another path.")
    if partial.exists() and not (partial.is_dir() and set(os.listdir(partial)) <= {_NEW, _OLD}):
        raise FileExistsError(
            f"{partial} is in the way, and no earlier write left it. Move it, or choose another "
            "path."
        )


def _names_with_slash(value: Any) -> list[str]:
    """Among the keys and columns, at any depth."""
    if isinstance(value, pd.DataFrame | Dataset2D):
        value = dict.fromkeys(value.columns)
    if not isinstance(value, Mapping):
        return []
    inner = [name for each in value.values() for name in _names_with_slash(each)]
    return [key for key in value if "/" in str(key)] + inner


def _check_names(parts: dict[str, Any], suffix: str) -> None:
    for part, value in parts.items():
        takes_slash = _TAKES_ANY_NAME or (suffix == ".h5ad" and part in ("obs", "var", "uns"))
        if not takes_slash and (names := _names_with_slash(value)):
            raise ValueError(
                f"This anndata cannot store the name {names[0]!r} of `adata.{part}` in {suffix}. "
                f"Rename it, say to {names[0].replace('/', '_')!r}, or upgrade to anndata 0.14."
            )


def _lazy_elements(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [element for each in value.values() for element in _lazy_elements(each)]
    return [value] if is_dask(value) or isinstance(value, _ON_DISK) else []


def _reads_from(parts: dict[str, Any], backing_file: Path | None, place: Path) -> bool:
    paths = paths_in(_lazy_elements(parts)) | ({Path(backing_file)} if backing_file else set())
    return any(
        os.path.exists(each) and each.samefile(place)
        for path in map(Path.resolve, paths)
        for each in (path, *path.parents)
    )


@contextmanager
def _new_h5ad(path: Path) -> Iterator[Any]:
    try:
        # HDF5 crashes at exit if it could not empty its cache of chunks, so it gets none.
        with h5py.File(path, "w", rdcc_nbytes=0) as file:
            yield file
    except (OSError, RuntimeError) as error:
        # The system's reason is only in HDF5's text.
        found = re.search(r"errno = (\d+)", str(error))
        if found and (code := int(found[1])) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code), str(path)) from None
        raise


@contextmanager
def _new_zarr(path: Path) -> Iterator[Any]:
    import zarr
    from zarr.core.sync import sync

    async def finish_writes() -> None:
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.gather(*others, return_exceptions=True)

    version: Any = getattr(anndata.settings, "zarr_write_format", 3)
    try:
        yield zarr.open_group(path, mode="w", zarr_format=version)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata")  # as anndata does
            zarr.consolidate_metadata(path)
    except BaseException:
        sync(finish_writes())  # They go on in zarr's thread, and would bring the folder back.
        raise


def _write_parts(group: Any, parts: dict[str, Any], encoding: str) -> None:
    group.attrs.update({"encoding-type": encoding, "encoding-version": "0.1.0"})
    for name, part in parts.items():
        if name == "raw":
            _write_parts(group.create_group(name), part, "raw")
            continue
        value = _loaded(part, matrices=name == "uns")
        if name in ("obs", "var"):
            value = value.copy()
            AnnData().strings_to_categoricals(value)
        compat: Any = {"compat": "0.14"} if _TAKES_ANY_NAME and _names_with_slash(value) else {}
        write_dispatched(group, name, value, _write_element, **compat)


def _loaded(value: Any, *, matrices: bool) -> Any:
    """With its lazy tables and columns in memory, which anndata cannot write."""
    if isinstance(value, dict):
        return {key: _loaded(each, matrices=matrices) for key, each in value.items()}
    if isinstance(value, Dataset2D):
        return value.to_memory()
    if isinstance(value, MaskedArray | CategoricalArray):
        from xarray.core.indexing import BasicIndexer

        values = value[BasicIndexer((slice(None),) * value.ndim)]
        # xarray wraps pandas's arrays, but gives text as a plain array.
        return pd.array(values, "string") if isinstance(values, np.ndarray) else values.array
    return value.compute() if matrices and is_dask(value) else value


def _write_element(
    write: Any, group: Any, key: str, value: Any, *, dataset_kwargs: Any, iospec: Any
) -> None:
    """anndata's `write`, but for what it would load whole."""
    if isinstance(value, CSRDataset | CSCDataset):
        _copy_sparse(group, key, value)
    elif isinstance(value, h5py.Dataset):
        _copy_dense(group, key, value)
    elif is_dask(value):
        _write_dask(group, key, value)
    else:
        write(group, key, value, dataset_kwargs=dataset_kwargs)


def _dense(chunk: Any) -> Any:
    return chunk.toarray() if sparse.issparse(chunk) else chunk


def _write_dask(group: Any, key: str, array: Any) -> None:
    import dask.system

    # After a `concat` of files in several formats, the chunks differ, and Dask takes all for dense.
    first = array.blocks[(0,) * array.ndim].compute()
    if sparse.issparse(first):
        # anndata streams it only if its chunks span whole rows (CSC: columns).
        meta = type(first)((0, 0), dtype=array.dtype)
        array = array.map_blocks(type(first), meta=meta).rechunk({int(first.format == "csr"): -1})
    else:
        array = array.map_blocks(_dense, dtype=array.dtype)
    # Dask's own threads would go on writing after a failure. These are waited for.
    n_threads = dask.config.get("num_workers", None) or dask.system.CPU_COUNT
    with ThreadPoolExecutor(n_threads) as pool, dask.config.set(pool=pool):
        anndata.io.write_elem(group, key, array)


def _slices(length: int, n_bytes: int) -> list[slice]:
    step = max(length * settings.block_bytes // max(n_bytes, 1), 1)
    return [slice(start, start + step) for start in range(0, length, step)]


def _copy_sparse(group: Any, key: str, matrix: Any) -> None:
    by_row = matrix.format == "csr"
    lines = _slices(matrix.shape[0 if by_row else 1], 8 * matrix.group["data"].shape[0])
    blocks = (matrix[each] if by_row else matrix[:, each] for each in lines)
    anndata.io.write_elem(group, key, next(blocks), dataset_kwargs={"indptr_dtype": "int64"})
    for block in blocks:
        anndata.io.sparse_dataset(group[key]).append(block)


def _copy_dense(group: Any, key: str, matrix: h5py.Dataset) -> None:
    create = group.create_dataset if isinstance(group, h5py.Group) else group.create_array
    copy = create(key, shape=matrix.shape, dtype=matrix.dtype)
    copy.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
    for rows in _slices(len(matrix), matrix.nbytes):
        copy[rows] = matrix[rows]
